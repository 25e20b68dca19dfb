"""Records what a step holds in memory, and keeps it within a budget when no single graph can."""
