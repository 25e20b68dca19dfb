"""Turns the search's result into what a person reads: a plan, or the error for a budget that none fits."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from recut.errors import BudgetError
from recut.ir.graph import PRODUCTS, REPLAYED_EXCHANGES, Graph, Kernel, Op, Owner, Work
from recut.ir.plan import Plan, PlannedTensor
from recut.ir.sizes import evaluate
from recut.options import CAPTURE, TILE_LOSS, DeviceShare, Options
from recut.partitioner.analysis.blocks import find_blocks
from recut.partitioner.check import measure, without_overheads
from recut.partitioner.peak import explain_peak, has_loss
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.simulate import simulate
from recut.partitioner.timed import TimedSchedule
from recut.quantities import show_bytes, show_peak, show_time

_NO_OP = Op("", "input", (), ())
_LARGE_OUTPUTS, _LARGE_GRADIENTS = 0.05, 0.25  # shares of the lowest peak; less is not worth a change to the job


def describe(timed: TimedSchedule, rewrite_ns: int = 0, rewrite_flops: int = 0) -> Plan:
    """The plan for a schedule, given what the rewrites in its graph add."""
    prepared, schedule, costs = timed.prepared, timed.schedule, timed.costs
    graph, options = prepared.graph, prepared.options
    replays = [index for index in schedule.steps if not graph.ops[index].backward]
    plain = simulate(costs, [index for index in schedule.steps if graph.ops[index].backward], graph.gradients)
    stores = timed.expanded.stand_ins
    storing_ns = sum(costs.time_ns[way.store] for way in stores)
    storing_ns += sum(costs.move_ns(costs.bytes[way.value]) for way in stores if not way.method.is_asynchronous)
    hidden_ns, stalled_ns = (timed.clocks.hidden_ns, timed.clocks.stalled_ns) if schedule.waits else (0, 0)
    serial_ns = max(0, timed.backward.time_ns - plain.time_ns) + storing_ns + rewrite_ns
    flops = sum(evaluate(graph.ops[i].flops, prepared.symbols) for i in replays if graph.ops[i].work in PRODUCTS)
    peak = explain_peak(timed.expanded, schedule, costs, prepared.symbols, timed.peak_bytes)
    wrappers = (("chunk" if schedule.chained else "wrapper", (graph.blocks or ())[at].path) for at in schedule.wrapped)
    idle = ["offload does nothing on a CPU"] if options.offload and graph.device == "cpu" else []
    plan = Plan(
        peak_bytes=timed.peak_bytes,
        saved_bytes=timed.saved_bytes,
        replay_ns=max(0, serial_ns + stalled_ns - hidden_ns),
        replay_flops=max(0, flops + rewrite_flops),
        replayed_transport=sum(graph.ops[index].work is Work.TRANSPORT for index in replays)
        + _replayed_in_loops(graph),
        budget_bytes=options.budget if isinstance(options.budget, int) else None,
        regions=(*((region.kind, region.path) for region in prepared.regions), *wrappers),
        sizes=tuple(prepared.symbols.items()),
        peak_place=peak.place,
        saved=_saved_tensors(timed),
        replayed=_replayed_tensors(prepared, schedule.steps),
        held_at_peak=peak.by_kind,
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
    tiled.update(offer.path for offer in graph.alternatives if offer.rewrite == TILE_LOSS)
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
    prepared, stored = timed.prepared, {way.value: way for way in timed.expanded.stand_ins}

    def saved(value: int) -> PlannedTensor:
        whole = _tensor(prepared, value, _why_saved(prepared, value))
        if value not in stored:
            return whole
        method, size = stored[value].method, timed.costs.bytes[stored[value].stand_in]
        reason = f"{whole.reason}; {method.description}"
        return dataclasses.replace(whole, bytes=size, reason=reason, packed=method.is_lossy, save_method=method.name)

    return tuple(saved(value) for value in timed.schedule.saves if prepared.graph.values[value].bytes)


def _replayed_tensors(prepared: PreparedGraph, steps: Sequence[int]) -> tuple[PlannedTensor, ...]:
    graph, replayed = prepared.graph, []
    readers: dict[int, Op] = {}  # going from the end: the op of backward that reads each value, or else a replay
    for index in reversed(steps):
        op = graph.ops[index]
        for value in () if op.backward else reversed(op.outputs):
            reason = prepared.rules.dropped.get(value) or _why_replayed(prepared, value, readers.pop(value, None))
            if graph.blocks is None or graph.values[value].bytes:
                replayed.append(_tensor(prepared, value, reason))
        readers |= {value: op for value in op.inputs if op.backward or value not in readers}
    return tuple(reversed(replayed))


def _why_replayed(prepared: PreparedGraph, value: int, reader: Op | None) -> str:
    graph, costs = prepared.graph, prepared.costs
    op = graph.ops[costs.producer[value]]
    if reader is None:
        return f"the replay of {op.name} makes it too"
    if not reader.backward:
        return f"{reader.name} is replayed from it"
    if op.kernel is Kernel.FUSED:
        sources = " and ".join(graph.values[read].name for read in op.inputs[:3] if graph.values[read].bytes)
        price = f"a fused op makes it again from {sources or 'its sizes'}"
    else:
        price = f"its op takes {show_time(costs.time_ns[costs.producer[value]])} to run again"
    return f"a save would hold {show_bytes(costs.bytes[value])}, and {price}"


def _why_saved(prepared: PreparedGraph, value: int) -> str:
    is_suited = any(
        method.is_lossy and method.suits(prepared.graph.values[value]) for method in prepared.options.save_methods
    )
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


class Obstacle(NamedTuple):
    """Memory that no replay can free."""

    note: str  # a sentence
    options: dict[str, Any]  # those that take it out of the budget, if any do


def find_obstacles(graph: Graph, options: Options, lowest: Plan) -> list[Obstacle]:
    """The large outputs and gradients. They are there at the end of backward, wherever the peak falls."""
    found = []
    output_bytes, gradient_bytes = (_own_bytes(graph, lowest, values) for values in (graph.outputs, graph.gradients))
    if has_loss(graph) and options.outputs is None and output_bytes > _LARGE_OUTPUTS * lowest.peak_bytes:
        found.append(Obstacle(f"The model returns {show_bytes(output_bytes)} beside its loss.", {"outputs": ["loss"]}))
    if not options.accumulate and gradient_bytes > _LARGE_GRADIENTS * lowest.peak_bytes:
        note = f"Backward ends with {show_bytes(gradient_bytes)} of weight gradients, whatever the microbatch."
        # A recorded step already adds each gradient as it is made, and a share counts them wherever they are.
        is_cured = graph.blocks is None and not isinstance(options.budget, DeviceShare)
        found.append(Obstacle(note, {"accumulate": True} if is_cured else {}))
    return found


def _own_bytes(graph: Graph, plan: Plan, values: Iterable[int]) -> int:
    own = (graph.values[value] for value in set(values) if graph.values[value].owner is Owner.STEP)
    return sum(evaluate(value.bytes, dict(plan.sizes)) for value in own)


def spell(options: Mapping[str, Any]) -> str:
    """Options as Python keywords."""
    return ", ".join(
        f"{name}={value if isinstance(value, bool) else json.dumps(value)}" for name, value in options.items()
    )


def advice_on_peak(graph: Graph, options: Options, lowest: Plan) -> tuple[list[str], dict[str, Any]]:
    """The notes and the options for `budget_error`: what could not be captured or tiled, and the obstacles."""
    obstacles = find_obstacles(graph, options, lowest)
    notes = [
        *(obstacle.note for obstacle in obstacles),
        *(f"{note}." for note in (*lowest.notes, *notes_on_heads(graph))),
    ]
    return notes, {name: value for obstacle in obstacles for name, value in obstacle.options.items()}


def budget_error(lowest: Plan, budget: int, notes: Sequence[str], options: Mapping[str, Any]) -> BudgetError:
    """The error for a budget that even the plan with the lowest peak exceeds. `notes` are whole sentences."""
    held = dict(lowest.held_at_peak)
    if (more := lowest.peak_bytes - sum(held.values())) > 0:
        notes = [f"The step that was measured took {show_bytes(more)} more.", *notes]
    holders = ", ".join(
        f"{show_bytes(size)} of {kind}" for kind, size in held.items() if 100 * size > lowest.peak_bytes
    )
    is_fixed = held.get("weight gradients", 0) >= budget and "accumulate" not in options
    otherwise = "train fewer weights or shard them" if is_fixed else "use a smaller microbatch"
    remedy = f"Set {spell(options)}. If that is not enough, raise" if options else "Raise"
    lines = [
        f"no plan fits in {show_bytes(budget)}; the lowest peak is {show_peak(lowest.peak_bytes)} "
        f"({lowest.peak_bytes} bytes), in {lowest.peak_place}.",
        " ".join([f"It holds {holders}.", *notes] if holders else notes),
        f"{remedy} the budget, or {otherwise}.",
    ]
    return BudgetError("\n".join(filter(None, lines)), lowest.peak_bytes)


def _replayed_in_loops(graph: Graph) -> int:
    counts = (dict(op.arguments).get(REPLAYED_EXCHANGES) for op in graph.ops if op.exchanged_bytes)
    return sum(count for count in counts if isinstance(count, int))
