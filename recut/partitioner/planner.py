"""Plans a step: the least added time that obeys the policy and keeps the peak within the budget."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from recut.errors import BudgetError, show_bytes
from recut.options import Options, ReplayTransport
from recut.partitioner.chain import Chain
from recut.partitioner.check import check
from recut.partitioner.describe import describe
from recut.partitioner.graph import Graph, Kernel
from recut.partitioner.menu import build_menu
from recut.partitioner.mincut import Cutter
from recut.partitioner.plan import Plan
from recut.partitioner.problem import Choice, Problem
from recut.partitioner.schedule import Outcome, run
from recut.partitioner.segments import split
from recut.partitioner.step import Step

_SEARCH_OPS = 120_000  # simulated ops for all of a step's menus: a count, not a time, so that plans repeat
_SMALL_GRAPH_OPS = 160  # up to here the whole graph is searched as well, which needs no estimate
_AS_GOOD = 100  # added times within one part in this many are alike: no cost profile is that accurate
_TIE_PRICE = 32  # ns a MiB: over the cut's 1 ns for each replayed op, and under any device's time to move a MiB
_FLOOR_POINTS = 4  # the chain's peaks are estimates, so the floor is the lowest of its first few


def make_plan(
    graph: Graph,
    options: Options,
    sizes: Mapping[str, int] | None = None,
    transport: frozenset[int] | None = None,
) -> Plan:
    """The plan for a graph, or BudgetError.

    `sizes` overrides symbols. `transport` fixes which of forward's collectives are replayed, by their order in it.
    """
    step = Step(graph, options, sizes)
    outcome = _by_policy(step, transport) if options.budget is None else _by_budget(step, transport)
    plan = describe(step, outcome)
    check(graph, plan, step.exact)
    return plan


def _by_policy(step: Step, transport: frozenset[int] | None) -> Outcome:
    """The fastest cut that drops what the regions hold, saves their inputs and repeats no other collective.

    Fused arithmetic hides behind its kernel's memory traffic, so it does not justify a save. A draw's does not hide.
    With no budget to weigh it against, whatever may be packed is.
    """
    masks = _masks(step)
    if transport is None:
        problem = step.keeping((step.payloads | frozenset(step.rules.boundary)) - masks)
    else:
        problem = step.agreeing(transport)
    problem = replace(problem, dropped=problem.dropped | masks)
    everything = frozenset(range(len(problem.home)))
    hidden = (op.kernel is Kernel.FUSED and not op.is_random for op in step.with_packs.ops)
    time_ns = tuple(0 if hides else ns for hides, ns in zip(hidden, step.costs.time_ns, strict=True))
    saved = Cutter(replace(problem, costs=replace(step.costs, time_ns=time_ns))).cut(_TIE_PRICE).saved
    packed = saved.intersection(problem.pack_of) if step.options.budget is None else frozenset()
    return run(problem, Choice(saved, held=everything - problem.inlined - masks - packed, packed=packed))


def _masks(step: Step) -> frozenset[int]:
    """Fused or blank values that owe nothing to a weight and outgrow their inputs. Every block makes its own."""
    size, forward = step.costs.bytes, step.graph.ops[: len(step.segment)]
    drawn = (value for op in forward if op.is_random for value in op.outputs)
    learned = step.graph.downstream(step.graph.weights().union(drawn))
    cheap = (op for op in forward if op.kernel is Kernel.FUSED or not op.inputs)
    masks = {value for op in cheap for value in op.outputs if size[value] > 2 * sum(size[read] for read in op.inputs)}
    return frozenset(masks) - learned - step.problem.kept


class Frontier:
    """A step's plans from the lowest peak to the least time. It does not depend on the budget."""

    def __init__(self, step: Step, problem: Problem, nest: bool = True) -> None:
        self._step = step
        self._choices = _candidates(step, problem, nest)
        self.outcome = functools.cache(lambda point: run(problem, self._choices[point]))

    def __len__(self) -> int:
        return len(self._choices)

    def peak_bytes(self, point: int) -> int:
        return self._step.peak_bytes(self.outcome(point))

    @functools.cached_property
    def floor(self) -> int:
        """The point with the lowest peak."""
        return min(range(min(_FLOOR_POINTS, len(self))), key=lambda point: (self.peak_bytes(point), -point))

    def fitting(self, budget: int) -> Outcome | None:
        """The plan for a budget: of those as good as the fastest that fits, the lowest.

        The last bytes of a budget often buy next to no time, and left free they absorb a step that routes unevenly.
        """
        if self.peak_bytes(self.floor) > budget:
            return None
        fastest = self._last(lambda point: self.peak_bytes(point) <= budget)
        time_ns = self.outcome(fastest).time_ns
        time_ns += max(0, time_ns - self.outcome(len(self) - 1).time_ns) // _AS_GOOD
        if self.outcome(self.floor).time_ns <= time_ns:
            return self.outcome(self.floor)
        lowest = self._last(lambda point: self.outcome(point).time_ns > time_ns) + 1
        return self.outcome(lowest if lowest < fastest and self.peak_bytes(lowest) <= budget else fastest)

    def _last(self, holds: Callable[[int], bool]) -> int:
        """Bisects from the floor, where `holds` does. A fixed bisection never gives a looser budget a slower plan."""
        low, high = self.floor, len(self) - 1
        if holds(high):
            return high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low


