"""What this thread is running inside. Wrappers say so outright; nothing is guessed from autograd's state."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from recut.options import Options

if TYPE_CHECKING:
    from recut.runtime.budget import Budgeted
    from recut.runtime.ledger import Ledger
    from recut.runtime.packed import Packing
    from recut.runtime.rederive import Rederiver
    from recut.runtime.tape import Pass


@dataclass(frozen=True)
class Step:
    """What a model's graphs need to know of its set-up. `entry` is the code in which its forward begins.

    `wrappers` holds the kind and path of each region.
    """

    model: Any
    options: Options
    entry: Any
    wrappers: tuple[tuple[str, str], ...]


class _Scope(threading.local):
    step: Step | None = None  # the call of a model that `recut.apply` or the decorator set up
    region: Pass | None = None  # a wrapper's forward or replay
    budget: Budgeted | None = None  # the forward of a model whose wrappers keep it within a budget
    rederiver: Rederiver | None = None
    packing: Packing | None = None  # an uncompiled block whose saves will be packed


current = _Scope()


def ledger() -> Ledger | None:
    """The ledger that is learning from this forward, if one is."""
    return current.budget.ledger if current.budget is not None else None


@contextlib.contextmanager
def entered(**fields: Any) -> Iterator[None]:
    """Sets fields of `current` for a while."""
    before = {name: getattr(current, name) for name in fields}
    vars(current).update(fields)
    try:
        yield
    finally:
        vars(current).update(before)


def is_own_frame(frame: FrameType) -> bool:
    """Whether a frame runs recut's code."""
    return str(frame.f_globals.get("__name__")).startswith("recut.")
