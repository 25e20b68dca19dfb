"""Adds save methods to a graph, as stand-in values with store and load ops.

Those follow the graph's own values and ops, so every position in it keeps its meaning. A load writes its value again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recut.ir.graph import Graph, Kernel, Op, Value
from recut.ir.plan import Schedule
from recut.ir.sizes import total
from recut.partitioner.problem import StandIn
from recut.save_methods import SAVE_METHODS
from recut.save_methods.base import SaveMethod

STORE, LOAD, AWAIT = "store", "load", "await"  # the targets of those ops, and of a wait that a plan places
_PLACE = operator.itemgetter(0, 1)  # of a position, a rank among the ops at that position, and an op


class ExpandedSchedule(NamedTuple):
    """A schedule with its stores, loads and waits as ops."""

    graph: Graph  # with the schedule's alternatives and stand-ins
    forward: list[int]
    steps: list[int]
    saves: list[int]  # stand-ins in place of their values
    stand_ins: tuple[StandIn, ...]


def add_stand_ins(
    graph: Graph, chosen: Sequence[tuple[int, SaveMethod]], is_fused: bool
) -> tuple[Graph, tuple[StandIn, ...]]:
    """Gives each value a store, which follows its last reader in forward, and a load. `is_fused` means on Inductor."""
    if not chosen:
        return graph, ()
    values, ops, stand_ins = list(graph.values), list(graph.ops), []
    forward, producers = [op for op in graph.ops if not op.backward], graph.producers()
    last_use = {value: index for index, op in enumerate(forward) for value in op.inputs + op.outputs}
    runs = list(itertools.accumulate(1 if op.kernel is Kernel.EXTERN else 0 for op in forward))
    for index, method in chosen:
        is_generated = is_fused and not method.is_asynchronous
        kernel = Kernel.REALIZED if is_generated else Kernel.EXTERN
        value, maker = graph.values[index], graph.ops[producers[index]]
        cost = method.cost(value, is_fused)
        # A value that would be inlined into its readers is written out for the store.
        is_inlined = is_generated and maker.kernel is Kernel.FUSED and runs[producers[index]] == runs[last_use[index]]
        scratch_bytes = total(cost.scratch_bytes, value.bytes if is_inlined else 0)
        stand_in, scratch = len(values), len(values) + 1
        values += [method.stand_in(value), Value(f"{value.name}_scratch", scratch_bytes, "uint8")]
        stand_ins.append(StandIn(index, stand_in, last_use[index], len(ops), len(ops) + 1, method))
        make_op = functools.partial(Op, kernel=kernel, call=maker.call)
        loaded = (index,) if is_fused or method.is_asynchronous else (index, scratch)
        ops.append(make_op(f"store_{value.name}", STORE, (index,), (stand_in, scratch), flops=cost.store_flops))
        ops.append(make_op(f"load_{value.name}", LOAD, (stand_in,), loaded, flops=cost.load_flops))
    return dataclasses.replace(graph, values=tuple(values), ops=tuple(ops)), tuple(stand_ins)


def with_stores(forward: Sequence[int], stand_ins: Iterable[StandIn]) -> list[int]:
    """Forward's ops, which ascend, with each store in its place."""
    placed = [(op, op) for op in forward] + [(way.after, way.store) for way in stand_ins]
    return [op for _, op in sorted(placed)]


def expand_schedule(graph: Graph, schedule: Schedule) -> ExpandedSchedule:
    """Everything that a schedule runs. Before a step come its reloads, then its waits, and then its other loads."""
    graph = graph.with_alternatives(schedule.alternatives)
    chosen = [(value, SAVE_METHODS[name]) for value, name in schedule.stored]
    whole, stand_ins = add_stand_ins(graph, chosen, schedule.fused)
    starts = {value: start for value, start, _ in schedule.offloads}
    stand_ins = tuple(way._replace(after=starts.get(way.value, way.after)) for way in stand_ins)
    by_value, ops = {way.value: way for way in stand_ins}, list(whole.ops)
    producers = graph.producers() if schedule.waits or schedule.offloads else []

    def wait(value: int) -> int:
        """It holds what the copy or the collective reads and writes."""
        maker = graph.ops[producers[value]]
        held = (by_value[value].stand_in,) if value in starts else maker.inputs
        ops.append(Op(f"await_{graph.values[value].name}", AWAIT, (value, *held), (), call=maker.call))
        return len(ops) - 1

    placed = [(index, 0, index) for index, op in enumerate(graph.ops) if not op.backward]
    placed += [(way.after, 1, way.store) for way in stand_ins]
    placed += [(after, 2, wait(value)) for value, _, after in schedule.offloads]
    steps = [(position, 3, index) for position, index in enumerate(schedule.steps)]
    steps += [(position, 0 if value in starts else 2, by_value[value].load) for position, value in schedule.loads]
    steps += [(position, 1, wait(value)) for position, value in schedule.waits]
    saves = [by_value[value].stand_in if value in by_value else value for value in schedule.saves]
    forward, backward = ([index for _, _, index in sorted(some, key=_PLACE)] for some in (placed, steps))
    return ExpandedSchedule(dataclasses.replace(whole, ops=tuple(ops)), forward, backward, saves, stand_ins)
