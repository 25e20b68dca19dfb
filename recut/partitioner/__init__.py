"""The planner: decides what a graph saves and what it replays. Nothing here imports torch."""
