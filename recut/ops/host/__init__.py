"""Copies between a GPU and the host's pinned memory, on a stream of their own, for the `offload` option."""
