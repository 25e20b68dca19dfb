"""`make gpu-check`: runs recut on one GPU, against no recompute and stock checkpointing. See docs/contributing.md."""
