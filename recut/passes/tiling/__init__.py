"""Runs row-wise work on a few rows at a time, in one looping op. `tile_loss` and `tile_rows` are built on it."""
