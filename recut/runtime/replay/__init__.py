"""The wrapper: activation checkpointing for Python code, with forward's routes, RNG and effects in the replay."""
