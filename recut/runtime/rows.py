"""Compares a step's data-dependent sizes with those that its plan assumed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from recut.errors import show_bytes
from recut.partitioner.graph import Graph, Work
from recut.partitioner.sizes import evaluate


class RowWatch:
    """Knows the sizes that matter in one graph: the rows that each collective delivers, and all varying bytes."""

    def __init__(self, graph: Graph, imbalance: float) -> None:
        self._graph, self._imbalance = graph, imbalance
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
        real = {**assumed, **observed}
        rows = [(evaluate(size, real), evaluate(size, assumed), path) for size, path in self._delivered.items()]
        got, expected, path = max(rows, key=lambda entry: entry[0] / max(1, entry[1]), default=(0, 0, ""))
        if got > expected:
            needed = -(-100 * self._imbalance * got // max(1, expected)) / 100
            return (
                f"{path or 'the model'} received {got} rows, but the plan assumed {expected}. "
                f"Raise imbalance from {self._imbalance:g} to {needed:g} or more."
            )
        got, expected = (sum(n * evaluate(size, at) for size, n in self._varying.items()) for at in (real, assumed))
        if got > expected:
            return (
                f"tensors of data-dependent size took {show_bytes(got)} in all, but the plan assumed "
                f"{show_bytes(expected)}. Bound each such size with torch._check(size <= limit)."
            )
        return None
