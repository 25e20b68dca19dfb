"""The report's answer in words: whether the step fits, what holds its peak, and what to change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from recut.dumps.dump import Dump
from recut.offline import replan
from recut.offline.summary import MADE_WITHOUT, NO_BUDGET, Summary
from recut.offline.views.choices import Choices, OtherPlan, budget_for
from recut.offline.views.text import show_share
from recut.options import REWRITES
from recut.partitioner.describe import find_obstacles, spell
from recut.partitioner.peak import OTHER_MICROBATCHES
from recut.quantities import show_bytes, show_peak

_LARGE_SHARE = 0.05  # of the peak; a smaller holder is not worth a change to the job
_NOTABLE_PEAK = 0.02  # a budget this close to the lowest is as good
_NOTABLE_TIME = 0.01  # of the step; no cost profile is more accurate
_LENGTHS = {"batch": "a microbatch of {}", "seq": "sequences of {} tokens"}
_OPTIONS = {
    "outputs": ("return only the loss", "The training step must read nothing else."),
    "accumulate": (
        "add each gradient to .grad as it is made",
        "Gradients then count as resident, outside the budget, which frees memory only if the job accumulates them.",
    ),
}


@dataclass(frozen=True)
class Advice:
    """One change to the job, and what it would do."""

    title: str
    effect: str
    options: str = ""  # Python keywords to paste


def verdict(summary: Summary, choices: Choices) -> str:
    """Whether the step fits, in one or two sentences."""
    peak, added = show_peak(summary.peak_bytes), _added(choices.own)
    if summary.fits and isinstance(summary.budget, int):
        return f"This step fits in {show_peak(summary.budget)}. It peaks at {peak} and {added}."
    if summary.fits:
        return f"This step peaks at {peak} and {added}."
    asked = show_peak(summary.budget, round_up=False) if isinstance(summary.budget, int) else "its budget"
    return f"This step does not fit in {asked}. It needs a budget of {show_peak(summary.minimum_bytes or 0)}."


def main_cause(dump: Dump, summary: Summary) -> str:
    """What stands in the way of a budget that failed, and the kind of memory that holds most of the peak."""
    if not summary.peak_bytes or not summary.held_at_peak:
        return "It allocates nothing."
    obstacles = [] if summary.fits else find_obstacles(dump.graph, dump.options, dump.plan)
    kind, size = next(iter(summary.held_at_peak.items()))
    largest = f"{min(100, 100 * size // summary.peak_bytes)}% of the peak is {kind}."
    return f"{' '.join(obstacle.note for obstacle in obstacles) or largest} The peak falls in {summary.peak_place}."


def advise(dump: Dump, summary: Summary, choices: Choices, progress: replan.Progress) -> list[Advice]:
    """For a budget that failed, the ways to fit, each by itself. Otherwise, to a faster step or a lower peak."""
    excess_bytes = (summary.minimum_bytes or summary.peak_bytes) - summary.peak_bytes  # a first step's, over any plan
    obstacles = _without_obstacles(dump, excess_bytes, progress)
    budgets = [*_other_budgets(summary, choices), *(() if excess_bytes else _lower_than_any_budget(choices))]
    if summary.fits:
        found = [*budgets, *obstacles]
    else:
        others = () if excess_bytes else _ways_to_fit(dump, choices)
        found = [*others, *obstacles, *_shorter_inputs(dump, progress), *budgets]
    if (size := summary.held_at_peak.get(OTHER_MICROBATCHES, 0)) > _LARGE_SHARE * summary.peak_bytes:
        effect = f"With {summary.in_flight} in flight, the others hold {show_bytes(size)} of the peak."
        found.append(Advice("Keep fewer microbatches in flight", effect))
    distinct: dict[str, Advice] = {}
    for change in [*found, *_missing_rewrites(dump, summary)]:
        distinct.setdefault(change.options or change.title, change)
    return list(distinct.values())


def _added(plan: OtherPlan) -> str:
    share = show_share(plan.added_time)
    return (
        "takes no longer" if share == "+0.0%" else f"takes {share[1:]} {'longer' if share[0] == '+' else 'less time'}"
    )


def _outcome(plan: OtherPlan) -> str:
    rewrites = f", with {' and '.join(plan.rewrites)}" if plan.rewrites else ""
    return f"The step peaks at {show_peak(plan.peak_bytes)} and {_added(plan)}{rewrites}."


def _ways_to_fit(dump: Dump, choices: Choices) -> Iterator[Advice]:
    """A policy or a rule about transport may be all that stands in the way."""
    budget = dump.options.budget if isinstance(dump.options.budget, int) else 0
    for title, plans in (
        ("Give a budget alone, with no policy" if dump.options.policy else "Plan again", choices.budgets),
        ("Let backward repeat collectives", choices.transport_budgets),
        ("Use a policy in place of the budget", choices.policies),
    ):
        if fitting := [plan for plan in plans if plan.peak_bytes <= budget]:
            best = min(fitting, key=lambda plan: plan.added_time)
            yield Advice(title, f"That fits. {_outcome(best)}", spell(best.options))
            return


def _without_obstacles(dump: Dump, excess_bytes: int, progress: replan.Progress) -> Iterator[Advice]:
    """The options that the error names, as one change, with whatever else a failed budget then needs."""
    obstacles = find_obstacles(dump.graph, dump.options, dump.plan)
    if not (options := {name: value for obstacle in obstacles for name, value in obstacle.options.items()}):
        return
    steps, effect = ([_OPTIONS[name][part] for name in options] for part in (0, 1))
    if dump.error is None or not isinstance(dump.options.budget, int):
        effect[:0] = [obstacle.note for obstacle in obstacles if obstacle.options]
    else:
        progress(f"planning {spell(options)}")
        budget = max(1, dump.options.budget - excess_bytes)
        if (estimate := replan.as_if_traced_with(dump, options, budget)).error is not None:
            shorter = (
                (words, found) for axis, words in _LENGTHS.items() if (found := replan.fitting_length(estimate, axis))
            )
            if first := next(shorter, None):
                words, (length, estimate) = first
                steps.append(f"use {words.format(length)}")
            else:
                steps.append("raise the budget")
                options["budget"] = budget_for(estimate.plan.peak_bytes + excess_bytes)
        effect.insert(0, f"That fits, by an estimate from this dump, at {show_peak(estimate.plan.peak_bytes)}.")
    yield Advice(", and ".join(steps).capitalize(), " ".join(effect), spell(options))


def _missing_rewrites(dump: Dump, summary: Summary) -> Iterator[Advice]:
    """The page's budgets can only take the rewrites that the options allow and the dump holds."""
    if dump.graph.blocks is not None:
        return
    effect = "Rewrites such as a tiled loss can give a lower peak and a faster step than any on this page."
    if isinstance(dump.options.rewrites, tuple) and set(dump.options.rewrites) != set(REWRITES):
        yield Advice("Allow every rewrite", effect, spell({"rewrites": "auto"}))
    elif all(group.detail in (MADE_WITHOUT, NO_BUDGET) and not group.count for group in summary.rewrites):
        yield Advice("Make a new dump under a budget", f"This one holds no rewrites. {effect}")


