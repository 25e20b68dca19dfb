"""The `tile_loss` rewrite for uncompiled code, which has no graph to rewrite.

The head returns a tensor that has not been computed, and row-wise calls on it are only recorded. When one of them
reduces the rows, the record is traced and rewritten like any graph. Any other use computes the tensor after all.
"""
