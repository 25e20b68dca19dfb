"""Runs a head and its loss a few rows at a time. `tile_loss` and `skip_rows` are built on it.

`head.py` finds a head's tensors with the layouts in `rows.py`. `writer.py` makes a loop of them, whose body `body.py`
translates and `costs.py` prices.
"""
