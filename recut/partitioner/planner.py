"""Plans a step: the least added time that obeys the policy and keeps the peak within the budget."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from recut.errors import BudgetError, OptionError
from recut.ir.graph import Graph, Kernel, RecordedBlock
from recut.ir.plan import NOTHING_AGREED, Agreement, Plan, Schedule
from recut.options import DeviceShare, Options, ReplayTransport
from recut.partitioner.check import check
from recut.partitioner.describe import advice_on_peak, budget_error, describe
from recut.partitioner.frontier import Frontier, whole_menu
from recut.partitioner.offload import (
    can_offload,
    fastest_offloading,
    lowest_offloading,
    offloading_for_free,
    spread_candidates,
)
from recut.partitioner.overlap import overlap_replays
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.problem import Choice, Problem
from recut.partitioner.rewrites import (
    Attempt,
    Chosen,
    choose_alternatives,
    prepare_rewritten,
    price_of,
    replayed_in_tiles,
)
from recut.partitioner.schedule import Candidate, evaluate_choice
from recut.partitioner.search.mincut import MinCut
from recut.partitioner.search.wrappers import as_chunk
from recut.partitioner.timed import TimedSchedule, timed_candidate
from recut.quantities import show_bytes

_TIE_PRICE = 32  # ns a MiB: over the cut's 1 ns for each replayed op, and under any device's time to move a MiB


def make_plan(
    graph: Graph, options: Options, sizes: Mapping[str, int] | None = None, agreed: Agreement = NOTHING_AGREED
) -> Plan:
    """The plan for a graph, or BudgetError. `sizes` overrides the values of symbols."""
    if isinstance(options.budget, DeviceShare):
        raise OptionError(
            f'budget="{options.budget}" is a share of what a running process holds, and there is none here. '
            "Give a number of bytes, or ask `recut fit`."
        )
    best = Planner(graph, sizes, agreed).best(options)
    plan = describe(best.timed, *price_of(graph, best.prepared))
    replayed = (*plan.replayed, *replayed_in_tiles(graph, best.alternatives, best.prepared.symbols))
    plan = replace(plan, replayed=replayed, schedule=replace(plan.schedule, alternatives=best.alternatives))
    if isinstance(options.budget, int):
        if plan.peak_bytes > options.budget:
            raise _over_budget(graph, best.prepared, replace(plan, budget_bytes=None), options.budget)
        plan = replace(plan, budget_bytes=options.budget)
    check(graph, plan, best.prepared.exact)
    return plan


class Planner:
    """Plans one graph under any number of budgets, and analyses and searches each choice of alternatives only once.

    The options of its calls may differ in the size of `budget` and in `replay_transport`, and in nothing else.
    """

    def __init__(self, graph: Graph, sizes: Mapping[str, int] | None, agreed: Agreement = NOTHING_AGREED) -> None:
        self._graph, self._sizes, self._agreed = graph, sizes, agreed
        self._prepared: dict[Chosen, PreparedGraph | None] = {}
        self._frontiers: dict[tuple[Chosen, frozenset[int]], Frontier] = {}

    def best(self, options: Options, enough_bytes: int = -1) -> Attempt:
        """The fastest plan within the budget, or else the lowest. A peak of at most `enough_bytes` ends the search."""
        peaks: list[int] = []

        def attempt(chosen: Chosen) -> TimedSchedule | None:
            if any(peak <= enough_bytes for peak in peaks) or (timed := self._schedule(options, chosen)) is None:
                return None
            peaks.append(timed.peak_bytes)
            return timed

        symbols = self._graph.bind(options.imbalance, self._sizes)
        best = choose_alternatives(self._graph, options, symbols, self._agreed, attempt)
        if best.fits or not self._graph.alternatives:
            return best
        return self.best(replace(options, budget="min"))  # where the search among them ends depends on the budget

    def _schedule(self, options: Options, chosen: Chosen) -> TimedSchedule | None:
        """The best schedule with some alternatives, or None if they do not go together."""
        if chosen not in self._prepared:
            self._prepared[chosen] = prepare_rewritten(self._graph, chosen, options, self._sizes)
        if (prepared := copy.copy(self._prepared[chosen])) is None:
            return None
        prepared.options, transport = options, self._agreed.replayed
        if options.budget is None:
            return offloading_for_free(prepared, _by_policy(prepared, transport))
        if not prepared.problem.forward or not prepared.problem.backward:  # there is nothing to search
            candidate = _by_policy(prepared, transport)
            return _if_it_fits(prepared, candidate) or _lowest(prepared, [candidate])
        if prepared.graph.blocks is None:
            return self._for_one_graph(prepared, chosen)
        return self._for_recorded_step(prepared, chosen, prepared.graph.blocks)

    def _for_one_graph(self, prepared: PreparedGraph, chosen: Chosen) -> TimedSchedule:
        """A region that spans segments is outside what a frontier sees, so the policy's own cut is tried first."""
        transport = self._agreed.replayed
        by_policy = [_by_policy(prepared, transport)] if prepared.spanning() else []
        if by_policy and (found := _if_it_fits(prepared, by_policy[0])):
            return found
        found, floors = self._search(prepared, chosen, _problems(prepared, transport), nest=transport is None)
        return found or _lowest(prepared, [*by_policy, *floors])

    def _for_recorded_step(
        self, prepared: PreparedGraph, chosen: Chosen, blocks: Sequence[RecordedBlock]
    ) -> TimedSchedule:
        """A wrapper cannot nest, so here a chunk stands for the tightest plans."""
        problems, must_chain = _problems(prepared, self._agreed.replayed), any(block.must_chain for block in blocks)
        chunk = as_chunk(problems[-1], blocks) if must_chain or problems[-1].kept == prepared.problem.kept else None
        if chunk and must_chain:
            return _lowest(prepared, [chunk])
        found, floors = self._search(prepared, chosen, problems, nest=False)
        if prepared.options.budget == "min" and not any(block.is_compiled for block in blocks):
            floors = [_with_every_wrapper(problems[-1])]  # it holds the least of what no recording sees, such as a pool
        return found or _lowest(prepared, [*floors, *filter(None, [chunk])])

    def _search(
        self, prepared: PreparedGraph, chosen: Chosen, problems: Sequence[Problem], nest: bool
    ) -> tuple[TimedSchedule | None, list[Candidate]]:
        """The fastest schedule of the first problem that fits the budget, if any does, and the lowest candidates."""
        budget, floors = prepared.options.budget, list[Candidate]()
        for problem in problems:
            if (key := (chosen, problem.kept)) not in self._frontiers:
                self._frontiers[key] = Frontier(prepared, problem, nest)
            if isinstance(budget, int) and (found := _fastest(prepared, self._frontiers[key], budget)):
                return found, floors
            floors += _floors(prepared, self._frontiers[key])
        return None, floors


