"""What involves other ranks: agreement on plans, routed imbalance, pipeline schedules and the buffer pool."""
