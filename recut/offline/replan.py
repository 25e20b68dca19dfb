"""Asks a dump other questions: other options and sizes, every policy, the largest batch, the whole frontier."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from recut.dumps.dump import Dump, make_dump
from recut.dumps.load import DumpError
from recut.dumps.validate import check_sizes
from recut.errors import OptionError
from recut.ir.axes import at_largest
from recut.ir.graph import Graph, Owner
from recut.ir.hardware import Hardware
from recut.ir.plan import NOTHING_AGREED
from recut.offline.axes import length, resize
from recut.offline.timeline import timeline_of
from recut.options import Options, Policy, parse_options
from recut.partitioner.analysis.blocks import find_blocks
from recut.partitioner.check import PlanError, measure
from recut.partitioner.problem import costs_of

Progress = Callable[[str], None]

_TRACED_WITH = ("compiler", "inductor", "mode", "dump", "outputs", "accumulate")
_MAX_BATCH = 1 << 20
_GROWTH = 16  # from one batch that fits to the next that is tried, until one does not
MAX_TOTAL = 1 << 56  # the planner adds bytes and nanoseconds in 64 bits, and may replay an op many times


def _quiet(what: str) -> None:
    pass


@dataclass(frozen=True)
class ComparedPlan:
    """One row of a comparison. `added_time` is a share of the step's time under policy "none"."""

    name: str
    peak_bytes: int
    saved_bytes: int
    step_ns: int
    added_time: float
    replay_flops: int
    replayed_transport: int


def replan(dump: Dump, changes: Mapping[str, Any], batch: int | None = None, seq: int | None = None) -> Dump:
    """The dump that these options, spelled as for the backend, and these sizes would have given."""
    if "policy" in changes or "budget" in changes:
        dump = unmarked(dump)
    options, sizes = changed_options(dump.options, changes), {**dump.sizes, **resize(dump.graph, batch=batch, seq=seq)}
    if "largest" in changes:
        resize(dump.graph, **dict(options.largest))  # refuses a length that is fixed
        sizes = at_largest(dump.graph, sizes, options.largest)
    try:
        check_sizes(dump.graph, options.imbalance, sizes)
        _check_totals(dump.graph, options, options.hardware or dump.hardware, sizes)
    except ValueError as error:
        raise DumpError(f"{error} with these sizes and options. Change them.") from None
    # What the ranks agreed to replay answers only the question that they were asked.
    agreed = dump.agreed if (options, sizes) == (dump.options, dump.sizes) else NOTHING_AGREED
    answer = make_dump(dump.graph, options, sizes, agreed)
    return dataclasses.replace(answer, rank=dump.rank, wrappers=dump.wrappers)


def as_if_traced_with(dump: Dump, changes: Mapping[str, Any], budget: int) -> Dump:
    """An estimate of the dump that `outputs` or `accumulate` would give, which only a new trace can make exactly.

    Dropped outputs are still computed here, and no rewrite gains from their absence, so it errs on the high side.
    """
    graph = dump.graph
    if "outputs" in changes:
        values = (
            dataclasses.replace(value, bytes=0) if value.owner is Owner.TANGENT and value.shape else value
            for value in graph.values
        )
        outputs = tuple(value for value in graph.outputs if not graph.values[value].shape)
        graph = dataclasses.replace(graph, values=tuple(values), outputs=outputs)
    if "accumulate" in changes:
        vectors = tuple(value for value in graph.gradients if len(graph.values[value].shape) < 2)
        graph = dataclasses.replace(graph, gradients=vectors)
    return make_dump(graph, dataclasses.replace(dump.options, budget=budget), dump.sizes)


def unmarked(dump: Dump) -> Dump:
    """A dump without the regions that `recut.apply` or the decorator marked, which are part of its request."""
    ours = {number for mark in dump.options.marks for number in mark.checkpoints}
    ops = tuple(dataclasses.replace(op, checkpoint=-1) if op.checkpoint in ours else op for op in dump.graph.ops)
    options = dataclasses.replace(dump.options, marks=())
    return dataclasses.replace(dump, graph=dataclasses.replace(dump.graph, ops=ops), options=options)


def _check_totals(graph: Graph, options: Options, hardware: Hardware, sizes: Mapping[str, int]) -> None:
    costs = costs_of(graph, graph.bind(options.imbalance, sizes), hardware)
    total_bytes = sum(costs.bytes) + sum(costs.scratch_bytes)
    if max(options.in_flight * max(1, total_bytes), sum(costs.time_ns), costs.move_ns(total_bytes)) >= MAX_TOTAL:
        raise ValueError("the step's memory or time is out of range")


