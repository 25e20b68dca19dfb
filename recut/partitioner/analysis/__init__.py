"""What the planner works out about a graph before it searches: blocks, structure, regions and replay rules."""
