"""Turns the search's result into what a person reads: a plan, or the error for a budget that none fits."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from recut.errors import BudgetError, show_bytes, show_peak
from recut.ir.graph import PRODUCTS, Graph, Op, Owner, Work
from recut.ir.plan import Plan, PlannedTensor
from recut.ir.sizes import evaluate
from recut.options import CAPTURE, TILE_LOSS, Options
from recut.partitioner.analysis.blocks import find_blocks
from recut.partitioner.check import measure, without_overheads
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.simulate import live_before, simulate
from recut.partitioner.timed import TimedSchedule

_NO_OP = Op("", "input", (), ())


def describe(timed: TimedSchedule, rewrite_ns: int = 0, rewrite_flops: int = 0) -> Plan:
    """The plan for a schedule, given what the rewrites in its graph add."""
    prepared, schedule, costs = timed.prepared, timed.schedule, timed.costs
    graph, options = prepared.graph, prepared.options
    replays = [index for index in schedule.steps if not graph.ops[index].backward]
    plain = simulate(costs, [index for index in schedule.steps if graph.ops[index].backward], graph.gradients)
    stores = timed.expanded.stand_ins
    storing_ns = sum(costs.time_ns[it.store] for it in stores)
    storing_ns += sum(costs.move_ns(costs.bytes[it.value]) for it in stores if not it.method.is_asynchronous)
    hidden_ns, stalled_ns = (timed.clocks.hidden_ns, timed.clocks.stalled_ns) if schedule.waits else (0, 0)
    serial_ns = max(0, timed.backward.time_ns - plain.time_ns) + storing_ns + rewrite_ns
    flops = sum(evaluate(graph.ops[i].flops, prepared.symbols) for i in replays if graph.ops[i].work in PRODUCTS)
    place, held = _at_peak(timed)
    wrappers = (("chunk" if schedule.chained else "wrapper", (graph.blocks or ())[at].path) for at in schedule.wrapped)
    idle = ["offload does nothing on a CPU"] if options.offload and graph.device == "cpu" else []
    plan = Plan(
        peak_bytes=timed.peak_bytes,
        saved_bytes=timed.saved_bytes,
        replay_ns=max(0, serial_ns + stalled_ns - hidden_ns),
        replay_flops=max(0, flops + rewrite_flops),
        replayed_transport=sum(graph.ops[index].work is Work.TRANSPORT for index in replays),
        budget_bytes=options.budget if isinstance(options.budget, int) else None,
        regions=(*((region.kind, region.path) for region in prepared.regions), *wrappers),
        sizes=tuple(prepared.symbols.items()),
        peak_place=place,
        saved=_saved_tensors(timed),
        replayed=_replayed_tensors(prepared, replays),
        held_at_peak=held,
        in_flight=options.in_flight,
        schedule=schedule,
        rewrites=graph.applied,
        host_bytes=timed.host_bytes,
        hidden_ns=hidden_ns,
        notes=(*idle, *notes_on_capture((path, reason) for name, path, reason in graph.declined if name == CAPTURE)),
    )
    if (bare := without_overheads(graph)) == graph:
        return plan
    return dataclasses.replace(plan, overhead_bytes=plan.peak_bytes - measure(bare, plan))


def notes_on_capture(refused: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """A note for each reason why blocks were not captured, given each one's path and reason."""
    paths: dict[str, list[str]] = defaultdict(list)
    for path, reason in dict.fromkeys(refused):
        paths[reason].append(path)
    return tuple(f"{', '.join(some)} could not be captured, because {reason}" for reason, some in paths.items())


def notes_on_heads(graph: Graph) -> tuple[str, ...]:
    """A note for each head that could not be tiled."""
    tiled = {path for name, path, _ in graph.applied if name == TILE_LOSS}
    paths = [block.path for block in graph.blocks or ()] or [graph.calls[at].path for at in find_blocks(graph.calls)]
    outside = (line for line in graph.declined if not f"{line[1]}.".startswith(tuple(f"{path}." for path in paths)))
    declined = {path: reason for name, path, reason in outside if name == TILE_LOSS and path not in tiled}
    if graph.blocks is None:  # there, a reason with no path says that the graph has no head
        declined.pop("", None)
    return tuple(f"{path or 'The head'} could not be tiled: {reason}" for path, reason in declined.items())


def _tensor(prepared: PreparedGraph, value: int, reason: str) -> PlannedTensor:
    graph, costs = prepared.graph, prepared.costs
    op = graph.ops[costs.producer[value]] if costs.producer[value] >= 0 else _NO_OP
    size = prepared.problem.copy_bytes.get(value, costs.bytes[value])
    return PlannedTensor(graph.values[value].name, op.target, size, graph.path(op), op.source, reason)


