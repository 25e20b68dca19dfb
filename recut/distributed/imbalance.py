"""Compares the rows that a step routes with those that its plan assumed, for graphs and wrappers alike."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from recut.errors import BudgetWarning
from recut.ir.graph import Graph, Work
from recut.ir.sizes import evaluate
from recut.quantities import show_bytes


class Delivery(NamedTuple):
    """The rows that one all-to-all or dispatch delivered to a module, and those that the plan allowed for."""

    path: str
    rows: int
    assumed_rows: int


def excess_rows(deliveries: Iterable[Delivery], imbalance: float) -> str | None:
    """A sentence on the delivery that is furthest over its plan, and on the `imbalance` that would cover it."""
    worst = max(deliveries, key=lambda one: one.rows / max(1, one.assumed_rows), default=None)
    if worst is None or worst.rows <= worst.assumed_rows:
        return None
    needed = -(-100 * imbalance * worst.rows // max(1, worst.assumed_rows)) / 100
    return (
        f"{worst.path or 'the model'} received {worst.rows} rows, but the plan assumed {worst.assumed_rows}. "
        f"Raise imbalance from {imbalance:g} to {needed:g} or more."
    )


def warn_over_budget(cause: str) -> None:
    """Warns that a step differs from what its plan assumed."""
    warnings.warn(f"this step may exceed its budget: {cause}", BudgetWarning, stacklevel=3)


class GraphSizeWatch:
    """Watches one graph's data-dependent sizes: the rows that each collective delivers, and all bytes that vary."""

    def __init__(self, graph: Graph, imbalance: float, watches_rows: bool) -> None:
        self._graph, self._imbalance = graph, imbalance
        self._unwatched = [] if watches_rows else [symbol.name for symbol in graph.symbols if symbol.received]
        self._delivered = {
            graph.values[value].shape[0]: graph.path(op)
            for op in reversed(graph.ops)
            if op.work is Work.TRANSPORT
            for value in op.outputs
            if any(isinstance(size, str) for size in graph.values[value].shape[:1])
        }
        self._varying = Counter(value.bytes for value in graph.values if isinstance(value.bytes, str))

    def excess(self, inputs: Mapping[str, int], observed: Mapping[str, int]) -> str | None:
        """What exceeded the plan's assumption, with both numbers, if anything did."""
        assumed = self._graph.bind(self._imbalance, inputs)
        if larger := {name: observed[name] for name in self._unwatched if observed.get(name, 0) > assumed[name]}:
            assumed = self._graph.bind(self._imbalance, {**inputs, **larger})
        real = {**assumed, **observed}
        rows = (Delivery(path, evaluate(size, real), evaluate(size, assumed)) for size, path in self._delivered.items())
        if excess := excess_rows(rows, self._imbalance):
            return excess
        got, expected = (sum(n * evaluate(size, at) for size, n in self._varying.items()) for at in (real, assumed))
        if got > expected:
            return (
                f"tensors of data-dependent size took {show_bytes(got)} in all, but the plan assumed "
                f"{show_bytes(expected)}. Bound each such size with torch._check(size <= limit)."
            )
        return None
