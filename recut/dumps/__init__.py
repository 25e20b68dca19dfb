"""Writes and reads dumps. The file format is `recut.dumps.format`. Nothing here imports torch."""
