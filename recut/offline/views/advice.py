"""The report's answer in words: whether the step fits, what holds its peak, and what to change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from recut.dumps.dump import Dump
from recut.errors import show_bytes, show_peak
from recut.ir.sizes import evaluate
from recut.offline import replan
from recut.offline.summary import MADE_WITHOUT, NO_BUDGET, Summary
from recut.offline.views.choices import Choices, OtherPlan, spell
from recut.offline.views.text import show_share
from recut.options import REWRITES

_LARGE_SHARE = 0.05  # of the peak; a smaller holder is not worth a change to the job
_NEXT_LIMIT = 0.5  # of the peak; gradients this large set the next peak, wherever this one falls
_NOTABLE_TIME = 0.01  # of the step; no cost profile is more accurate
_FAMILIES = {"logits": "the logits and their gradients", "outputs": "the model's outputs and their gradients"}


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
    return f"This step does not fit in {asked}. It needs a budget of {peak}."


def main_cause(summary: Summary) -> str:
    """The kind of tensor that holds most of the peak."""
    totals: Counter[str] = Counter()
    for holder in summary.holders:
        family = next((name for word, name in _FAMILIES.items() if holder.kind.endswith(word)), holder.kind)
        totals[family] += holder.bytes
    if not totals or not summary.peak_bytes:
        return "It allocates nothing."
    ((family, size),) = totals.most_common(1)
    share = min(100, 100 * size // summary.peak_bytes)
    return f"{share}% of the peak is {family}. It falls in {summary.peak_place}."


def advise(dump: Dump, summary: Summary, choices: Choices, progress: replan.Progress) -> list[Advice]:
    """For a budget that failed, the ways to fit. Otherwise the ways to a faster step or a lower peak."""
    holders = _other_memory(dump, summary)
    budgets = [*_other_budgets(summary, choices), *_lower_than_any_budget(choices)]
    if summary.fits:
        found = [*budgets, *holders]
    else:
        found = [*_ways_to_fit(dump, choices), *holders, *_shorter_inputs(dump, progress), *budgets]
    found += _missing_rewrites(dump, summary)
    distinct: dict[str, Advice] = {}
    for change in found:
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


def _other_memory(dump: Dump, summary: Summary) -> Iterator[Advice]:
    """The large holders that no recompute can free."""
    large = max(1, _LARGE_SHARE * summary.peak_bytes)
    graph, symbols = dump.planned_graph, dict(dump.plan.sizes)
    outputs = [graph.values[value] for value in set(graph.outputs)]
    has_loss = any(value.is_float and not value.shape for value in outputs)
    size = sum(evaluate(value.bytes, symbols) for value in outputs)
    if has_loss and dump.options.outputs is None and size >= large:
        effect = f"The model returns {show_bytes(size)} beside its loss. If the training step reads only the loss, "
        effect += "that is freed early and gets no gradient of its own. Make a new dump to see the plan."
        yield Advice("Return only the loss", effect, spell({"outputs": ["loss"]}))
    size = sum(evaluate(graph.values[value].bytes, symbols) for value in set(graph.gradients))
    at_peak = sum(holder.bytes for holder in summary.holders if holder.kind == "weight gradients")
    if (at_peak >= large or size > _NEXT_LIMIT * summary.peak_bytes) and not dump.options.accumulate:
        effect = f"Backward ends with {show_bytes(size)} of gradients. They would count as resident, outside the "
        effect += "budget. That frees memory if the job accumulates gradients; if not, only LoRA or sharding does."
        yield Advice("Add each gradient to .grad as soon as it exists", effect, spell({"accumulate": True}))
    if (size := summary.held_at_peak.get("other microbatches", 0)) >= large:
        effect = f"With {summary.in_flight} in flight, the others hold {show_bytes(size)} of the peak."
        yield Advice("Keep fewer microbatches in flight", effect)


def _missing_rewrites(dump: Dump, summary: Summary) -> Iterator[Advice]:
    """The page's budgets can only take the rewrites that the options allow and the dump holds."""
    if dump.graph.blocks is not None:
        return
    effect = "Rewrites such as a tiled loss can give a lower peak and a faster step than any on this page."
    if isinstance(dump.options.rewrites, tuple) and set(dump.options.rewrites) != set(REWRITES):
        yield Advice("Allow every rewrite", effect, spell({"rewrites": "auto"}))
    elif any(group.detail in (MADE_WITHOUT, NO_BUDGET) and not group.count for group in summary.rewrites):
        yield Advice("Make a new dump under a budget", f"This one holds no rewrites. {effect}")


def _shorter_inputs(dump: Dump, progress: replan.Progress) -> Iterator[Advice]:
    for axis, title in (("batch", "Use a microbatch of {}"), ("seq", "Use sequences of {} tokens")):
        if found := replan.fitting_length(dump, axis, progress):
            length, answer = found
            effect = f"The budget then holds, with a peak of {show_peak(answer.plan.peak_bytes)}."
            yield Advice(title.format(length), effect)


def _other_budgets(summary: Summary, choices: Choices) -> Iterator[Advice]:
    if not choices.budgets:
        return
    own, lowest, fastest = choices.own, choices.budgets[0], choices.budgets[-1]
    budget = summary.budget if isinstance(summary.budget, int) else 0
    if not summary.fits:
        if lowest.peak_bytes > budget:
            title = "Raise the budget to the lowest that works" + (", with no policy" if summary.policy else "")
            yield Advice(title, _outcome(lowest), spell(lowest.options))
    else:
        within = [plan for plan in choices.budgets if plan.peak_bytes <= own.peak_bytes]
        if within and within[-1].added_time < own.added_time - _NOTABLE_TIME:
            yield Advice("Run faster in no more memory", _outcome(within[-1]), spell(within[-1].options))
        if lowest.peak_bytes < 0.99 * own.peak_bytes:
            yield Advice("Use the least memory that a budget can", _outcome(lowest), spell(lowest.options))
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
