"""Moves replays to between a collective's launch and its wait, where the peak allows.

Only replays move, and never past another collective, so every rank runs its collectives in the same order as before.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

from recut.ir.graph import Graph, Op, Work
from recut.ir.plan import Schedule
from recut.partitioner.problem import Costs, costs_of
from recut.partitioner.simulate import simulate
from recut.partitioner.stand_ins import AWAIT
from recut.partitioner.timed import TimedSchedule


def overlap_replays(timed: TimedSchedule, limit_bytes: int) -> TimedSchedule:
    """The schedule with replays under its collectives, and a peak of at most `limit_bytes`."""
    graph, costs, steps = timed.expanded.graph, timed.costs, timed.expanded.steps
    marks = [at for at, op in enumerate(steps) if graph.ops[op].work is Work.TRANSPORT]
    waitable = graph.waitable_collectives()
    if waitable.isdisjoint(steps):
        return timed
    # Each collective gets a wait, which follows the graph's other ops.
    waits = {op: len(graph.ops) + at for at, op in enumerate(sorted(waitable.intersection(steps)))}
    added = (Op("await", AWAIT, (*graph.ops[op].outputs, *graph.ops[op].inputs), ()) for op in waits)
    graph = dataclasses.replace(graph, ops=(*graph.ops, *added))
    costs = costs_of(graph, timed.prepared.symbols, timed.prepared.hardware)
    room = limit_bytes - (timed.peak_bytes - timed.own_peak_bytes) - timed.copy_bytes
    live, windows = set(timed.prepared.problem.backward_results), []
    for start, stop in reversed(list(itertools.pairwise([*marks, len(steps)]))):
        window = steps[start:stop]

        def fits(trial: Sequence[int], live: set[int] = live) -> bool:
            return simulate(costs, trial, live, intact=timed.intact).peak_bytes <= room

        if window[0] in waits:
            window = _fill(costs, window, waits[window[0]], len(timed.prepared.segment), fits)
        windows.append(window)
        live = simulate(costs, window, live).live_in
    reordered = [*steps[: marks[0]], *itertools.chain.from_iterable(reversed(windows))]
    overlapped = TimedSchedule(timed.prepared, _with_steps(timed, graph, reordered))
    return overlapped if overlapped.peak_bytes <= limit_bytes else timed


def _fill(
    costs: Costs, window: list[int], wait: int, forward_count: int, fits: Callable[[Sequence[int]], bool]
) -> list[int]:
    """One collective and what follows it, with replays moved under it until they take as long as it does."""
    launch, *rest = window
    under, best, position = list[int](), window, 0
    while position < len(rest) and sum(costs.time_ns[op] for op in under) < costs.time_ns[launch]:
        is_replayed_kernel = rest[position] < forward_count and costs.extern[rest[position]]
        needed = _needed(costs, rest, position, forward_count, costs.outputs[launch]) if is_replayed_kernel else None
        if needed is not None:
            moved, left = [*under, *(rest[at] for at in needed)], _without(costs, rest, needed)
            if fits(trial := [launch, *moved, wait, *left]):
                under, rest, best, position = moved, left, trial, 0
                continue
        position += 1
    return best


def _needed(
    costs: Costs, steps: Sequence[int], position: int, forward_count: int, pending: Collection[int]
) -> list[int] | None:
    """The positions of a replay and of the steps that it needs. None unless all are replays that can run now."""
    found, wanted = [position], set(costs.inputs[steps[position]])
    for at in reversed(range(position)):
        op = steps[at]
        if not costs.outputs[op] and op >= forward_count and not wanted.isdisjoint(costs.inputs[op][:1]):
            return None  # it may be the wait for that value
        if not wanted.isdisjoint(costs.outputs[op]):
            if op >= forward_count:
                return None
            found.append(at)
            wanted = wanted.difference(costs.outputs[op]).union(costs.inputs[op])
    return found[::-1] if wanted.isdisjoint(pending) else None


def _without(costs: Costs, steps: Sequence[int], moved: Collection[int]) -> list[int]:
    """The steps that stay. A fused op that one of them reads stays as well, so that it need not be held."""
    left, read = [], set[int]()
    for at, op in reversed(list(enumerate(steps))):
        if at not in moved or (costs.fused[op] and not read.isdisjoint(costs.outputs[op])):
            left.append(op)
            read = read.difference(costs.outputs[op]).union(costs.inputs[op])
    return left[::-1]


def _with_steps(timed: TimedSchedule, graph: Graph, expanded_steps: Sequence[int]) -> Schedule:
    """The schedule that runs these ops, among which are loads and waits."""
    steps, loads, waits = list[int](), [], []
    for index in expanded_steps:
        op = graph.ops[index]
        if index < len(timed.prepared.graph.ops):
            steps.append(index)
        elif op.target == AWAIT:
            waits.append((len(steps), op.inputs[0]))
        else:
            loads.append((len(steps), op.outputs[0]))
    return dataclasses.replace(timed.schedule, steps=tuple(steps), loads=tuple(loads), waits=tuple(waits))
