"""What lives while a step runs."""
