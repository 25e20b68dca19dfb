"""Reorders backward so that it frees early and moves few bytes. Nothing moves past a collective or an effect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from recut.partitioner.placement import gather_fused
from recut.partitioner.problem import Costs


def order_backward(
    costs: Costs, ops: Sequence[int], fixed: Collection[int], results: Collection[int], may_hold_more: bool
) -> list[int]:
    """`ops` in a better order. `fixed` ops keep their place, and `results` are never freed.

    With `may_hold_more`, a tensor may live through a few more kernels where that saves memory traffic.
    """
    zone = {op: op if op in fixed else None for op in ops}
    sunk = _sink_fused(costs, ops, fixed, results)
    gathered = gather_fused(costs, sunk, zone, results, may_hoist=True, may_hold_more=may_hold_more)
    return _swap_kernels(costs, gathered, fixed, results)


def _readers(costs: Costs, ops: Sequence[int]) -> dict[int, list[int]]:
    readers = defaultdict(list)
    for op in ops:
        for value in costs.inputs[op]:
            readers[value].append(op)
    return readers


def _sink_fused(costs: Costs, ops: Sequence[int], fixed: Collection[int], results: Collection[int]) -> list[int]:
    """Moves a fused op to its first reader, where its result is no smaller than the inputs that then live longer."""
    readers = _readers(costs, ops)
    place = {op: op for op in ops}
    limit = len(costs.inputs)
    for op in reversed(ops):
        if op in fixed:
            limit = op
        elif costs.fused[op] and costs.outputs[op] and costs.outputs[op][0] not in results:
            target = min((place[reader] for value in costs.outputs[op] for reader in readers[value]), default=op)
            longer = [value for value in costs.inputs[op] if max(place[other] for other in readers[value]) < target]
            gain = sum(costs.bytes[value] for value in costs.outputs[op]) - sum(costs.bytes[value] for value in longer)
            if gain >= 0 and (target <= limit or not costs.inputs[op]):
                place[op] = target
    return sorted(ops, key=lambda op: (place[op], op))


def _swap_kernels(costs: Costs, ops: list[int], fixed: Collection[int], results: Collection[int]) -> list[int]:
    """Swaps independent neighbours, such as a product's two gradients, where that lowers their peak."""
    readers = _readers(costs, ops)

    def written(op: int) -> int:
        return sum(costs.bytes[value] for value in costs.outputs[op])

    def freed(op: int, other: int) -> int:
        own = (value for value in costs.inputs[op] if value not in costs.inputs[other] and value not in results)
        return sum(costs.bytes[value] for value in own if readers[value][-1] == op)

    for position in range(len(ops) - 1):
        first, second = ops[position : position + 2]
        movable = all(costs.extern[op] and op not in fixed for op in (first, second))
        if movable and set(costs.outputs[first]).isdisjoint(costs.inputs[second]):
            both = written(first) + written(second)
            if max(written(second), both - freed(second, first)) < max(written(first), both - freed(first, second)):
                ops[position : position + 2] = second, first
    return ops
