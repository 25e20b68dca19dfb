"""Counts the forwards that are waiting for their backward, since each of them holds its saves."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from recut.distributed.imbalance import warn_over_budget
from recut.errors import show_bytes
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.partitioner.check import measure


class _Forward:
    """One forward. The hooks on its outputs keep this alive for as long as its autograd graph lives."""

    def __init__(self, on_backward: Callable[[int], None], earlier: Sequence[_Forward]) -> None:
        self._earlier = [weakref.ref(forward) for forward in earlier if not forward.is_overtaken]
        self.on_backward: Callable[[int], None] | None = on_backward  # None once its backward has begun
        self.most = 1  # the most that were in flight at once, of it and the later ones
        self.is_overtaken: bool = False  # a later one's backward began first, so its outputs may just have been kept

    def hook(self, gradients: object) -> None:
        if (on_backward := self.on_backward) is not None:
            self.on_backward = None
            for elder in _unfinished(self._earlier):
                elder.is_overtaken = True
            on_backward(self.most)


class InFlight:
    """The forwards of one model or graph. One that never gets a backward, such as an evaluation, reports nothing."""

    def __init__(self) -> None:
        self._forwards: list[weakref.ref[_Forward]] = []

    @property
    def is_idle(self) -> bool:
        """Whether no forward is waiting."""
        return not any(map(_is_waiting, self._forwards))

    def track(self, outputs: Iterable[Tensor], on_backward: Callable[[int], None]) -> Callable[[], bool]:
        """Notes a forward. As its backward begins, `on_backward` is told how many were in flight with it, it included.

        Returns a function that says whether it is still waiting.
        """
        earlier = _unfinished(self._forwards)
        forward = _Forward(on_backward, earlier)
        for count, elder in enumerate(reversed(earlier), start=2):
            elder.most = max(elder.most, count)
        for node in {tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None}:
            node.register_prehook(forward.hook)
        self._forwards = [*map(weakref.ref, earlier), weakref.ref(forward)]
        return functools.partial(_is_waiting, self._forwards[-1])


def warn_of_more_in_flight(graph: Graph, plan: Plan, count: int) -> None:
    """Warns if a plan is over its budget with that many forwards in flight."""
    _warn_if_over(
        graph, plan, count, f"{count} forwards ran before a backward", f"; in_flight={count} does so from the first"
    )


def warn_of_retained_graph(graph: Graph, plan: Plan) -> None:
    """Warns if a plan is over its budget with saves that backward does not free."""
    _warn_if_over(graph, plan, plan.in_flight + 1, "backward retains its graph")


def _warn_if_over(graph: Graph, plan: Plan, count: int, cause: str, advice: str = "") -> None:
    peak_bytes = measure(graph, dataclasses.replace(plan, in_flight=count))
    if plan.budget_bytes is not None and peak_bytes > plan.budget_bytes:
        warn_over_budget(
            f"{cause}, which may peak at {show_bytes(peak_bytes)} of a budget of {show_bytes(plan.budget_bytes)}. "
            f"The next call plans for that{advice}."
        )


def _unfinished(references: Iterable[weakref.ref[_Forward]]) -> list[_Forward]:
    """The forwards that could still get a backward."""
    forwards = (reference() for reference in references)
    return [forward for forward in forwards if forward is not None and forward.on_backward is not None]


def _is_waiting(reference: weakref.ref[_Forward]) -> bool:
    """Whether a forward is expected to get a backward."""
    return any(not forward.is_overtaken for forward in _unfinished([reference]))
