"""recut inside training stacks. Each module's `train(prepare)` calls `prepare` where a user would set recut up."""
