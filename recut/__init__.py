"""Activation recompute for mixture-of-experts training in PyTorch, as a compiler pass.

Importing this package does not import torch: the planner and the command line work without it.
"""

from recut.errors import BudgetError, BudgetWarning, GraphBreakError, RankError
from recut.partitioner.plan import Plan
from recut.runtime.registry import plans

__all__ = ["BudgetError", "BudgetWarning", "GraphBreakError", "Plan", "RankError", "plans"]
