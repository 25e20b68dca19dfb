"""Activation recompute for mixture-of-experts training in PyTorch, as a compiler pass.

Importing this package does not import torch: the planner and the command line work without it.
"""

import importlib
from typing import TYPE_CHECKING

from recut.errors import BudgetError, BudgetWarning, GraphBreakError, PoolError, RankError, ReplayError
from recut.partitioner.plan import Plan
from recut.runtime.registry import plans

if TYPE_CHECKING:
    from recut.ops.declared import declare_op
    from recut.runtime.install import apply, checkpoint, effect, recompute, remove
    from recut.runtime.olmo import from_olmo_core
    from recut.runtime.pipeline import in_flight
    from recut.runtime.pool import BufferPool
    from recut.runtime.replay_state import register_replay_state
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
    "declare_op",
    "effect",
    "from_olmo_core",
    "in_flight",
    "plans",
    "recompute",
    "register_replay_state",
    "remove",
    "verify",
]

_NEEDS_TORCH = {
    "BufferPool": "runtime.pool",
    "declare_op": "ops.declared",
    "from_olmo_core": "runtime.olmo",
    "in_flight": "runtime.pipeline",
    "register_replay_state": "runtime.replay_state",
    "verify": "runtime.verify",
    **dict.fromkeys(["apply", "checkpoint", "effect", "recompute", "remove"], "runtime.install"),
}


def __getattr__(name: str) -> object:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'recut' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"recut.{_NEEDS_TORCH[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
