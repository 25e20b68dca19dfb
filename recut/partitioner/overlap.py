"""Moves replays to between a collective's launch and its wait, where the peak allows.

Only replays move, and never a replayed collective, so every rank runs its collectives in the same order as before.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from recut.ir.graph import Graph, Op, Work
from recut.ir.plan import Schedule
from recut.partitioner.problem import Costs, costs_of
from recut.partitioner.simulate import live_before, simulate
from recut.partitioner.stand_ins import AWAIT
from recut.partitioner.timed import TimedSchedule

_REACH = 4  # a collective takes replays from up to this many collectives ahead, which is a routed block's backward
_LONGER = 2  # but from none past a collective that takes this many times as long


def overlap_replays(timed: TimedSchedule, limit_bytes: int) -> TimedSchedule:
    """The schedule with replays under its collectives, and a peak of at most `limit_bytes`."""
    graph, steps = timed.expanded.graph, timed.expanded.steps
    waitable = sorted(graph.waitable_collectives().intersection(steps))
    if not waitable:
        return timed
    added = (Op("await", AWAIT, (*graph.ops[op].outputs, *graph.ops[op].inputs), ()) for op in waitable)
    waits = {op: wait for wait, op in enumerate(waitable, len(graph.ops))}
    graph = dataclasses.replace(graph, ops=(*graph.ops, *added))
    room = limit_bytes - (timed.peak_bytes - timed.own_peak_bytes) - timed.copy_bytes
    reordered = _Overlapper(timed, graph, waits, room).reordered(steps)
    overlapped = TimedSchedule(timed.prepared, _with_steps(timed, graph, reordered))
    return overlapped if overlapped.peak_bytes <= limit_bytes else timed


class _WindowEnd(NamedTuple):
    """What is live after a window of steps."""

    touched: set[int]  # the values that the window reads or writes
    other_bytes: int  # the rest, which is live all through it


class _Overlapper:
    """Fills each collective of a backward in turn. `graph` ends in the ops that `waits` gives for them."""

    def __init__(self, timed: TimedSchedule, graph: Graph, waits: Mapping[int, int], room_bytes: int) -> None:
        self._timed, self._waits, self._room_bytes = timed, waits, room_bytes
        self._costs = costs_of(graph, timed.prepared.symbols, timed.prepared.hardware, timed.costs)
        self._collectives = {at for at, op in enumerate(graph.ops) if op.work is Work.TRANSPORT}
        self._movable = set(timed.prepared.problem.forward) - self._collectives
        self._block_of = graph.captured_ops()  # in a recorded step, a replay stays in its own block's graph

    def reordered(self, steps: list[int]) -> list[int]:
        marks = [at for at, op in enumerate(steps) if op in self._collectives]
        ends = self._window_ends(steps, [*marks, len(steps)])
        done, window, reached = steps[: marks[0]], list[int](), marks[0]
        for ahead in range(_REACH, _REACH + len(marks)):
            stop = marks[ahead] if ahead < len(marks) else len(steps)
            window, reached = window + steps[reached:stop], stop
            if window[0] in self._waits:
                window = self._filled(window, ends[stop])
            end = next((at for at, op in enumerate(window) if at and op in self._collectives), len(window))
            done += window[:end]
            del window[:end]
        return done

    def _window_ends(self, steps: list[int], marks: list[int]) -> dict[int, _WindowEnd]:
        """By position, the end of the window that stops at each mark but the first."""
        costs, live = self._costs, set(self._timed.prepared.problem.backward_results)
        ends, live_bytes = {}, costs.bytes_of(live)
        for at in reversed(range(1, len(marks))):
            touched = live & costs.touched_by(steps[marks[max(0, at - _REACH)] : marks[at]])
            end = ends[marks[at]] = _WindowEnd(touched, live_bytes - costs.bytes_of(touched))
            earlier = live_before(costs, steps[marks[at - 1] : marks[at]], touched)
            live -= touched
            live |= earlier
            live_bytes = end.other_bytes + costs.bytes_of(earlier)
        return ends

    def _filled(self, window: list[int], end: _WindowEnd) -> list[int]:
        """One collective and what follows it, with replays moved under it until they take as long as it does."""
        costs, (launch, *rest) = self._costs, window
        under, best, position, under_ns = list[int](), window, 0, 0
        while position < len(rest) and under_ns < costs.time_ns[launch]:
            op, position = rest[position], position + 1
            if op < len(self._timed.prepared.graph.ops) and self._block_of.get(op) != self._block_of.get(launch):
                break
            if op in self._collectives and costs.time_ns[op] > _LONGER * costs.time_ns[launch]:
                break  # that one would hide more of what follows it
            if op not in self._movable or not costs.extern[op]:
                continue
            if (needed := _needed(costs, rest, position - 1, self._movable, launch)) is not None:
                moved, left = [*under, *(rest[at] for at in needed)], _without(costs, rest, set(needed))
                trial = [launch, *moved, self._waits[launch], *left]
                run = simulate(costs, trial, end.touched, intact=self._timed.intact)
                if run.peak_bytes + end.other_bytes <= self._room_bytes:
                    under, rest, best, position = moved, left, trial, 0
                    under_ns = sum([costs.time_ns[op] for op in under])
        return best


def _needed(
    costs: Costs, steps: Sequence[int], position: int, movable: Collection[int], launch: int
) -> list[int] | None:
    """The positions of a replay and of the steps that it needs. None unless all may run under `launch`."""
    found, wanted = [position], set(costs.inputs[steps[position]])
    for at in reversed(range(position)):
        op = steps[at]
        if not costs.outputs[op] and op not in movable and not wanted.isdisjoint(costs.inputs[op][:1]):
            return None  # it may be the wait for that value
        if not wanted.isdisjoint(costs.outputs[op]):
            if op not in movable:
                return None
            found.append(at)
            wanted = wanted.difference(costs.outputs[op]).union(costs.inputs[op])
    # A value that is written again while it is being sent would exist twice, and be counted once.
    written = {value for at in found for value in costs.outputs[steps[at]]}
    is_independent = wanted.isdisjoint(costs.outputs[launch]) and written.isdisjoint(costs.inputs[launch])
    return found[::-1] if is_independent else None


def _without(costs: Costs, steps: Sequence[int], moved: Collection[int]) -> list[int]:
    """The steps that stay. A fused op that one of them reads stays as well, so that it need not be held."""
    left, read = [], set[int]()
    for at, op in reversed(list(enumerate(steps))):
        if at not in moved or (costs.fused[op] and not read.isdisjoint(costs.outputs[op])):
            left.append(op)
            read.difference_update(costs.outputs[op])
            read.update(costs.inputs[op])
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