def _by_policy(prepared: PreparedGraph, transport: Collection[int] | None) -> Candidate:
    """The fastest cut that drops what the regions hold, saves their inputs and repeats no other collective.

    Fused arithmetic hides behind its kernel's memory traffic, so it does not justify a save. A draw's does not hide.
    With no budget to weigh it against, each save takes its first save method.
    """
    masks = _cheap_constants(prepared)
    if transport is None:
        problem = prepared.keeping((prepared.payloads | frozenset(prepared.rules.boundary)) - masks)
    else:
        problem = prepared.agreeing(transport)
    problem = replace(problem, dropped=problem.dropped | masks)
    everything = frozenset(range(len(problem.home)))
    hidden = (op.kernel is Kernel.FUSED and not op.is_random for op in prepared.with_stand_ins.ops)
    time_ns = tuple(0 if hides else ns for hides, ns in zip(hidden, prepared.costs.time_ns, strict=True))
    saved = MinCut(replace(problem, costs=replace(prepared.costs, time_ns=time_ns))).cut(_TIE_PRICE).saved
    storable = saved.intersection(problem.stand_ins_of) if prepared.options.budget is None else frozenset()
    stored = frozenset(problem.stand_ins_of[value][0].stand_in for value in storable)
    return evaluate_choice(problem, Choice(saved, held=everything - problem.inlined - masks - storable, stored=stored))


def _cheap_constants(prepared: PreparedGraph) -> frozenset[int]:
    """Tensors such as causal masks: large, cheap and independent of the weights. They are always recomputed."""
    size, forward = prepared.costs.bytes, prepared.graph.ops[: len(prepared.segment)]
    drawn = (value for op in forward if op.is_random for value in op.outputs)
    learned = prepared.graph.downstream(prepared.graph.weights().union(drawn))
    cheap = (op for op in forward if op.kernel is Kernel.FUSED or not op.inputs)
    masks = {value for op in cheap for value in op.outputs if size[value] > 2 * sum(size[read] for read in op.inputs)}
    return frozenset(masks) - learned - prepared.problem.kept


def _problems(prepared: PreparedGraph, transport: Collection[int] | None) -> list[Problem]:
    """The problems to try, in order of preference."""
    if transport is not None:
        return [prepared.agreeing(transport)]
    saving = prepared.keeping(prepared.payloads)
    if prepared.options.replay_transport is ReplayTransport.NEVER or saving.kept == prepared.problem.kept:
        return [saving]
    return (
        [saving, prepared.problem]
        if prepared.options.replay_transport is ReplayTransport.IF_NEEDED
        else [prepared.problem]
    )


