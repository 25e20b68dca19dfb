"""From PyTorch graphs to the small graph, and from a plan back to PyTorch graphs."""
