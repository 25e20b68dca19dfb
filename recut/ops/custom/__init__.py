"""The operators that recut itself defines, under `torch.ops.recut`."""
