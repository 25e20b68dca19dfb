"""The operator that loops over tiles, which `heads/` and `spans/` write programs for."""
