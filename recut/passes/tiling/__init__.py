"""The operator that loops over tiles, in `loop.py`, and the tiles of a head, on which `tile_loss` is built."""
