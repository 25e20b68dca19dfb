"""Activation recompute for mixture-of-experts training in PyTorch, as a compiler pass.

Importing this package does not import torch: the planner and the command line work without it.
"""

import importlib
from typing import TYPE_CHECKING

from recut.errors import BudgetError, BudgetWarning, GraphBreakError, PoolError, RankError, ReplayError
from recut.partitioner.plan import Plan
from recut.runtime.registry import plans

if TYPE_CHECKING:
    from recut.runtime.install import apply, checkpoint, effect, recompute, remove
    from recut.runtime.olmo import from_olmo_core
    from recut.runtime.pipeline import in_flight
    from recut.runtime.pool import BufferPool
    from recut.runtime.verify import verify

__all__ = [
    "BudgetError",
    "BudgetWarning",
    "BufferPool",
    "GraphBreakError",
    "Plan",
    "PoolError",
    "RankError",
    "ReplayError",
    "apply",
    "checkpoint",
    "effect",
    "from_olmo_core",
    "in_flight",
    "plans",
    "recompute",
    "remove",
    "verify",
]

_NEEDS_TORCH = {
    "BufferPool": "pool",
    "from_olmo_core": "olmo",
    "in_flight": "pipeline",
    "verify": "verify",
    **dict.fromkeys(["apply", "checkpoint", "effect", "recompute", "remove"], "install"),
}


def __getattr__(name: str) -> object:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'recut' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"recut.runtime.{_NEEDS_TORCH[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
