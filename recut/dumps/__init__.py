"""Writes and reads dumps. The file format is `recut.ir.dump_schema`. Nothing here imports torch."""
