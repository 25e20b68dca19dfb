"""Splits a span of a block along one axis, and runs it as a loop. `tile_rows` and `tile_attention` are built on it.

`places.py`, `routing.py` and `counts.py` say how each operator splits, and `axis.py` follows one axis through a block
with them. `runs.py` cuts what it reaches into loops, and `body.py` writes each as a program for `loops/`.
"""
