"""Chooses the saves to offload, and weighs that against replaying.

A segment's saves are copied out during the next segment's forward, and back during that segment's backward. So what the
host link carries in that time costs nearly nothing, and anything more makes compute wait. The earliest saves go first,
because they lie under every later peak.

Host memory and the link are limits on the whole step, which a cut of one segment cannot see. So this takes plans from
the frontier that are over the budget, and offloads from each until it fits.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recut.ir.graph import PRODUCTS
from recut.ir.plan import Schedule
from recut.partitioner.frontier import Frontier
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.schedule import Candidate
from recut.partitioner.timed import TimedSchedule, schedule_of, timed_candidate
from recut.save_methods.offload import Offload

# A segment may offload this many times what the link carries meanwhile. Each is tried while that gains time.
_LINK_MULTIPLES = (1, 2, math.inf)
_SMALL = 64  # a save this many times smaller than the largest is not worth its launches


class _PlannedCopy(NamedTuple):
    """One way to offload a save."""

    value: int
    bytes: int
    start: int  # the forward ops after which its copy starts, and is waited for
    release: int
    load: int  # the positions in backward before which its reload starts, and is waited for
    first_read: int
    segment: int  # the one during whose forward it is copied


def can_offload(prepared: PreparedGraph) -> bool:
    """A CPU's memory is the host's."""
    return prepared.options.offload is not None and prepared.graph.device != "cpu"


class Offloading:
    """The ways to offload from one candidate."""

    def __init__(self, prepared: PreparedGraph, candidate: Candidate) -> None:
        self._prepared, self._schedule = prepared, schedule_of(prepared, candidate)
        self._copies = _possible_copies(prepared, self._schedule)

    def chosen(self, multiple: float) -> list[_PlannedCopy]:
        """As many as the host and that multiple of the link allow, the earliest first."""
        prepared, taken = self._prepared, []
        host_room = (prepared.options.offload or 0) // prepared.options.in_flight
        link_ns = {segment: multiple * max(1, time_ns) for segment, time_ns in enumerate(prepared.segment_ns)}
        for copy in self._copies:
            copy_ns = prepared.hardware.host_copy_ns(copy.bytes)
            if copy.bytes <= host_room and copy_ns <= link_ns[copy.segment]:
                host_room -= copy.bytes
                link_ns[copy.segment] -= copy_ns
                taken.append(copy)
        return taken

    def timed(self, copies: Sequence[_PlannedCopy]) -> TimedSchedule:
        schedule = self._schedule
        loads = sorted([*schedule.loads, *((copy.load, copy.value) for copy in copies)], key=lambda pair: pair[0])
        return TimedSchedule(
            self._prepared,
            dataclasses.replace(
                schedule,
                stored=(*schedule.stored, *((copy.value, Offload.name) for copy in copies)),
                loads=tuple(loads),
                offloads=tuple((copy.value, copy.start, copy.release) for copy in copies),
                waits=tuple(sorted((copy.first_read, copy.value) for copy in copies)),
            ),
        )

    def least(self, multiple: float, limit_bytes: int) -> TimedSchedule:
        """With no more copies than it takes to stay within a limit, which all of them do."""
        copies = self.chosen(multiple)
        count = bisect.bisect_left(
            range(len(copies)), True, key=lambda length: self.timed(copies[:length]).peak_bytes <= limit_bytes
        )
        return self.timed(copies[:count])


def _possible_copies(prepared: PreparedGraph, schedule: Schedule) -> list[_PlannedCopy]:
    """By segment, and within one the largest first and then in the order that backward reads them."""
    graph, costs, segment = prepared.graph, prepared.costs, prepared.segment
    windows = _windows(prepared, schedule)
    opens = {window: position for position, window in reversed(list(enumerate(windows)))}
    last_op = {number: op for op, number in enumerate(segment)}
    reads: dict[int, list[int]] = defaultdict(list)
    for position, op in enumerate(schedule.steps):
        for value in costs.inputs[op]:
            reads[value].append(position)
    last_use = {value: op for op in range(len(segment)) for value in costs.touched[op]}
    saves = set(schedule.saves).difference(dict(schedule.stored), graph.outputs, prepared.problem.copy_bytes)
    least = max(1, max((costs.bytes[value] for value in saves), default=0) // _SMALL)
    held_by = _held_by_blocks(prepared, schedule)
    # The segments during which copies run. A wrapper starts and waits for its copies only where a block does.
    blocks = opens if graph.blocks is None else [segment[block.start] for block in graph.blocks]
    carriers = sorted(set(opens).intersection(blocks))
    copies = []
    for value in sorted(saves):
        if costs.bytes[value] < least or not reads[value] or not Offload().suits(graph.values[value]):
            continue
        first_read = reads[value][0]
        own = segment[last_use[value]] if held_by is None else held_by.get(value)
        if own is None or (held_by is not None and {windows[at] for at in reads[value]} != {own}):
            continue
        during, ahead = (bisect.bisect_right(carriers, number) for number in (own, windows[first_read]))
        if max(during, ahead) < len(carriers):
            times = last_op[own], last_op[carriers[during]], opens[carriers[ahead]], first_read
            copies.append(_PlannedCopy(value, costs.bytes[value], *times, carriers[during]))
    return sorted(copies, key=lambda copy: (copy.segment, -copy.bytes, copy.first_read))


def _windows(prepared: PreparedGraph, schedule: Schedule) -> list[int]:
    """For each step, the segment in whose backward it runs. A replay runs in that of the next backward op."""
    of_op = {op: kernel.segment for kernel in prepared.problem.backward for op in kernel.ops}
    windows = [0]
    for op in reversed(schedule.steps):
        windows.append(of_op.get(op, windows[-1]))
    return windows[:0:-1]


def _held_by_blocks(prepared: PreparedGraph, schedule: Schedule) -> dict[int, int] | None:
    """In a recorded step, only what a wrapper or a captured block holds can be offloaded. Gives each one's segment."""
    graph = prepared.graph
    if graph.blocks is None:
        return None
    held: dict[int, int] = {}
    for block in (graph.blocks[at] for at in schedule.wrapped if not schedule.chained):
        makers = (graph.ops[prepared.costs.producer[value]] for value in block.keepable)
        kept = (op.outputs[0] for op in makers if len(op.outputs) == 1 and op.work in PRODUCTS)
        held |= dict.fromkeys([*block.inputs, *kept], prepared.segment[block.start])
    for block in (block for block in graph.blocks if block.is_compiled):
        own = (value for op in graph.ops[block.start : block.replay_stop] for value in op.outputs)
        held |= dict.fromkeys([*block.inputs, *own], prepared.segment[block.start])
    return held


