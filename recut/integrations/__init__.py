"""What recut knows of other libraries. Each is found in `sys.modules`, and is never imported."""
