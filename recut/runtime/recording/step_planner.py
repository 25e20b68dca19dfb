"""The plan of a recorded step, which is made again whenever more is learned about that step."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from recut.distributed.agreement import own_rank
from recut.distributed.imbalance import warn_over_budget
from recut.dumps.dump import make_dump
from recut.dumps.write import save
from recut.errors import BudgetError
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.options import Compiler, Names, Options
from recut.partitioner.describe import advice_on_peak, budget_error
from recut.partitioner.planner import Planner, chunk_fits, make_plan, peak_with_every_wrapper
from recut.quantities import show_bytes
from recut.runtime.controller.base import Controller
from recut.runtime.progress import noting_if_slow
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.head_room import HeadRoom, with_head_room
from recut.runtime.recording.step import BlockPlan, CapturedPlan, RecordedStep, StepGraph
from recut.runtime.recording.tables import rows_symbol

log = logging.getLogger("recut")


class StepPlan(NamedTuple):
    """A plan, with what follows from it for a forward."""

    graph: Graph
    plan: Plan
    blocks: Mapping[Place, BlockPlan | CapturedPlan]
    fits_as_chunk: bool
    head_room: HeadRoom
    repeating_wrappers: frozenset[str]  # the blocks whose wrappers repeat their collectives
    slack: float  # how many times its peak would fit in what the budget has not reserved; infinite for the lowest peak


class Allowances(NamedTuple):
    """What a plan leaves room for, beyond the step as it was recorded."""

    reserved_bytes: int = 0  # for tensors that have been larger in another call with these inputs
    headroom: float = 0.0  # the share of the budget to leave for inputs that keep growing
    retains_graph: bool = False  # a backward has kept its saves, which are then counted as one more forward's
    creates_graph: bool = False  # a backward was itself differentiated, which no plan covers


class StepPlanner:
    """Plans a recorded step for whatever its controller says at the time.

    Its memory is known in two forms. The *likely* one includes estimates, and plans are made for it. The *least* one
    leaves them out, and only if that fits neither the budget nor the controller's limit is the step refused.
    """

    def __init__(self, recorded: RecordedStep, controller: Controller) -> None:
        self.recorded, self.controller, self.allowances = recorded, controller, Allowances()
        self.awaits_backward: Callable[[], bool] = lambda: False
        self._least_bytes = 0  # the lower bound, if no plan fitted the budget
        self._latest: tuple[object, StepPlan | BudgetError] | None = None

    def allow(self, **changes: Any) -> None:
        """Changes some of its allowances."""
        self.allowances = self.allowances._replace(**changes)

    @property
    def is_waiting(self) -> bool:
        """Whether calls must take the lowest peak until more is known."""
        return self.awaits_backward() or (self.controller.is_measuring and not self.recorded.after_return.is_measured)

    def early_error(self) -> BudgetError | None:
        """At the end of forward: the error, if it is already certain that no plan fits."""
        options, limit_bytes = self.controller.options, self.controller.limit_bytes
        budget = options.budget
        if not isinstance(budget, int) or self.recorded_peak(True, options.in_flight) <= max(budget, limit_bytes):
            return None
        return result if isinstance(result := self.plan(), BudgetError) else None

    def plan(self) -> StepPlan | BudgetError:
        """The plan for what is known now."""
        key = self.controller.options, self.allowances, self.recorded.knowledge
        if self._latest is None or self._latest[0] != key or self._is_refusal_outdated():
            with noting_if_slow("planning the recorded step"):
                self._latest = key, self._plan(self._options())
        return self._latest[1]

    def recorded_peak(self, is_lower_bound: bool = False, in_flight: int = 1) -> int:
        """The peak of the step as it was recorded."""
        options = dataclasses.replace(self._options(), in_flight=in_flight)
        graph = self.recorded.graph(options, is_lower_bound, as_recorded=True).graph
        deliveries = [] if is_lower_bound else self.recorded.recorder.deliveries.all
        rows = {rows_symbol(at): delivery.rows for at, delivery in enumerate(deliveries)}
        return peak_with_every_wrapper(graph, options, rows)

    def low_peak(self, enough_bytes: int) -> int:
        """The lowest peak of any plan, or the first that is found within `enough_bytes`."""
        step = self.recorded.graph(lowest := dataclasses.replace(self._options(), budget="min"))
        return Planner(step.graph, step.sizes).best(lowest, enough_bytes).timed.peak_bytes

    def _options(self) -> Options:
        """The controller's, with the regions and the compiler that the record shows."""
        recorder = self.recorded.recorder
        compilers = {block.captured.graph.options.compiler for block in recorder.blocks if block.captured}
        compiler = Compiler.INDUCTOR if Compiler.INDUCTOR in compilers else Compiler.EAGER
        options = dataclasses.replace(self.controller.options.without_policy(), structure=Names(), device_memory=None)
        return dataclasses.replace(options, marks=tuple(recorder.marks), compiler=compiler, inductor=(), mode=None)

    def _is_refusal_outdated(self) -> bool:
        """The limit of a share moves with each batch, which is worth a new plan only if the answer changes."""
        is_refused = self._latest is not None and isinstance(self._latest[1], BudgetError)
        return self.controller.is_measuring and is_refused != (self._least_bytes > max(1, self.controller.limit_bytes))

    def _plan(self, options: Options) -> StepPlan | BudgetError:
        step, allowed, self._least_bytes = self.recorded.graph(options), self.allowances, 0
        budget = options.budget if isinstance(options.budget, int) else None
        target = None
        if budget is not None and not allowed.creates_graph:
            target = max(1, int(budget * (1 - allowed.headroom)) - allowed.reserved_bytes)
        in_flight = options.in_flight + 1 if allowed.retains_graph else options.in_flight
        wanted = dataclasses.replace(options, budget=target or "min", in_flight=in_flight)
        try:
            plan = make_plan(step.graph, wanted, step.sizes)
        except BudgetError as error:
            if isinstance(lowest := self._lowest_or_refusal(step, options, wanted, error), BudgetError):
                self._dump(step, options, lowest)
                return lowest
            plan = lowest
        plan = dataclasses.replace(plan, budget_bytes=budget)
        self._dump(step, options, plan)
        plan, room = with_head_room(step.graph, plan, self.recorded.heads, target)
        log.info("%s", plan)
        has_one_group = len(self.recorded.recorder.groups) == 1
        fits_as_chunk = has_one_group and (plan.schedule.chained or chunk_fits(step.graph, options, step.sizes))
        blocks = self.recorded.block_plans(step, plan)
        wrappers = ((name, own) for (name, _), own in blocks.items() if isinstance(own, BlockPlan) and own.is_wrapped)
        repeating = frozenset(name for name, own in wrappers if own.repeats_collectives)
        slack = math.inf if budget is None else max(1.0, (budget - allowed.reserved_bytes) / max(1, plan.peak_bytes))
        return StepPlan(step.graph, plan, blocks, fits_as_chunk, room, repeating, slack)

    def _lowest_or_refusal(
        self, step: StepGraph, options: Options, wanted: Options, error: BudgetError
    ) -> Plan | BudgetError:
        """For a step whose likely form has no plan with the `wanted` options."""
        budget, lowest = options.budget, dataclasses.replace(options, budget="min")
        assert isinstance(budget, int)
        plan, limit_bytes = make_plan(step.graph, lowest, step.sizes), max(budget, self.controller.limit_bytes)
        if plan.peak_bytes <= budget:
            return plan
        if self.recorded.scale > 1 and self.recorded.has_backward:
            warn_over_budget(
                f"by an estimate from this smaller input, the largest peaks at {show_bytes(plan.peak_bytes)} of a "
                f"budget of {show_bytes(budget)}."
            )
        least = self.recorded.graph(options, is_lower_bound=True)
        self._least_bytes = make_plan(least.graph, lowest, least.sizes).peak_bytes
        if self._least_bytes <= limit_bytes:
            return plan
        peak_bytes = max(plan.peak_bytes, self.recorded_peak())  # a budget must also hold the step that is recorded
        if (wanted.budget, wanted.in_flight, peak_bytes) == (limit_bytes, options.in_flight, plan.peak_bytes):
            return copy.copy(error)
        advice = advice_on_peak(step.graph, options, plan)
        return budget_error(dataclasses.replace(plan, peak_bytes=peak_bytes), limit_bytes, *advice)

    def _dump(self, step: StepGraph, options: Options, plan: Plan | BudgetError) -> None:
        if options.dump is not None and (self.recorded.has_backward or isinstance(plan, BudgetError)):
            dump = make_dump(step.graph, options, step.sizes, plan=plan)
            save(dataclasses.replace(dump, rank=own_rank()), Path(options.dump))
