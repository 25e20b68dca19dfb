"""Finds the results of a kernel that take the storage of an input, as the logits' gradient takes the logits'.

Inductor does that when a pointwise result is an input's only remaining reader. The emitted code sees to it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from recut.partitioner.problem import Costs


def find_overwrites(
    costs: Costs, kernel: Sequence[int], dying: Collection[int], written: Collection[int]
) -> dict[int, int]:
    """By position in `kernel`, the dying input that each op's written result overwrites.

    All that the kernel computes from that input must be pointwise, and end in that one result.
    """
    candidates = sorted(value for value in dying if costs.storage_kind[value])
    if not candidates or len(set(kernel)) < len(kernel):
        return {}
    found = {_only_result(costs, kernel, old, written): old for old in candidates}
    return {at: old for at, old in found.items() if at is not None}


def _only_result(costs: Costs, kernel: Sequence[int], old: int, written: Collection[int]) -> int | None:
    derived, result = {old}, None
    for at, op in enumerate(kernel):
        if reads := derived.intersection(costs.inputs[op]):
            if result is not None or not reads.issubset(costs.aligned_inputs[op]):
                return None
            if (value := costs.outputs[op][0]) not in written:
                derived.add(value)
            elif costs.storage_kind[value] == costs.storage_kind[old]:
                result = at
            else:
                return None
    return result
