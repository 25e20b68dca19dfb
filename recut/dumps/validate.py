"""Checks what a dump's types cannot: its limits, its positions and its sizes. Nothing after this doubts them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from recut.dumps.dump import Dump
from recut.ir.graph import Graph, Owner, Work
from recut.ir.plan import Plan, Schedule
from recut.ir.sizes import Size, evaluate
from recut.partitioner.check import PlanError, measure
from recut.save_methods import SAVE_METHODS

MAX_MODULE_DEPTH = 200
MAX_REWRITES = 64
MAX_SIZE = 1 << 62


def validate(dump: Dump) -> None:
    """Raises a ValueError that says what is wrong, if anything is."""
    graph, plan, options = dump.graph, dump.plan, dump.options
    methods = {
        options.save_format,
        *(save.save_method for save in plan.saved),
        *(name for _, name in plan.schedule.stored),
    }
    if strange := sorted(name for name in methods if name is not None and name not in SAVE_METHODS):
        raise ValueError(f"it uses the save method {strange[0][:40]!r}, which this release does not have")
    budget = options.budget if isinstance(options.budget, int) else 1
    if not all(1 <= number < MAX_SIZE for number in (options.in_flight, plan.in_flight, options.imbalance, budget)):
        raise ValueError("its in_flight, imbalance or budget is out of range")
    figures = [plan.peak_bytes, plan.saved_bytes, plan.replay_ns, plan.replay_flops >> 32, plan.replayed_transport]
    figures += [plan.overhead_bytes, plan.host_bytes, plan.hidden_ns, options.offload or 0]
    figures += [tensor.bytes for tensor in plan.saved + plan.replayed]
    if not all(0 <= figure < MAX_SIZE for figure in [*figures, *(size for _, size in plan.held_at_peak)]):
        raise ValueError("a figure in its plan is out of range")
    _check_calls(graph)
    _check_dataflow(graph)
    _check_blocks(graph)
    _check_alternatives(graph, [plan.schedule.alternatives, dump.agreed.alternatives or ()])
    _check_positions("block", plan.schedule.wrapped, len(graph.blocks or ()))
    planned = dump.planned_graph
    _check_positions("value", plan.schedule.saves, len(planned.values))
    _check_positions("op", plan.schedule.steps, len(planned.ops))
    _check_stand_ins(planned, plan.schedule)
    _check_waits(planned, plan.schedule)
    agreed = graph.with_alternatives(dump.agreed.alternatives or ())
    collectives = sum(op.work is Work.TRANSPORT and not op.backward for op in agreed.ops)
    _check_positions("collective", dump.agreed.replayed or (), collectives)
    for imbalance in {1.0, options.imbalance}:
        check_sizes(graph, imbalance, dump.sizes)
    _evaluate_all(graph, dict(plan.sizes))
    if plan.schedule.overwrites:
        _check_overwrites(graph, planned, plan)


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


def _check_alternatives(graph: Graph, choices: Sequence[Sequence[int]]) -> None:
    """Each choice must give a sound graph, and so must the alternatives that are tried together."""
    together, captured = graph.alternatives_by_setting(), graph.captured_ops()
    for alternative in graph.alternatives:
        _check_positions("op", alternative.span, len(graph.ops))
        if graph.blocks is not None and not all(position in captured for position in alternative.span):
            raise ValueError("an alternative of a recorded step lies outside its captured blocks")
        ops = [(graph.ops[position], op) for position, some in alternative.replacements for op in some]
        touched = [value for _, op in ops for value in op.inputs + op.outputs]
        _check_positions("value", touched, len(graph.values) + len(alternative.values))
        if any(old.backward != new.backward for old, new in ops):
            raise ValueError("an alternative replaces an op with one of the other pass")
    if len(together) > MAX_REWRITES:
        raise ValueError(
            f"its alternatives have more than {MAX_REWRITES} rewrites, forms and tile counts, which is the limit"
        )
    for chosen in choices:
        _check_positions("alternative", chosen, len(graph.alternatives))
        if graph.without_overlaps(chosen) != tuple(chosen):
            raise ValueError("it takes alternatives that overlap, or lists them out of order")
    for chosen in filter(None, [*choices, *map(graph.without_overlaps, together.values())]):
        _check_dataflow(rewritten := graph.with_alternatives(chosen), is_rewritten=True)
        _check_blocks(rewritten)


def _check_blocks(graph: Graph) -> None:
    end, count, producers = 0, sum(not op.backward for op in graph.ops), graph.producers()
    for block in graph.blocks or ():
        if not end <= block.start < block.replay_stop < block.stop <= count or len(graph.ops[block.start].outputs) != 1:
            raise ValueError("the ops of a recorded block are out of order")
        if block.backward != (0, 0) and not count <= block.backward[0] <= block.backward[1] <= len(graph.ops):
            raise ValueError("the backward ops of a captured block are out of order")
        own = [*block.saves, *block.keepable, *block.held]
        _check_positions("value", [*own, *block.inputs], len(graph.values))
        if not all(block.start <= producers[value] < block.stop for value in own):
            raise ValueError("a recorded block lists a value that it does not make")
        end = block.stop


def _check_stand_ins(graph: Graph, schedule: Schedule) -> None:
    producers, saves = graph.producers(), set(schedule.saves)
    for value, name in schedule.stored:
        is_forwards = value in saves and producers[value] >= 0 and not graph.ops[producers[value]].backward
        if not is_forwards or not SAVE_METHODS[name].suits(graph.values[value]):
            raise ValueError(f"its plan stores value {value}, which is no save that {name} suits")
    if not {value for _, value in schedule.loads} <= {value for value, _ in schedule.stored}:
        raise ValueError("its plan loads a value that it does not store")
    _check_positions("step", [position for position, _ in schedule.loads], len(schedule.steps))


def _check_waits(graph: Graph, schedule: Schedule) -> None:
    offloaded, producers = [value for value, _, _ in schedule.offloads], graph.producers()
    if sorted(offloaded) != sorted(value for value, name in schedule.stored if SAVE_METHODS[name].is_asynchronous):
        raise ValueError("its plan does not say when each offloaded value is copied")
    count = sum(not op.backward for op in graph.ops)
    _check_positions("op", [op for _, *ops in schedule.offloads for op in ops], count)
    _check_positions("step", [position for position, _ in schedule.waits], len(schedule.steps))
    _check_positions("value", [value for _, value in schedule.waits], len(graph.values))
    for value in {value for _, value in schedule.waits}.difference(offloaded):
        if producers[value] < 0 or graph.ops[producers[value]].work is not Work.TRANSPORT:
            raise ValueError(f"its plan waits for value {value}, which no collective or copy gives")


def _check_overwrites(graph: Graph, planned: Graph, plan: Plan) -> None:
    _check_positions("value", [value for _, value in plan.schedule.overwrites], len(planned.values))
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


def _check_dataflow(graph: Graph, is_rewritten: bool = False) -> None:
    _check_positions("module call", [op.call for op in graph.ops], len(graph.calls), lowest=-1)
    written = [value for op in graph.ops for value in op.outputs]
    read = [value for op in graph.ops for value in op.inputs]
    _check_positions("value", [*written, *read, *graph.outputs, *graph.gradients], len(graph.values))
    if any(op.aligned_inputs and (len(op.outputs) != 1 or {*op.aligned_inputs} - {*op.inputs}) for op in graph.ops):
        raise ValueError("an op has an aligned input that it does not read, or not just one result to align it with")
    if len(set(written)) < len(written):
        raise ValueError("two ops write the same value")
    if any(op.backward and not following.backward for op, following in itertools.pairwise(graph.ops)):
        raise ValueError("a forward op follows a backward op")
    owned = {index for index, value in enumerate(graph.values) if value.owner is Owner.STEP}
    if not owned.issuperset(written) or (len(written) < len(owned) and not is_rewritten):
        raise ValueError("an op writes a value that the step does not own, or none writes one that it does")
    if graph.missing_value() is not None:
        raise ValueError("an op reads a value before it is written")


def _evaluate_all(graph: Graph, symbols: Mapping[str, int]) -> None:
    if not all(0 <= size < MAX_SIZE for size in symbols.values()):
        raise ValueError("a symbol's value is out of range")
    values = [*graph.values, *(value for alternative in graph.alternatives for value in alternative.values)]
    ops = [
        *graph.ops,
        *(op for alternative in graph.alternatives for _, some in alternative.replacements for op in some),
    ]
    sizes = {size for value in values for size in (value.bytes, *value.shape)}
    sizes.update(*((op.flops, op.scratch_bytes, op.inner_bytes, op.inner_kernels, op.streamed_bytes) for op in ops))
    sizes.update(op.exchanged_bytes for op in ops)
    for size in sizes:
        _evaluate(size, symbols)


def _evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    if not 0 <= (number := evaluate(size, symbols)) < MAX_SIZE:
        raise ValueError(f"the size {str(size)[:40]!r} is out of range")
    return number
