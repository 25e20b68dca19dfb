"""The small graph and everything that is decided on it. Nothing here imports torch."""
