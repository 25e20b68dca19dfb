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


class ChosenSchedule(NamedTuple):
    """How one call will run."""

    schedule: Schedule
    offloaded: Offloaded
    sizes: Sizes
    plan: CapturedPlan | None


class Leeway(NamedTuple):
    """How far a call may be from its plan. The first two are multiples of the memory that a block was planned with."""

    expected: float = 1.0  # what the call's inputs account for
    allowed: float = 1.0  # what still leaves the step within its budget
    spare_bytes: int = 0  # the difference between those, for the whole step


class CapturedBlocks:
    """A block runs its share of the plan. One with another graph or larger sizes fits itself into that share's room.

    `copies` is how many blocks may hold their saves at once. If the blocks are given more than the step has to spare,
    as when a batch is the first with a mask, they all take their lowest peak.
    """

    def __init__(self, copies: int, budget: int | None, leeway: Leeway) -> None:
        self._copies, self._budget, self._expected, self._leeway = max(1, copies), budget, leeway.expected, leeway
        self._count = 0  # of the calls so far
        # How much more than expected the blocks have saved, and one of them has worked with, or has been given.
        self._saved_bytes = self._working_bytes = self._given_bytes = 0
        self.relief_bytes = 0  # how much less than expected they have saved, to make up for what they were given
        self.excess: str | None = None  # on the first size that depends on data and was over its plan

    @property
    def growth_bytes(self) -> int:
        """How much higher than expected the step may peak. A larger argument, such as a mask, serves every block."""
        return self._saved_bytes + self._working_bytes + self._given_bytes

    @property
    def is_short(self) -> bool:
        """Whether the blocks have been given more than the step has to spare."""
        return self._given_bytes > self._leeway.spare_bytes

    @property
    def _allowed(self) -> float:
        expected, allowed, spare_bytes = self._leeway
        return allowed - (allowed - expected) * self._given_bytes / spare_bytes if self._given_bytes else allowed

    def choose(self, planner: BlockPlanner, plan: CapturedPlan | None, args: Sequence[Any]) -> ChosenSchedule:
        """Settles a call's schedule with the other ranks."""
        graph, sizes = planner.graph, planner.graph.sizes_of(args)
        other = functools.partial(self._in_place_of, planner, plan, sizes)
        if plan is None:
            wanted = planner.first(sizes, self._copies, self._count, self._budget)
        else:
            wanted = plan.schedule if self._suits(plan, graph, sizes, args) else other(NOTHING_AGREED)
        schedule, self._count = planner.agreed(wanted, args, other), self._count + 1
        if plan is None:
            return ChosenSchedule(schedule, Offloaded(), sizes, None)
        offloaded = plan.offloaded if schedule is plan.schedule else Offloaded(None if plan.offloaded.inputs else ())
        return ChosenSchedule(schedule, offloaded, sizes, plan)

    def _suits(self, plan: CapturedPlan, graph: BlockGraph, sizes: Sizes, args: Sequence[Any]) -> bool:
        if self._budget is None or (plan.graph is graph and _larger(plan.sizes, sizes) == plan.sizes):
            return plan.graph is graph and not self.is_short
        self._given_bytes = max(self._given_bytes, _given_bytes(args) - math.ceil(self._expected * plan.given_bytes))
        if plan.graph is not graph or self.is_short:
            return False
        return plan.graph.footprint(plan.schedule, sizes).fits_in(_footprint(plan, self._allowed))

    def _in_place_of(
        self, planner: BlockPlanner, plan: CapturedPlan | None, sizes: Sizes, agreed: Agreement
    ) -> Schedule:
        if plan is not None and self._budget is not None and not self.is_short:
            taken = (plan.graph.graph.alternatives[index] for index in plan.schedule.alternatives)
            rewrites = list(dict.fromkeys((one.rewrite, one.form, one.tiles) for one in taken))
            if (found := planner.within(sizes, _room(plan, self._allowed), rewrites, agreed)) is not None:
                return found
        return planner.lowest(sizes, self._copies, agreed)

    def run(self, graph: BlockGraph, chosen: ChosenSchedule, block: BlockCall, args: Sequence[Any]) -> Sequence[Any]:
        """Calls a block in a forward that is not being recorded."""
        ran = graph.run(chosen.schedule, args, chosen.offloaded, block.kind.wrap_from_now_on)
        if chosen.plan is not None and self._budget is not None:
            excess = self._measure_growth(graph, chosen, ran.observed)
            self.excess = self.excess or (excess and excess.replace(graph.path, block.path, 1))
        return ran.results

    def record(
        self, graph: BlockGraph, chosen: ChosenSchedule, block: BlockCall, args: Sequence[Any]
    ) -> tuple[Sequence[Any], CapturedRun]:
        """Calls a block in a forward that is being recorded."""
        ran = graph.run(chosen.schedule, args, chosen.offloaded, block.kind.wrap_from_now_on)
        real = (*chosen.sizes, *ran.observed.items())
        assumed = real if _excess(graph, chosen.sizes, ran.observed) else chosen.sizes
        footprint, given_bytes = graph.footprint(chosen.schedule, real), _given_bytes(args)
        copied_bytes = sum(copied.nbytes for copied in graph.rereads(chosen.schedule).to_copy(args))
        return ran.results, CapturedRun(graph, chosen.schedule, footprint, real, assumed, given_bytes, copied_bytes)

    def _measure_growth(self, graph: BlockGraph, chosen: ChosenSchedule, observed: dict[str, int]) -> str | None:
        """Counts what a call took beyond its plan. Returns a sentence on any size from data that was over it."""
        schedule, _, sizes, plan = chosen
        assert plan is not None
        assumed = _larger(plan.sizes, sizes) if plan.graph is graph else sizes
        excess, is_planned = _excess(graph, assumed, observed), schedule is plan.schedule
        if excess or not is_planned or assumed != plan.sizes:
            own = graph.footprint(schedule, (*sizes, *observed.items()) if excess else sizes)
            expected = _footprint(plan, self._expected) if is_planned else _room(plan, self._expected)
            saved_bytes = max(0, own.saved_bytes - expected.saved_bytes)
            self._saved_bytes += saved_bytes
            self._working_bytes = max(self._working_bytes, own.peak_bytes - expected.peak_bytes - saved_bytes)
            self.relief_bytes += max(0, expected.saved_bytes - own.saved_bytes) if self.is_short else 0
        return excess


def _footprint(plan: CapturedPlan, times: float) -> Footprint:
    """Some multiple of the memory that a block was planned with."""
    return Footprint(*(math.ceil(times * size) for size in plan.graph.footprint(plan.schedule, plan.sizes)))


def _room(plan: CapturedPlan, times: float) -> Footprint:
    """The same for another schedule, none of whose own saves would wait on the host."""
    planned = _footprint(plan, times)
    return planned._replace(saved_bytes=0) if plan.offloaded.values else planned


def _larger(planned: Sizes, sizes: Sizes) -> Sizes:
    """A plan's sizes, each raised to a call's where that is larger."""
    given = dict(sizes)
    return tuple([(name, max(size, given.get(name, 0))) for name, size in planned])


def _given_bytes(args: Sequence[Any]) -> int:
    given = (tensor for tensor in tensors_in(args) if not isinstance(tensor, nn.Parameter))
    return sum([tensor.numel() * tensor.itemsize for tensor in given])


def _excess(graph: BlockGraph, assumed: Sizes, observed: dict[str, int]) -> str | None:
    return graph.size_watch.excess(dict(assumed), observed) if observed else None
