"""The plan of a recorded step, which is made again whenever more is learned about that step."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from recut.distributed.agreement import own_rank
from recut.distributed.imbalance import warn_over_budget
from recut.dumps.dump import make_dump
from recut.dumps.write import save
from recut.errors import BudgetError, show_bytes
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.options import Compiler, Names, Options
from recut.partitioner.describe import advice_on_peak, budget_error
from recut.partitioner.planner import chunk_fits, make_plan, peak_with_every_wrapper
from recut.runtime.progress import noting_if_slow
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.head_room import HeadRoom, with_head_room
from recut.runtime.recording.step import BlockPlan, CapturedPlan, RecordedStep, StepGraph
from recut.runtime.recording.tables import rows_symbol
from recut.runtime.share.meter import Bounds, OutsideMemory

log = logging.getLogger("recut")

# What forward saves a byte more of is taken to grow by up to this many at the peak, with its gradient.
_GROWTH = 2


class StepPlan(NamedTuple):
    """A plan, with what follows from it for a forward."""

    graph: Graph
    plan: Plan
    blocks: Mapping[Place, BlockPlan | CapturedPlan]
    fits_as_chunk: bool
    head_room: HeadRoom
    repeating_wrappers: frozenset[str]  # the blocks whose wrappers repeat their collectives
    slack: float  # how many times its peak would fit in what the budget has not reserved; infinite for the lowest peak


class StepPlanner:
    """A recorded step with the sizes that it was recorded at.

    Its memory is known in two forms. The *likely* one includes estimates, and plans are made for it. The *least* one
    leaves them out, and only if that does not fit is the budget refused. Under a share of the device it must not fit
    `limit_bytes` either, and there is no plan until `outside` has been measured.
    """

    def __init__(
        self, recorded: RecordedStep, options: Options, saved_bytes: Mapping[Place, int], groups: Sequence[str]
    ) -> None:
        self.recorded, self.saved_bytes, self.groups = recorded, saved_bytes, groups
        self.reserved_bytes = 0  # for tensors that have been larger in another call with these inputs
        self.is_retained = False  # a backward has kept its saves, which are then counted as one more forward's
        self.creates_graph = False  # a backward was itself differentiated, which no plan covers
        self.awaits_backward: Callable[[], bool] = lambda: False
        self.outside: OutsideMemory | None = None
        self.limit_bytes = self._least_bytes = 0  # the latter is the lower bound, if no plan fitted the budget
        self.headroom = 0.0  # the share of the budget to leave for inputs that keep growing
        compilers = {block.captured.graph.options.compiler for block in recorded.recorder.blocks if block.captured}
        compiler = Compiler.INDUCTOR if Compiler.INDUCTOR in compilers else Compiler.EAGER
        marks = tuple(recorded.recorder.marks)
        plain = dataclasses.replace(options, policy=(), blocks=(), modules=(), structure=Names(), marks=marks)
        self._options = dataclasses.replace(plain, compiler=compiler, inductor=(), mode=None, device_memory=None)
        self._latest: tuple[object, StepPlan | BudgetError] | None = None
        self.follow(options)

    def follow(self, options: Options) -> None:
        """Takes a new budget, and whether gradients are resident."""
        self._options = dataclasses.replace(self._options, budget=options.budget, accumulate=options.accumulate)
        self.recorded.accumulates = options.accumulate

    @property
    def is_waiting(self) -> bool:
        """Whether calls must take the lowest peak until more is known."""
        return self.awaits_backward() or (self.outside is not None and self.outside.bounds is None)

    def learn(self, outside: Bounds, is_full_size: bool, tolerance_bytes: int) -> int:
        """Takes what a step added outside the model. Returns how much more that may be than plans allowed for."""
        assert self.outside is not None
        before = self.recorded.after_return
        self.outside.learn(outside, is_full_size, tolerance_bytes)
        self.recorded.after_return = self.outside.bounds or before
        return max(0, self.recorded.after_return.most_bytes - before.most_bytes)

    def early_error(self) -> BudgetError | None:
        """At the end of forward: the error, if it is already certain that no plan fits."""
        options = self._options
        if not isinstance(options.budget, int):
            return None
        if self.recorded_peak(True, options.in_flight) <= max(options.budget, self.limit_bytes):
            return None
        result = self.plan(options.in_flight)
        return result if isinstance(result, BudgetError) else None

    def warn_if_recorded_over(self, in_flight: int) -> None:
        """After the backward of the step that was recorded."""
        budget = self._options.budget
        if isinstance(budget, int) and (peak_bytes := self.recorded_peak(in_flight=in_flight)) > budget:
            warn_over_budget(
                f"it was recorded before it had a plan, and may have peaked at {show_bytes(peak_bytes)} of a "
                f"budget of {show_bytes(budget)}."
            )

    def plan(self, in_flight: int) -> StepPlan | BudgetError:
        """The plan for what is known now."""
        recorded = self.recorded
        learned = recorded.has_backward, recorded.measured_nodes, recorded.outside, recorded.after_return
        tiled = [len(head.runs) for head in recorded.heads]  # a loss may come after the model has returned
        key = in_flight, self._options, learned, tiled, self.reserved_bytes, self.is_retained, self.creates_graph
        if self._latest is None or self._latest[0] != key or self._is_refusal_outdated():
            with noting_if_slow("planning the recorded step"):
                self._latest = key, self._plan(dataclasses.replace(self._options, in_flight=in_flight))
        return self._latest[1]

    def _is_refusal_outdated(self) -> bool:
        is_refused = self._latest is not None and isinstance(self._latest[1], BudgetError)
        return self.outside is not None and is_refused != (self._least_bytes > max(1, self.limit_bytes))

    def growth_bytes(self, saved_bytes: Mapping[Place, int], scale: float = 1.0) -> int:
        """How much higher than planned a forward that saved these bytes may peak. Routed rows have an allowance."""
        allowed = dict.fromkeys(saved_bytes, 1.0)
        for delivery in self.recorded.recorder.deliveries.all:
            allowance = delivery.assumed_rows(self._options.imbalance) / max(1, delivery.rows)
            allowed[delivery.place] = max(allowed.get(delivery.place, 1.0), allowance)
        grown = (
            size - max(scale, self.recorded.scale) * allowed[place] * self.saved_bytes.get(place, 0)
            for place, size in saved_bytes.items()
        )
        return _GROWTH * int(sum(max(0, size) for size in grown))

    def recorded_peak(self, is_lower_bound: bool = False, in_flight: int = 1) -> int:
        """The peak of the step as it was recorded."""
        graph = self.recorded.graph(self._options.imbalance, is_lower_bound, as_recorded=True).graph
        deliveries = [] if is_lower_bound else self.recorded.recorder.deliveries.all
        rows = {rows_symbol(at): delivery.rows for at, delivery in enumerate(deliveries)}
        return peak_with_every_wrapper(graph, dataclasses.replace(self._options, in_flight=in_flight), rows)

    def _plan(self, options: Options) -> StepPlan | BudgetError:
        step, budget, self._least_bytes = self.recorded.graph(options.imbalance), options.budget, 0
        unreserved = (
            max(1, int(budget * (1 - self.headroom)) - self.reserved_bytes) if isinstance(budget, int) else budget
        )
        target = "min" if self.creates_graph else unreserved
        in_flight = options.in_flight + 1 if self.is_retained else options.in_flight
        try:
            plan = make_plan(step.graph, dataclasses.replace(options, budget=target, in_flight=in_flight), step.sizes)
        except BudgetError as error:
            assert isinstance(budget, int)
            lowest = dataclasses.replace(options, budget="min")
            plan = make_plan(step.graph, lowest, step.sizes)
            least = self.recorded.graph(options.imbalance, is_lower_bound=True)
            if plan.peak_bytes > budget and self.recorded.scale > 1 and self.recorded.has_backward:
                warn_over_budget(
                    f"by an estimate from this smaller input, the largest peaks at {show_bytes(plan.peak_bytes)} of a "
                    f"budget of {show_bytes(budget)}."
                )
            limit_bytes = max(budget, self.limit_bytes)
            if plan.peak_bytes > budget:
                self._least_bytes = make_plan(least.graph, lowest, least.sizes).peak_bytes
            if self._least_bytes > limit_bytes:
                refusal = (
                    self._refusal(step.graph, plan, limit_bytes)
                    if target != limit_bytes or self.is_retained or plan.peak_bytes < self.recorded_peak()
                    else copy.copy(error)
                )
                self._dump(step, options, refusal)
                return refusal
        plan = dataclasses.replace(plan, budget_bytes=budget if isinstance(budget, int) else None)
        self._dump(step, options, plan)
        plan, room = with_head_room(step.graph, plan, self.recorded.heads, target if isinstance(target, int) else None)
        log.info("%s", plan)
        fits_as_chunk = len(self.groups) == 1 and (plan.schedule.chained or chunk_fits(step.graph, options, step.sizes))
        blocks = self.recorded.block_plans(step, plan)
        wrappers = ((name, own) for (name, _), own in blocks.items() if isinstance(own, BlockPlan) and own.is_wrapped)
        repeating = frozenset(name for name, own in wrappers if own.repeats_collectives)
        slack = (
            max(1.0, (budget - self.reserved_bytes) / max(1, plan.peak_bytes)) if isinstance(budget, int) else math.inf
        )
        return StepPlan(step.graph, plan, blocks, fits_as_chunk, room, repeating, slack)

    def _refusal(self, graph: Graph, lowest: Plan, budget: int) -> BudgetError:
        """A budget must also hold the step that is recorded."""
        peak_bytes = max(lowest.peak_bytes, self.recorded_peak())
        return budget_error(
            dataclasses.replace(lowest, peak_bytes=peak_bytes), budget, *advice_on_peak(graph, self._options, lowest)
        )

    def _dump(self, step: StepGraph, options: Options, plan: Plan | BudgetError) -> None:
        if options.dump is not None and (self.recorded.has_backward or isinstance(plan, BudgetError)):
            dump = make_dump(step.graph, options, step.sizes, plan=plan)
            save(dataclasses.replace(dump, rank=own_rank()), Path(options.dump))
