"""Activation recompute for mixture-of-experts training in PyTorch, as a compiler pass.

Importing this package does not import torch: the planner and the command line work without it.
"""

import functools
import importlib
import sys
import types
from typing import TYPE_CHECKING

from recut.errors import BudgetError, BudgetWarning, GraphBreakError, PoolError, RankError, ReplayError
from recut.ir.plan import Plan
from recut.registry import plans

if TYPE_CHECKING:
    from recut.api import apply, checkpoint, effect, recompute, remove
    from recut.distributed.pipeline import in_flight
    from recut.distributed.pool import BufferPool
    from recut.integrations.olmo_core import from_olmo_core
    from recut.ops.declared import declare_op
    from recut.runtime.snapshot.state_hooks import register_replay_state
    from recut.verification.run import verify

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
    "BufferPool": "distributed.pool",
    "declare_op": "ops.declared",
    "from_olmo_core": "integrations.olmo_core",
    "in_flight": "distributed.pipeline",
    "register_replay_state": "runtime.snapshot.state_hooks",
    "verify": "verification.run",
    **dict.fromkeys(["apply", "checkpoint", "effect", "recompute", "remove"], "api"),
}


def __getattr__(name: str) -> object:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'recut' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"recut.{_NEEDS_TORCH[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)


# The modules that the pickles of release 0.1 name, and that no longer exist, with the names that they held.
_OLD_PATHS = {
    "runtime.install": "Forward apply checkpoint effect recompute remove",
    "runtime.parts": "Part Root",
    "runtime.call": "Region",
    "runtime.budget": "Budget",
    "runtime.pool": "BufferPool",
    "partitioner.hardware": "Hardware",
    "partitioner.plan": "Plan Schedule Tensor",
}


def _old_name(held: list[str], name: str) -> object:
    if name not in held:
        raise AttributeError(name)
    return importlib.import_module("recut.old_pickles").OLD_NAMES[name]


for _path, _held in _OLD_PATHS.items():
    sys.modules[f"recut.{_path}"] = types.ModuleType(f"recut.{_path}")
    vars(sys.modules[f"recut.{_path}"])["__getattr__"] = functools.partial(_old_name, _held.split())
