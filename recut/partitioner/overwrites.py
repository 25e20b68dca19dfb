"""Finds the results of a kernel that take the storage of an input, as the logits' gradient takes the logits'.

Inductor does that when a pointwise result is an input's only remaining reader. `passes.fence` sees that it does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from recut.partitioner.problem import Costs


def find_overwrites(
    costs: Costs, kernel: Sequence[int], dying: Collection[int], written: Collection[int]
) -> dict[int, int]:
    """By position in `kernel`, the dying input that each op's written result overwrites.

    The kernel must read that input once, through a chain of pointwise ops that each have one reader.
    """
    candidates = [value for value in dying if costs.storage_kind[value]]
    if not candidates or len(set(kernel)) < len(kernel):
        return {}
    readers: dict[int, list[int]] = defaultdict(list)
    for at, op in enumerate(kernel):
        for value in costs.inputs[op]:
            readers[value].append(at)
    found = {}
    for old in sorted(candidates):
        value = old
        while len(readers[value]) == 1 and value in costs.aligned_inputs[kernel[at := readers[value][0]]]:
            if (value := costs.outputs[kernel[at]][0]) in written:
                if costs.storage_kind[value] == costs.storage_kind[old]:
                    found[at] = old
                break
    return found
