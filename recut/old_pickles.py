"""Opens the pickles of release 0.1, which name internal classes by the paths that they had then.

`recut/__init__.py` makes those paths lead here. Such pickles also name the classes in `recut.options`, and `Marker` and
`shared_marker` in `recut.passes.marks`, which must therefore stay where they are.
"""

from __future__ import annotations

import types
from typing import Any

from recut.api import apply, checkpoint, effect, recompute, remove
from recut.distributed.pool import BufferPool
from recut.dumps.format import DEFAULT_SAVE_METHOD
from recut.ir.hardware import Hardware
from recut.ir.plan import Plan, PlannedTensor, Schedule
from recut.options import Options
from recut.runtime.setup.config import ModuleConfig, Role, policy_region
from recut.runtime.setup.install import InstalledForward
from recut.runtime.setup.root import RootConfig
from recut.save_methods import SAVE_METHODS


class _Fields:
    """Takes the attributes of an object that is only read on the way to another."""


class _OldPart:
    """Becomes a ModuleConfig once it has its state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = types.SimpleNamespace(**state)
        policy, region, root = old.marker.policy, old.region, old.root
        config = ModuleConfig(
            path=region.name if region else "",
            region=region and policy_region(region.name, policy, region.reentrant, region.declared),
            policy=policy,
            roles=frozenset(role for role in Role if state.get(role.value) or getattr(old.marker, role.value, False)),
            root=root and RootConfig(root.options, root.wrappers, root.budget or {}),
            save_methods=(SAVE_METHODS[DEFAULT_SAVE_METHOD],) if old.packs else (),
            exact=old.exact,
        )
        _become(self, config)


class _OldForward:
    """Becomes an InstalledForward once it has its state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, InstalledForward(*(state[name] for name in ("module", "part", "setup", "inner", "earlier"))))


def _become(old: object, new: object) -> None:
    """Pickle has already handed the old object out, so it is changed in place."""
    vars(old).update(vars(new))
    old.__class__ = type(new)


def _old_budget(options: Options, blocks: dict[str, bool]) -> dict[str, bool]:
    return blocks


# A model may keep a public function, a pool or a plan as an attribute, so those are here too.
OLD_NAMES: dict[str, Any] = {
    "Forward": _OldForward,
    "Part": _OldPart,
    "Root": _Fields,
    "Region": _Fields,
    "Budget": _old_budget,
    "Tensor": PlannedTensor,
    "BufferPool": BufferPool,
    "Hardware": Hardware,
    "Plan": Plan,
    "Schedule": Schedule,
    **{function.__name__: function for function in (apply, checkpoint, effect, recompute, remove)},
}