def _candidates(step: Step, problem: Problem, nest: bool) -> Chain | Sequence[Choice]:
    segments = split(problem, step.segment, step.spanning())
    repeats = Counter(segment.problem for segment in segments)
    weight = {local: count * sum(local.costs.bytes) for local, count in repeats.items()}
    total = max(1, sum(weight.values()))
    menus = {}
    for local in repeats:
        trials = _SEARCH_OPS * weight[local] // total // max(1, len(local.costs.inputs))
        menus[local] = build_menu(local, lambda entry: (entry.saved_bytes, entry.peak_bytes, entry.time_ns), trials)
    chain = Chain(problem, segments, [menus[segment.problem] for segment in segments], step.options.in_flight, nest)
    if len(problem.costs.inputs) > _SMALL_GRAPH_OPS or not nest:
        return chain
    seeds = [chain[point] for point in range(0, len(chain), 1 + len(chain) // 64)]
    trials = _SEARCH_OPS // len(problem.costs.inputs)
    whole = build_menu(problem, lambda entry: (step.peak_bytes(entry), entry.time_ns), trials, seeds)
    return [outcome.choice for outcome in reversed(whole)]


def _problems(step: Step, transport: frozenset[int] | None) -> list[Problem]:
    """The problems to try, in order of preference."""
    if transport is not None:
        return [step.agreeing(transport)]
    saving = step.keeping(step.payloads)
    if step.options.replay_transport is ReplayTransport.NEVER or saving.kept == step.problem.kept:
        return [saving]
    return [saving, step.problem] if step.options.replay_transport is ReplayTransport.IF_NEEDED else [step.problem]


def _by_budget(step: Step, transport: frozenset[int] | None) -> Outcome:
    budget = step.options.budget
    if not step.problem.forward or not step.problem.stops or step.spanning():
        floors = [_by_policy(step, transport)]
        if isinstance(budget, int) and step.peak_bytes(floors[0]) <= budget:
            return floors[0]
    else:
        floors = []
    for problem in _problems(step, transport) if step.problem.forward and step.problem.stops else []:
        frontier = Frontier(step, problem, nest=transport is None)
        if isinstance(budget, int) and (outcome := frontier.fitting(budget)):
            return outcome
        floors.append(frontier.outcome(frontier.floor))
    lowest = min(floors, key=step.peak_bytes)
    if isinstance(budget, int):
        raise _budget_error(step, lowest, budget)
    return lowest


def _budget_error(step: Step, lowest: Outcome, budget: int) -> BudgetError:
    plan = describe(step, lowest)
    holders = ", ".join(f"{show_bytes(size)} of {what}" for what, size in plan.held_at_peak if size)
    remedies = ["Raise the budget", "use a smaller microbatch"]
    kept = sum(step.costs.bytes[value] for value in step.payloads & lowest.choice.saved)
    if kept and step.options.replay_transport is ReplayTransport.NEVER:
        holders += f'. {show_bytes(kept)} of the saves is transport output, kept because replay_transport="never"'
        remedies.append('set replay_transport="if_needed"')
    if any(symbol.received for symbol in step.graph.symbols) and step.options.imbalance > 1:
        remedies.append(f"lower imbalance from {step.options.imbalance:g}")
    return BudgetError(
        f"no plan fits in {show_bytes(budget)}; the lowest peak is {show_bytes(plan.peak_bytes)} "
        f"({plan.peak_bytes} bytes), in {plan.peak_place}.\nIt holds {holders}.\n{', or '.join(remedies)}.",
        plan.peak_bytes,
    )
