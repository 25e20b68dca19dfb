"""Checks what a dump's types cannot: its limits, its positions and its sizes. Nothing after this doubts them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping

from recut.offline.dump import Dump
from recut.partitioner.check import PlanError, measure
from recut.partitioner.graph import Graph, Owner, Work
from recut.partitioner.plan import Plan, Schedule
from recut.partitioner.sizes import Size, evaluate

MAX_MODULE_DEPTH = 200
MAX_SIZE = 1 << 62


def validate(dump: Dump) -> None:
    """Raises a ValueError that says what is wrong, if anything is."""
    graph, plan, options = dump.graph, dump.plan, dump.options
    if any(isinstance(setting, list | dict) for _, setting in options.inductor):
        raise ValueError("an Inductor setting is nested")
    budget = options.budget if isinstance(options.budget, int) else 1
    if not all(1 <= number < MAX_SIZE for number in (options.in_flight, plan.in_flight, options.imbalance, budget)):
        raise ValueError("its in_flight, imbalance or budget is out of range")
    figures = [plan.peak_bytes, plan.saved_bytes, plan.replay_ns, plan.replay_flops >> 32, plan.replayed_transport]
    figures.append(plan.overhead_bytes)
    figures += [tensor.bytes for tensor in plan.saved + plan.replayed]
    if not all(0 <= figure < MAX_SIZE for figure in [*figures, *(size for _, size in plan.held_at_peak)]):
        raise ValueError("a figure in its plan is out of range")
    _check_calls(graph)
    _check_dataflow(graph)
    _check_positions("value", plan.schedule.saves, len(graph.values))
    _check_positions("op", plan.schedule.steps, len(graph.ops))
    _check_packs(graph, plan.schedule)
    collectives = sum(op.work is Work.TRANSPORT and not op.backward for op in graph.ops)
    _check_positions("collective", dump.transport or (), collectives)
    for imbalance in {1.0, options.imbalance}:
        check_sizes(graph, imbalance, dump.sizes)
    _evaluate_all(graph, dict(plan.sizes))
    if plan.schedule.overwrites:
        _check_overwrites(graph, plan)


def check_sizes(graph: Graph, imbalance: float, sizes: Mapping[str, int]) -> None:
    """Every size must have a value in range, with these symbols given and the rest as traced or estimated."""
    bound = dict(sizes)
    for symbol in graph.symbols:  # one at a time, since each could square the last
        size = _evaluate(symbol.size, bound)
        bound.setdefault(symbol.name, math.ceil(size * (imbalance if symbol.received else 1)))
    _evaluate_all(graph, bound)


def _check_positions(what: str, positions: Collection[int], count: int, lowest: int = 0) -> None:
    for position in (min(positions), max(positions)) if positions else ():
        if not lowest <= position < count:
            raise ValueError(f"it refers to {what} {position}, but has {count}")


def _check_packs(graph: Graph, schedule: Schedule) -> None:
    producers = graph.producers()
    for index, value in enumerate(graph.values):
        width = value.shape[-1] if value.shape else None
        if value.packable and not (isinstance(width, int) and producers[index] >= 0):
            raise ValueError(f"value {index} is marked as packable, but has no fixed width or no op that writes it")
    packable = {index for index in schedule.saves if graph.values[index].packable}
    packed = {index for index in packable.intersection(schedule.packed) if not graph.ops[producers[index]].backward}
    if not packed.issuperset([*schedule.packed, *(value for _, value in schedule.unpacks)]):
        raise ValueError("its plan packs or unpacks a value that is no packable save")
    _check_positions("step", [position for position, _ in schedule.unpacks], len(schedule.steps))


def _check_overwrites(graph: Graph, plan: Plan) -> None:
    _check_positions("value", [value for _, value in plan.schedule.overwrites], len(graph.values))
    try:
        measure(graph, plan)
    except PlanError as error:
        raise ValueError(str(error)) from None


def _check_calls(graph: Graph) -> None:
    depths: list[int] = []
    for index, call in enumerate(graph.calls):
        if not -1 <= call.parent < index:
            raise ValueError(f"module call {index} does not come after its parent")
        depths.append(1 + (depths[call.parent] if call.parent >= 0 else 0))
    if max(depths, default=0) > MAX_MODULE_DEPTH:
        raise ValueError(f"its modules nest more than {MAX_MODULE_DEPTH} deep, which is the limit")
    _check_positions("module call", [op.call for op in graph.ops], len(graph.calls), lowest=-1)


def _check_dataflow(graph: Graph) -> None:
    written = [value for op in graph.ops for value in op.outputs]
    read = [value for op in graph.ops for value in op.inputs]
    _check_positions("value", [*written, *read, *graph.outputs, *graph.gradients], len(graph.values))
    if any(op.aligned_inputs and (len(op.outputs) != 1 or {*op.aligned_inputs} - {*op.inputs}) for op in graph.ops):
        raise ValueError("an op has an aligned input that it does not read, or not just one result to align it with")
    if len(set(written)) < len(written):
        raise ValueError("two ops write the same value")
    if any(op.backward and not following.backward for op, following in itertools.pairwise(graph.ops)):
        raise ValueError("a forward op follows a backward op")
    producers = graph.producers()
    if any((value.owner is Owner.STEP) != (op >= 0) for value, op in zip(graph.values, producers, strict=True)):
        raise ValueError("an op writes a value that the step does not own, or none writes one that it does")
    if any(producers[value] >= index for index, op in enumerate(graph.ops) for value in op.inputs):
        raise ValueError("an op reads a value before it is written")


def _evaluate_all(graph: Graph, symbols: Mapping[str, int]) -> None:
    if not all(0 <= size < MAX_SIZE for size in symbols.values()):
        raise ValueError("a symbol's value is out of range")
    sizes = {size for value in graph.values for size in (value.bytes, *value.shape)}
    for size in sizes | {size for op in graph.ops for size in (op.flops, op.scratch_bytes)}:
        _evaluate(size, symbols)


def _evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    if not 0 <= (number := evaluate(size, symbols)) < MAX_SIZE:
        raise ValueError(f"the size {str(size)[:40]!r} is out of range")
    return number
