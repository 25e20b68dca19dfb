"""Spends the room that a plan leaves on the head, which was recorded in its smallest tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.ir.sizes import total
from recut.partitioner.check import measure
from recut.runtime.deferred.record import HeadRecord
from recut.runtime.deferred.running import LOOP_TARGETS


class HeadRoom(NamedTuple):
    """What the heads of a call may take."""

    whole: Sequence[HeadRecord] = ()  # those that the plan counts with no tiles
    spare_bytes: int = 0  # how much more than that they may take before they run in tiles again
    tile_bytes: int = 0  # how much larger than the smallest a tile's temporaries may be


def with_head_room(graph: Graph, plan: Plan, heads: Sequence[HeadRecord], budget: int | None) -> tuple[Plan, HeadRoom]:
    """The plan with its heads whole, if they fit and are faster so, and otherwise in tiles as large as are of use."""
    if not any(head.runs for head in heads):
        return plan, HeadRoom()
    recorded = {line for head in heads for line in head.applied()}
    others = tuple(line for line in plan.rewrites if line not in recorded)
    whole_bytes = plan.peak_bytes + plan.in_flight * sum(head.whole_bytes(with_backward=True) for head in heads)
    if budget is not None and whole_bytes <= budget and not any(head.is_faster_in_tiles for head in heads):
        room = HeadRoom(heads, (budget - whole_bytes) // plan.in_flight)
        return dataclasses.replace(plan, peak_bytes=whole_bytes, rewrites=others), room
    held_bytes = _peak_in_loops(graph, plan)
    room_bytes = (max(plan.peak_bytes, budget or 0) - held_bytes) // 2  # the other half is for inputs that grow
    chains = [run.chain for head in heads for run in head.runs]
    tile_bytes = max(chain.grown(room_bytes).tile_bytes - chain.tile_bytes for chain in chains)
    rewrites = (*(line for head in heads for line in head.applied(tile_bytes)), *others)
    peak_bytes = max(plan.peak_bytes, held_bytes + tile_bytes)
    return dataclasses.replace(plan, peak_bytes=peak_bytes, rewrites=rewrites), HeadRoom(tile_bytes=tile_bytes)


def _peak_in_loops(graph: Graph, plan: Plan) -> int:
    """The most that is held while a loop runs. If each had the whole peak as more scratch, one would set the peak."""
    ops = (
        dataclasses.replace(op, scratch_bytes=total(op.scratch_bytes, plan.peak_bytes))
        if op.target in LOOP_TARGETS and not op.inner_kernels  # a captured block's loops have those
        else op
        for op in graph.ops
    )
    return measure(dataclasses.replace(graph, ops=tuple(ops)), plan) - plan.peak_bytes
