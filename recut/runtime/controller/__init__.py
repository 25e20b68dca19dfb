"""What every budget tracks: the forwards in flight and, for a share of the device, the memory that is left."""
