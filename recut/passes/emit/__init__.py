"""Turns a plan into the forward and backward graphs, and holds Inductor to it."""