def fastest_offloading(prepared: PreparedGraph, frontier: Frontier, budget: int) -> TimedSchedule | None:
    """The fastest plan that fits by offloading, if any does."""
    at_point = functools.cache(lambda point: Offloading(prepared, frontier.candidate(point)))
    best = None
    for multiple in _LINK_MULTIPLES:

        def fits(point: int, multiple: float = multiple) -> bool:
            return at_point(point).timed(at_point(point).chosen(multiple)).peak_bytes <= budget

        if (low := next(filter(fits, reversed(_spread(frontier))), None)) is not None:
            found = at_point(frontier.last(fits, low)).least(multiple, budget)
            if best is not None and best.clocks.step_ns <= found.clocks.step_ns:
                break
            best = found
    return best


def offloading_for_free(prepared: PreparedGraph, candidate: Candidate) -> TimedSchedule:
    """With no budget to aim for: a candidate with all the copies that the link has time for."""
    if not can_offload(prepared) or not candidate.steps:
        return timed_candidate(prepared, candidate)
    ways = Offloading(prepared, candidate)
    return ways.timed(ways.chosen(1))


def lowest_offloading(prepared: PreparedGraph, candidates: Iterable[Candidate]) -> TimedSchedule:
    """The lowest peak that offloading gives any of some candidates, with no more copies than that takes."""
    ways = [Offloading(prepared, candidate) for candidate in candidates]
    peaks = [offloading.timed(offloading.chosen(math.inf)).peak_bytes for offloading in ways]
    lowest = [offloading for offloading, peak_bytes in zip(ways, peaks, strict=True) if peak_bytes == min(peaks)]
    return lowest[-1].least(math.inf, min(peaks))


def _spread(frontier: Frontier) -> list[int]:
    """A few points, ever further from the floor. The lowest of them may not be the lowest once it offloads."""
    steps = (0, *(4**power for power in range(len(frontier).bit_length() // 2 + 1)))
    return sorted({min(frontier.floor + step, len(frontier) - 1) for step in steps})


def spread_candidates(frontier: Frontier) -> list[Candidate]:
    """The candidates among which `lowest_offloading` should look."""
    return list(map(frontier.candidate, _spread(frontier)))
