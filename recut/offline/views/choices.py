"""The plans that other options would give, each with the text that asks for it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from recut.dumps.dump import Dump
from recut.ir.graph import Work
from recut.offline import replan
from recut.options import ReplayTransport, parse_options
from recut.partitioner.planner import Planner
from recut.partitioner.timed import TimedSchedule
from recut.quantities import show_peak

_BUDGETS = 14
_TRANSPORT_RULES = (ReplayTransport.IF_NEEDED, ReplayTransport.IF_CHEAPER, ReplayTransport.NEVER)


@dataclass(frozen=True)
class OtherPlan:
    """A plan, and the options that give it in place of the dump's policy and budget."""

    name: str
    options: dict[str, Any]
    peak_bytes: int
    added_time: float  # a share of the step under policy "none"
    rewrites: tuple[str, ...] = ()


@dataclass(frozen=True)
class Choices:
    """The dump's own plan among the others."""

    base_ns: int  # the step under policy "none"
    own: OtherPlan
    policies: list[OtherPlan]  # "none" is first
    budgets: list[OtherPlan]  # from the lowest that works, each faster than the one before
    transport_budgets: list[OtherPlan]  # the same under the first other `replay_transport` that changes a plan


def budget_for(peak_bytes: int) -> str:
    """The shortest text, to two decimals, of a budget that holds this peak."""
    return show_peak(max(1, peak_bytes)).replace(" bytes", "B").replace(" ", "")


def find_choices(dump: Dump, least_bytes: int, progress: replan.Progress) -> Choices:
    """Plans a dump under every policy, and under budgets from the lowest to that of no recompute.

    No budget is below `least_bytes`.
    """
    *policies, own = replan.compare(dump, progress, lowest=False)
    base_ns, asked = max(1, policies[0].step_ns), replan.policy_options(dump)
    progress("planning budgets")
    unmarked, transport = replan.unmarked(dump), dump.options.replay_transport
    options, planner = replan.changed_options(unmarked.options, {"budget": "min"}), Planner(unmarked.graph, dump.sizes)

    def curve_under(rule: ReplayTransport) -> list[OtherPlan]:
        def plan(budget: int | Literal["min"]) -> TimedSchedule:
            return planner.best(dataclasses.replace(options, budget=budget, replay_transport=rule)).timed

        extra = {} if rule is transport else {"replay_transport": rule.value}
        return _curve(plan, (max(least_bytes, plan("min").peak_bytes), policies[0].peak_bytes), base_ns, extra)

    budgets = curve_under(transport)
    has_transport = any(op.work is Work.TRANSPORT and not op.backward for op in dump.graph.ops)
    curves = (curve_under(rule) for rule in _TRANSPORT_RULES if rule is not transport and has_transport)
    others = next((curve for curve in curves if _figures(curve) != _figures(budgets)), [])
    return Choices(
        base_ns=base_ns,
        own=OtherPlan(own.name, {}, own.peak_bytes, own.added_time, _names(dump.plan.rewrites)),
        policies=[
            OtherPlan(policy.name, asked[policy.name], policy.peak_bytes, policy.added_time) for policy in policies
        ],
        budgets=budgets,
        transport_budgets=others,
    )


def _curve(
    plan: Callable[[int], TimedSchedule], bounds: tuple[int, int], base_ns: int, extra: dict[str, str]
) -> list[OtherPlan]:
    """Each figure comes from the budget as it is written. They crowd near the floor, where time changes fastest."""
    floor, span = bounds[0], max(0, bounds[1] - bounds[0])
    between = [floor + math.ceil(span * (step / _BUDGETS) ** 2) for step in range(1, _BUDGETS)]
    wanted = [floor, *(_round_number(size, (size - floor) // 3) for size in between), floor + span]
    curve: list[OtherPlan] = []
    for text in dict.fromkeys(map(budget_for, sorted(wanted))):
        budget = parse_options({"budget": text}).budget
        assert isinstance(budget, int)
        timed = plan(budget)
        added, rewrites = timed.time_ns / base_ns - 1, _names(timed.prepared.graph.applied)
        if not curve or round(added, 3) < round(curve[-1].added_time, 3):
            curve.append(OtherPlan(text, {"budget": text, **extra}, timed.peak_bytes, added, rewrites))
    return curve


def _figures(curve: list[OtherPlan]) -> list[tuple[int, float]]:
    return [(plan.peak_bytes, plan.added_time) for plan in curve]


def _round_number(size: int, slack: int) -> int:
    """A size of few digits in its own unit, at most `slack` below this one."""
    unit = 1024 ** (max(0, size.bit_length() - 1) // 10)
    steps = (step * unit for step in (100, 50, 10, 5, 1, 0.5, 0.1))
    return next((int(size // step * step) for step in steps if size % step <= min(slack, size // 16)), size)


def _names(rewrites: Iterable[tuple[str, str, str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name, _, _ in rewrites))
