"""Finds the saves that Inductor's backward overwrites with a result, such as the logits with their gradient.

A step that recomputes keeps its saves intact, so that `retain_graph` works. So no budget rests on this prediction.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from recut.partitioner.graph import Graph, Kernel, Owner
from recut.partitioner.problem import Costs

Overwrites = tuple[tuple[int, int], ...]  # pairs of a backward op and the save whose storage its result takes


def find_overwrites(graph: Graph, steps: Sequence[int], saves: Collection[int]) -> Overwrites:
    """The last run to read a save must read it once, through a chain of pointwise ops that each have one reader."""
    ops = [graph.ops[index] for index in steps]
    is_extern = [op.kernel is Kernel.EXTERN for op in ops]
    run = list(itertools.accumulate(is_extern))
    readers: dict[int, list[int]] = defaultdict(list)  # by value, last first: positions in `steps`
    result_readers: dict[int, list[int]] = {}  # by position
    for at in reversed(range(len(ops))):
        result_readers[at] = [reader for value in ops[at].outputs for reader in readers.pop(value, [])]
        for value in ops[at].inputs:
            readers[value].append(at)

    def overwriter(save: int) -> int | None:
        old, chain = graph.values[save], [at for at in readers[save] if run[at] == run[readers[save][0]]]
        source = save
        while len(chain) == 1 and source in (op := ops[at := chain[0]]).aligned_inputs and not is_extern[at]:
            source, chain = op.outputs[0], result_readers[at]
            if source in graph.gradients or any(run[reader] != run[at] for reader in chain):
                new = graph.values[source]
                return steps[at] if op.backward and (new.dtype, new.bytes) == (old.dtype, old.bytes) else None
        return None

    donated = (save for save in sorted(saves) if graph.values[save].owner is Owner.STEP and save not in graph.outputs)
    found = {overwriter(save): save for save in donated}
    return tuple((op, save) for op, save in found.items() if op is not None)


def with_overwrites(costs: Costs, overwrites: Overwrites) -> Costs:
    """Costs in which the kernel of each overwriting op holds one tensor less."""
    scratch_bytes = list(costs.scratch_bytes)
    for op, save in overwrites:
        scratch_bytes[op] -= costs.bytes[save]
    return dataclasses.replace(costs, scratch_bytes=tuple(scratch_bytes))