def _shorter_inputs(dump: Dump, progress: replan.Progress) -> Iterator[Advice]:
    for axis, words in _LENGTHS.items():
        if found := replan.fitting_length(dump, axis, progress):
            length, answer = found
            yield Advice(f"Use {words.format(length)}", f"That fits, at {show_peak(answer.plan.peak_bytes)}.")


def _other_budgets(summary: Summary, choices: Choices) -> Iterator[Advice]:
    if not choices.budgets:
        return
    own, floor, fastest = choices.own, choices.budgets[0], choices.budgets[-1]
    lowest = [plan for plan in choices.budgets if plan.peak_bytes <= (1 + _NOTABLE_PEAK) * floor.peak_bytes][-1]
    budget = summary.budget if isinstance(summary.budget, int) else 0
    if not summary.fits:
        if floor.peak_bytes > budget or summary.minimum_bytes != summary.peak_bytes:
            title = "Raise the budget" + (", with no policy" if summary.policy else "")
            yield Advice(title, _outcome(lowest), spell(lowest.options))
    else:
        within = [plan for plan in choices.budgets if plan.peak_bytes <= own.peak_bytes]
        if within and within[-1].added_time < own.added_time - _NOTABLE_TIME:
            yield Advice("Run faster in no more memory", _outcome(within[-1]), spell(within[-1].options))
        if lowest.peak_bytes < 0.99 * own.peak_bytes:
            yield Advice("Use the least memory", _outcome(lowest), spell(lowest.options))
    knee = _knee(choices.budgets)
    is_a_gain = knee.peak_bytes < 0.99 * own.peak_bytes or knee.added_time < own.added_time - _NOTABLE_TIME
    if knee not in (lowest, fastest) and is_a_gain:
        yield Advice("Balance memory and time", _outcome(knee), spell(knee.options))
    if summary.fits and fastest is not lowest and fastest.added_time < own.added_time - _NOTABLE_TIME:
        yield Advice("Run fastest, if the memory is there", _outcome(fastest), spell(fastest.options))


def _knee(curve: list[OtherPlan]) -> OtherPlan:
    """The plan past which memory buys less time than it does over the whole curve."""
    memory, time = curve[-1].peak_bytes - curve[0].peak_bytes, curve[0].added_time - curve[-1].added_time
    if time < 2 * _NOTABLE_TIME:
        return curve[0]
    return min(curve, key=lambda plan: plan.peak_bytes * time + plan.added_time * memory)


def _lower_than_any_budget(choices: Choices) -> Iterator[Advice]:
    """The search under a budget is not exhaustive, so a policy can peak lower than its floor."""
    if not choices.budgets:
        return
    floor = choices.budgets[0].peak_bytes
    for title, plans in (
        ("Go lower by repeating collectives", choices.transport_budgets),
        ("Go lower with a policy in place of a budget", choices.policies),
    ):
        best = min(plans, key=lambda plan: (plan.peak_bytes, plan.added_time), default=None)
        if best and best.peak_bytes < floor and show_peak(best.peak_bytes) != show_peak(floor):
            effect = (
                f"{_outcome(best)} It holds {show_bytes(floor - best.peak_bytes)} less than the lowest budget's plan."
            )
            yield Advice(title, effect, spell(best.options))
