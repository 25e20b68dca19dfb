"""Snapshots of what a region's forward saw, so that its replay sees the same and changes nothing."""
