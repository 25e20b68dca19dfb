"""The list behind `recut.plans`, of everything that runs under a plan."""

from __future__ import annotations

import itertools
import weakref
from typing import Protocol

from recut.ir.plan import Plan


class HasPlans(Protocol):
    """Anything that runs under a plan."""

    spans_graphs: bool  # its plan covers a whole step, and so is listed after those of single graphs

    def plans_for(self, model: object | None) -> list[Plan]:
        """Its plans, oldest first, if it belongs to `model` or that is None."""


_LIVE: weakref.WeakValueDictionary[int, HasPlans] = weakref.WeakValueDictionary()
_SERIAL = itertools.count()


def register(planned: HasPlans) -> None:
    """Lists something for as long as it lives."""
    _LIVE[next(_SERIAL)] = planned


def live() -> list[HasPlans]:
    """Everything listed, oldest first."""
    return list(_LIVE.values())


def plans(model: object | None = None) -> list[Plan]:
    """The plans of a model's training graphs, oldest first; with no model, those of every compiled graph.

    A model has one after its first training call, and another for each recompile. Where wrappers hold a budget,
    the plan of the whole step comes after those of its graphs.
    """
    return [
        plan
        for planned in sorted(live(), key=lambda planned: planned.spans_graphs)
        for plan in planned.plans_for(model)
    ]
