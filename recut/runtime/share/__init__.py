"""A budget that is a share of the device: what the process holds, what its steps take, and what is left."""
