"""The captured blocks of one forward under a budget: the schedule that each runs, and whether any outgrew its plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from recut.ir.plan import NOTHING_AGREED, Agreement, Footprint, Schedule
from recut.ops import tensors_in
from recut.passes.rewrites.expose_sizes import Sizes
from recut.runtime.capture.blocks import BlockCall
from recut.runtime.capture.call import Offloaded
from recut.runtime.capture.graph import BlockGraph
from recut.runtime.capture.schedules import BlockPlanner
from recut.runtime.recording.splice import CapturedRun
from recut.runtime.recording.step import CapturedPlan


class Chosen(NamedTuple):
    """How one call will run."""

    schedule: Schedule
    offloaded: Offloaded
    sizes: Sizes
    plan: CapturedPlan | None


class CapturedBlocks:
    """A block runs its share of the plan. One with another graph or larger sizes fits itself into that share's room.

    `copies` is how many blocks may hold their saves at once. `stretch` is how many times its planned memory each block
    may take, and still leave the step within its `budget`.
    """

    def __init__(self, copies: int, budget: int | None, stretch: float, is_recorded: bool) -> None:
        self._copies, self._budget, self._stretch, self._is_recorded = max(1, copies), budget, stretch, is_recorded
        self._over_bytes = 0  # how much more than their room the blocks have taken
        self._given_bytes = 0  # and how much more one has been given, as with a mask, which they all share
        self.excess: str | None = None  # on the first size that depends on data and was over its plan

    @property
    def growth_bytes(self) -> int:
        return self._over_bytes + self._given_bytes

    def choose(self, planner: BlockPlanner, plan: CapturedPlan | None, args: Sequence[Any]) -> Chosen:
        """Settles a call's schedule with the other ranks."""
        graph, sizes = planner.graph, planner.graph.sizes_of(args)
        other = functools.partial(self._in_place_of, planner, plan, sizes)
        if plan is None:
            wanted = planner.first(sizes, self._copies, self._budget)
        else:
            wanted = plan.schedule if plan.graph is graph and self._suits(plan, sizes) else other(NOTHING_AGREED)
        schedule = planner.agreed(wanted, args, other)
        if plan is None:
            return Chosen(schedule, Offloaded(), sizes, None)
        if schedule is plan.schedule:
            return Chosen(schedule, plan.offloaded, sizes, plan)
        own, room = graph.footprint(schedule, sizes), self._room(plan)
        self._over_bytes += max(0, own.saved_bytes - room.saved_bytes, own.peak_bytes - room.peak_bytes)
        self._given_bytes = max(self._given_bytes, _given_bytes(args) - math.ceil(self._stretch * plan.given_bytes))
        return Chosen(schedule, Offloaded(None if plan.offloaded.inputs else ()), sizes, None)

    def _suits(self, plan: CapturedPlan, sizes: Sizes) -> bool:
        is_no_larger = all(size <= planned for (_, size), (_, planned) in zip(sizes, plan.sizes, strict=False))
        if is_no_larger or self._budget is None:
            return True
        planned = plan.graph.footprint(plan.schedule, plan.sizes)
        return plan.graph.footprint(plan.schedule, sizes).fits_in(self._stretched(planned))

    def _in_place_of(
        self, planner: BlockPlanner, plan: CapturedPlan | None, sizes: Sizes, agreed: Agreement
    ) -> Schedule:
        if plan is not None and self._budget is not None:
            taken = (plan.graph.graph.alternatives[index] for index in plan.schedule.alternatives)
            rewrites = list(dict.fromkeys((one.rewrite, one.form, one.tiles) for one in taken))
            if (found := planner.within(sizes, self._room(plan), rewrites, agreed)) is not None:
                return found
        return planner.lowest(sizes, self._copies, agreed)

    def _room(self, plan: CapturedPlan) -> Footprint:
        """What another schedule may take. None of its own saves would wait on the host."""
        planned = self._stretched(plan.graph.footprint(plan.schedule, plan.sizes))
        return planned._replace(saved_bytes=0) if plan.offloaded.values else planned

    def _stretched(self, footprint: Footprint) -> Footprint:
        return Footprint(*(math.ceil(self._stretch * size) for size in footprint))

    def run(
        self, planner: BlockPlanner, chosen: Chosen, block: BlockCall, args: Sequence[Any]
    ) -> tuple[Sequence[Any], Any]:
        """Returns the call's results, and its CapturedRun if the forward is being recorded."""
        graph, sizes = planner.graph, chosen.sizes
        results, observed = graph.run(chosen.schedule, args, chosen.offloaded, block.kind.wrap_from_now_on)
        if self._is_recorded:
            real = (*sizes, *observed.items())
            assumed = real if _excess(graph, sizes, observed) else sizes
            return results, CapturedRun(
                graph, chosen.schedule, graph.footprint(chosen.schedule, real), real, assumed, _given_bytes(args)
            )
        if chosen.plan is not None and self.excess is None and (excess := _excess(graph, chosen.plan.sizes, observed)):
            self.excess = excess.replace(graph.path, block.path, 1)
        return results, None


def _given_bytes(args: Sequence[Any]) -> int:
    given = (tensor for tensor in tensors_in(args) if not isinstance(tensor, nn.Parameter))
    return sum([tensor.numel() * tensor.itemsize for tensor in given])


def _excess(graph: BlockGraph, assumed: Sizes, observed: dict[str, int]) -> str | None:
    return graph.size_watch.excess(dict(assumed), observed) if observed else None