def changed_options(options: Options, changes: Mapping[str, Any]) -> Options:
    """A policy and a budget are one request, so naming either replaces both. Other options stay as they were."""
    given = dict(changes)
    for name in _TRACED_WITH:
        if name in given:
            raise OptionError(f"{name} cannot change once a graph is traced. Set it and make a new dump.")
    if "policy" in given or "budget" in given:
        given = {"policy": None, "blocks": None, "modules": None, "budget": None, **given}
    kept: dict[str, Any] = {"policy": [policy.value for policy in options.policy]}
    kept |= {"blocks": options.blocks, "modules": options.modules}
    kept |= {"budget": options.budget, "two_batch_overlap": options.two_batch_overlap}
    kept |= {"save_format": options.save_format}
    parsed = parse_options({**kept, **given})
    if "structure" in given and parsed.structure.transport != options.structure.transport:
        raise OptionError("transport ops cannot change once a graph is traced. Name them and make a new dump.")
    return dataclasses.replace(options, **{name: getattr(parsed, name) for name in given})


def largest_batch(
    dump: Dump, changes: Mapping[str, Any], seq: int | None = None, progress: Progress = _quiet
) -> tuple[int, Dump]:
    """The largest batch that has a plan within the budget, and that plan; or 0, and the failure at a batch of 1."""
    if "policy" in changes:
        changes = {"budget": dump.options.budget, **changes}
    if not isinstance(changed_options(dump.options, changes).budget, int):
        raise DumpError("the largest batch needs a budget in bytes. Add one, such as --budget 24GiB.")
    answers: dict[int, Dump] = {}
    fits, fails, stride = 0, None, 1
    while fails is None or fails - fits > 1:
        if fails is None and fits == _MAX_BATCH:
            raise DumpError(f"a batch of {fits:,} still fits, and the search ends there. Check the budget's unit.")
        if fails is None:
            batch = min(max(1, _GROWTH * fits), _MAX_BATCH)
        elif (batch := _size_within_budget(answers[fails], "batch", fails)) > fits:
            stride = 1
        else:  # another schedule may hold a little more than that one
            batch, stride = min(fits + stride, (fits + fails) // 2), 2 * stride
        progress(f"planning a batch of {batch}")
        answers[batch] = replan(dump, changes, batch, seq)
        fits, fails = (batch, fails) if answers[batch].error is None else (fits, batch)
    return fits, answers[max(1, fits)]


def _size_within_budget(failed: Dump, axis: str, present: int) -> int:
    """The largest size below the present one at which a failed dump's own schedule fits, or 0. It takes no search."""
    budget = failed.options.budget
    assert isinstance(budget, int)

    def peak_at(size: int) -> int:
        sizes = {**failed.sizes, **resize(failed.graph, **{axis: size})}
        return measure(failed.graph, failed.plan, failed.graph.bind(failed.options.imbalance, sizes).items())

    return bisect.bisect_right(range(1, present), budget, key=peak_at)


def policy_options(dump: Dump) -> dict[str, dict[str, Any]]:
    """For each policy, the options that ask for it. With no `blocks` in the dump, half of them are selected."""
    paths = [dump.graph.calls[call].path for call in find_blocks(dump.graph.calls, dump.options.structure.blocks)]
    half: list[int | str] = [*paths[: (len(paths) + 1) // 2]]
    if [path.rpartition(".")[2] for path in paths] == [str(key) for key in range(len(paths))]:
        half = [*range(len(half))]
    questions: dict[str, dict[str, Any]] = {policy.value: {"policy": policy.value} for policy in Policy}
    questions[Policy.SELECTED_BLOCKS.value]["blocks"] = list(dump.options.blocks) or half
    questions[Policy.MODULES.value]["modules"] = list(dump.options.modules)
    return questions


def compare(dump: Dump, progress: Progress = _quiet, lowest: bool = True) -> list[ComparedPlan]:
    """Each policy that applies to the model, the lowest budget, and last the dump's own plan."""
    questions = policy_options(dump)
    if lowest:
        questions["budget=min"] = {"budget": "min"}
    rows: list[ComparedPlan] = []
    for name, changes in questions.items():
        progress(f"planning {name}")
        try:
            rows.append(_compared(name, replan(dump, changes), rows))
        except OptionError:  # the model has no such part, or its schedule rules the policy out
            if not rows:
                raise
    return [*rows, _compared("this plan", dump, rows)]


def _compared(name: str, dump: Dump, earlier: list[ComparedPlan]) -> ComparedPlan:
    plan, step_ns = dump.plan, timeline_of(dump).step_ns
    added = step_ns / max(1, earlier[0].step_ns) - 1 if earlier else 0.0
    return ComparedPlan(
        name, plan.peak_bytes, plan.saved_bytes, step_ns, added, plan.replay_flops, plan.replayed_transport
    )


def fitting_length(dump: Dump, axis: str, progress: Progress = _quiet) -> tuple[int, Dump] | None:
    """A smaller batch or sequence length, about the largest, at which a failed budget holds, and its plan."""
    if not isinstance(dump.options.budget, int) or (present := length(dump, axis)) is None:
        return None
    try:
        if not (size := _size_within_budget(dump, axis, present)):
            return None
        size -= size % (1 << max(0, size.bit_length() - 4))  # a round number, such as 3328
        progress(f"planning a {axis} of {size}")
        answer = replan(dump, {}, **{axis: size})
    except (DumpError, PlanError, ValueError):  # batch and seq share a symbol, or the graph cannot have this size
        return None
    return None if answer.error else (size, answer)
