"""Traces an uncompiled model's blocks into graphs, and runs each graph with the schedule that a plan gives it."""
