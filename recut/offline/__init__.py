"""Dumps, their views, and the command line."""
