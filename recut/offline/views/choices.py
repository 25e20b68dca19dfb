"""The plans that other options would give, each with the text that asks for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from recut.dumps.dump import Dump
from recut.errors import show_peak
from recut.offline import replan
from recut.options import ReplayTransport, parse_options

_BUDGETS, _RECORDED_BUDGETS = 14, 6  # a recorded step is planned from the start for each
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
    sweep, transport = replan.BudgetSweep(dump, progress), dump.options.replay_transport
    bounds = least_bytes, policies[0].peak_bytes
    budgets = _curve(dump, sweep, transport, bounds, base_ns)
    rules = [rule for rule in _TRANSPORT_RULES if rule is not transport and sweep.has_transport]
    curves = (_curve(dump, sweep, rule, bounds, base_ns) for rule in rules)
    others = next((curve for curve in curves if _figures(curve) != _figures(budgets)), [])
    return Choices(
        base_ns=base_ns,
        own=OtherPlan(own.name, {}, own.peak_bytes, own.added_time, _names(dump.plan.rewrites)),
        policies=[OtherPlan(it.name, asked[it.name], it.peak_bytes, it.added_time) for it in policies],
        budgets=budgets,
        transport_budgets=others,
    )


def _curve(
    dump: Dump, sweep: replan.BudgetSweep, transport: ReplayTransport, bounds: tuple[int, int], base_ns: int
) -> list[OtherPlan]:
    """Each figure comes from the budget as it is written. They crowd near the floor, where time changes fastest."""
    floor = max(bounds[0], sweep.plan("min", transport).peak_bytes)
    count = _BUDGETS if dump.graph.blocks is None else _RECORDED_BUDGETS
    span = max(0, bounds[1] - floor)
    between = [floor + math.ceil(span * (step / count) ** 2) for step in range(1, count)]
    wanted = [floor, *(_round_number(size, (size - floor) // 3) for size in between), floor + span]
    extra = {} if transport is dump.options.replay_transport else {"replay_transport": transport.value}
    curve: list[OtherPlan] = []
    for text in dict.fromkeys(map(budget_for, sorted(wanted))):
        budget = parse_options({"budget": text}).budget
        assert isinstance(budget, int)
        plan = sweep.plan(budget, transport)
        added = plan.step_ns / base_ns - 1
        if not curve or round(added, 3) < round(curve[-1].added_time, 3):
            curve.append(OtherPlan(text, {"budget": text, **extra}, plan.peak_bytes, added, _names(plan.rewrites)))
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