def _overlapped(timed: TimedSchedule) -> TimedSchedule:
    """A schedule with replays under its collectives, as far as the budget or else its own peak allows."""
    budget = timed.prepared.options.budget
    return overlap_replays(timed, max(timed.peak_bytes, budget if isinstance(budget, int) else 0))


def _fastest(prepared: PreparedGraph, frontier: Frontier, budget: int) -> TimedSchedule | None:
    """The faster of a frontier's plan for a budget and its best plan that offloads, each with its overlap."""
    fitting = frontier.fitting(budget)
    found = [timed_candidate(prepared, fitting)] if fitting else []
    if can_offload(prepared) and frontier.peak_bytes(len(frontier) - 1) > budget:
        found += filter(None, [fastest_offloading(prepared, frontier, budget)])
    return min(map(_overlapped, found), key=lambda timed: timed.time_ns, default=None)  # a hidden replay beats a copy


def _floors(prepared: PreparedGraph, frontier: Frontier) -> list[Candidate]:
    """The candidates that may give the lowest peak."""
    return spread_candidates(frontier) if can_offload(prepared) else [frontier.candidate(frontier.floor)]


def _if_it_fits(prepared: PreparedGraph, candidate: Candidate) -> TimedSchedule | None:
    fits = isinstance(budget := prepared.options.budget, int) and prepared.peak_bytes(candidate) <= budget
    return _overlapped(timed_candidate(prepared, candidate)) if fits else None


def _lowest(prepared: PreparedGraph, candidates: Sequence[Candidate]) -> TimedSchedule:
    return _overlapped(_lowest_alone(prepared, candidates))


def _lowest_alone(prepared: PreparedGraph, candidates: Sequence[Candidate]) -> TimedSchedule:
    """With no replay under a collective."""
    if can_offload(prepared):
        return lowest_offloading(prepared, candidates)
    return timed_candidate(prepared, min(candidates, key=prepared.peak_bytes))


def schedules_by_speed(
    graph: Graph, options: Options, sizes: Mapping[str, int], chosen: Chosen, transport: Collection[int] | None
) -> Iterator[Schedule]:
    """A block's best schedules with some alternatives, fastest first. Those that repeat no collective come first."""
    if (prepared := prepare_rewritten(graph, chosen, options, sizes)) is not None:
        for problem in _problems(prepared, transport):
            for candidate in whole_menu(prepared, problem):
                yield replace(timed_candidate(prepared, candidate).schedule, alternatives=chosen)


def _over_budget(graph: Graph, prepared: PreparedGraph, plan: Plan, budget: int) -> BudgetError:
    notes, remedies = advice_on_peak(graph, prepared.options, plan)
    kept = sum(prepared.costs.bytes[value] for value in prepared.payloads.intersection(plan.schedule.saves))
    if kept and prepared.options.replay_transport is ReplayTransport.NEVER:
        notes.append(f'{show_bytes(kept)} of the saves is transport output, kept because replay_transport="never".')
        remedies["replay_transport"] = ReplayTransport.IF_NEEDED.value
    if any(symbol.received for symbol in prepared.graph.symbols) and prepared.options.imbalance > 1:
        notes.append(f"It allows for imbalance={prepared.options.imbalance:g}, which you can lower.")
    error = budget_error(plan, budget, notes, remedies)
    error.plan = plan
    return error


def peak_with_every_wrapper(graph: Graph, options: Options, sizes: Mapping[str, int]) -> int:
    """The peak of a recorded step as it was recorded: with a wrapper around each block that keeps no matmul."""
    prepared = PreparedGraph(graph, options, sizes)
    return _lowest_alone(prepared, [_with_every_wrapper(_problems(prepared, None)[-1])]).peak_bytes


def _with_every_wrapper(problem: Problem) -> Candidate:
    boundaries = frozenset(value for value, home in enumerate(problem.home) if home < 0)
    return evaluate_choice(
        problem, Choice(boundaries, wrapped=frozenset(wrapper.marker for wrapper in problem.wrappers or ()))
    )


def chunk_fits(graph: Graph, options: Options, sizes: Mapping[str, int]) -> bool:
    """Whether a recorded step would be within its budget as one chunk."""
    prepared = PreparedGraph(graph, options, sizes)
    chunk = as_chunk(prepared.problem, graph.blocks or ())
    return chunk is not None and not (isinstance(options.budget, int) and prepared.peak_bytes(chunk) > options.budget)