def _saved_tensors(timed: TimedSchedule) -> tuple[PlannedTensor, ...]:
    prepared, stored = timed.prepared, {it.value: it for it in timed.expanded.stand_ins}

    def saved(value: int) -> PlannedTensor:
        whole = _tensor(prepared, value, _why_saved(prepared, value))
        if value not in stored:
            return whole
        method, size = stored[value].method, timed.costs.bytes[stored[value].stand_in]
        reason = f"{whole.reason}; {method.description}"
        return dataclasses.replace(whole, bytes=size, reason=reason, packed=method.is_lossy, save_method=method.name)

    return tuple(saved(value) for value in timed.schedule.saves if prepared.graph.values[value].bytes)


def _replayed_tensors(prepared: PreparedGraph, replays: Sequence[int]) -> tuple[PlannedTensor, ...]:
    graph = prepared.graph
    cheaper = (
        "replaying it is the cheapest way to fit" if prepared.options.budget else "it costs next to nothing to replay"
    )
    values = (value for index in replays for value in graph.ops[index].outputs)
    return tuple(
        _tensor(prepared, value, prepared.rules.dropped.get(value, cheaper))
        for value in values
        if graph.blocks is None or graph.values[value].bytes
    )


def _why_saved(prepared: PreparedGraph, value: int) -> str:
    is_suited = any(it.is_lossy and it.suits(prepared.graph.values[value]) for it in prepared.options.save_methods)
    exact = is_suited and prepared.exact.get(value)
    return _why_not_replayed(prepared, value) + (f"; exact, as {exact}" if exact else "")


def _why_not_replayed(prepared: PreparedGraph, value: int) -> str:
    if prepared.graph.values[value].owner is Owner.STATE:
        return "a copy of state that may be written before backward"
    if value in prepared.rules.kept:
        return prepared.rules.kept[value]
    if value in prepared.payloads:
        return "transport output, which only a collective could bring back"
    return prepared.rules.boundary.get(value, "saving it is cheaper than replaying it")


def _at_peak(timed: TimedSchedule) -> tuple[str, tuple[tuple[str, int], ...]]:
    """Where the peak falls, and its bytes by what holds them."""
    problem, graph, size = timed.prepared.problem, timed.expanded.graph, timed.costs.bytes
    if in_forward := timed.forward.peak_bytes > timed.backward.peak_bytes:
        steps, at, results = timed.expanded.forward, timed.forward.peak_at, timed.held | problem.forward_results
    else:
        steps, at, results = timed.expanded.steps, timed.backward.peak_at, problem.backward_results
    live = live_before(timed.costs, steps[at:], results)
    replayed = set() if in_forward else {value for op in steps[:at] for value in timed.costs.outputs[op]}
    saves = (live & timed.held) - replayed - problem.forward_results
    held = {
        "saved tensors": timed.copy_bytes + sum(size[value] for value in saves),
        "gradients": sum(size[value] for value in live.intersection(graph.gradients)),
        "outputs and their gradients": sum(size[it] for it in live & (problem.backward_results - {*graph.gradients})),
        "other microbatches": timed.peak_bytes - timed.own_peak_bytes,
    }
    held["working tensors"] = timed.peak_bytes - sum(held.values())
    module = next(filter(None, (graph.path(graph.ops[op]) for op in steps[at : at + 8])), "the model")
    return f"the {'forward' if in_forward else 'backward'} of {module}", tuple(held.items())


def budget_error(lowest: Plan, budget: int, notes: Sequence[str] = (), remedies: Sequence[str] = ()) -> BudgetError:
    """The error for a budget that even the plan with the lowest peak exceeds. `notes` are whole sentences."""
    holders = ", ".join(f"{show_bytes(size)} of {what}" for what, size in lowest.held_at_peak if size)
    lines = [
        f"no plan fits in {show_bytes(budget)}; the lowest peak is {show_peak(lowest.peak_bytes)} "
        f"({lowest.peak_bytes} bytes), in {lowest.peak_place}.",
        " ".join([f"It holds {holders}.", *notes] if holders else notes),
        ", or ".join(["Raise the budget", "use a smaller microbatch", *remedies]) + ".",
    ]
    return BudgetError("\n".join(filter(None, lines)), lowest.peak_bytes)


def advice_on_peak(graph: Graph, options: Options, lowest: Plan) -> tuple[list[str], list[str]]:
    """Notes and remedies for `budget_error`: what could not be captured or tiled, and outputs that may go unread."""
    notes = [f"{note}." for note in (*lowest.notes, *notes_on_heads(graph))]
    outputs = [graph.values[value] for value in set(graph.outputs)]
    has_loss = any(value.is_float and not value.shape for value in outputs)
    count = sum(evaluate(value.bytes, dict(lowest.sizes)) for value in outputs if value.owner is Owner.STEP)
    if not has_loss or options.outputs is not None or 20 * count < lowest.peak_bytes:
        return notes, []
    notes.append(f"The model returns {show_bytes(count)} beside its loss.")
    return notes, ['name what a training step reads, as in outputs=["loss"]']
