"""Picks a menu entry for each segment, so that the step's peak and time trade at their best.

What an early segment saves is held under every later segment's peak. One pass from the last segment to the first
therefore gives the whole frontier of peak against time, whatever the budget.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from recut.partitioner.problem import Choice, Problem
from recut.partitioner.schedule import Candidate, evaluate_choice
from recut.partitioner.search.segments import Segment

_WORK = 3_000_000  # frontier points times links, over the whole chain
_POINTS = (48, 1500)  # the fewest and the most that a frontier keeps
_SAMPLE = 16  # one point in this many

Integers = npt.NDArray[np.int64]


class _Link(NamedTuple):
    """A menu entry for each of one or more segments in a row.

    With several, they are a nested checkpoint. Forward saves nothing of any but the last, and backward replays them
    once to regain what their entries save, and the boundaries between them.
    """

    entries: tuple[Candidate, ...]
    saved_bytes: int
    peak_bytes: int
    time_ns: int


class _Member(NamedTuple):
    """A segment's part in any nested checkpoint that takes one of its entries."""

    entry: Candidate
    peak_bytes: int
    time_ns: int
    pinned_bytes: int  # its own values that are never replayed
    boundaries: list[tuple[int, int]]  # the last reader and the bytes of each that a group may replay


class _Suffixes(NamedTuple):
    """The Pareto-optimal plans for the segments from one onwards, lowest peak first.

    Each is a link, and a point among the plans for the segments after that link.
    """

    peak_bytes: Integers
    time_ns: Integers
    saved_bytes: Integers
    link: Integers
    rest: Integers


class Chain:
    """The frontier of a step. Point 0 has the lowest estimated peak, and each later point is faster."""

    def __init__(
        self,
        problem: Problem,
        segments: Sequence[Segment],
        menus: Sequence[list[Candidate]],
        in_flight: int,
        nest: bool,
    ) -> None:
        self._problem, self._segments, self._menus = problem, segments, menus
        distinct = {id(menu): (segment.problem, menu) for segment, menu in zip(segments, menus, strict=True)}
        extremes = {key: _extremes(*pair) for key, pair in distinct.items()}
        self._members = [
            [self._member(segment, extremes[id(menu)][extreme]) for segment, menu in zip(segments, menus, strict=True)]
            for extreme in (0, 1)
        ]
        self._links = [
            self._single(start) + (self._nested(start, in_flight) if nest else []) for start in range(len(segments))
        ]
        points = min(_POINTS[1], max(_POINTS[0], _WORK // sum(map(len, self._links))))
        zero = np.zeros(1, dtype=np.int64)
        self._frontiers = {len(segments): _Suffixes(zero - (1 << 60), zero, zero, zero, zero)}
        for start in reversed(range(len(segments))):
            self._frontiers[start] = self._extend(start, in_flight, points)

    def __len__(self) -> int:
        return len(self._frontiers[0].link)

    def __getitem__(self, point: int) -> Choice:
        saved: set[int] = set()
        held: set[int] = set()
        evicted: set[tuple[int, int]] = set()
        stored: set[int] = set()
        wrapped: set[int] = set()
        start = 0
        while start < len(self._segments):
            frontier = self._frontiers[start]
            entries = self._links[start][frontier.link[point]].entries
            end = start + len(entries) - 1
            for index, entry in enumerate(entries, start):
                segment = self._segments[index]
                own = entry.choice.saved - segment.problem.forward_results
                (saved if index == end else held).update(segment.values[value] for value in own)
                for boundary in segment.boundaries:
                    (held if index < end and boundary.last <= end else saved).add(boundary.value)
                evicted.update((segment.first_kernel + at, segment.values[value]) for at, value in entry.choice.evicted)
                stored.update(segment.values[value] for value in entry.choice.stored)
                wrapped.update(segment.values[value] for value in entry.choice.wrapped)
            start, point = end + 1, int(frontier.rest[point])
        held |= saved & self._problem.dropped
        return Choice(frozenset(saved), frozenset(held), frozenset(evicted), frozenset(stored), frozenset(wrapped))

    def _member(self, segment: Segment, entry: Candidate) -> _Member:
        local, size = segment.problem, self._problem.costs.bytes
        pinned_bytes = sum([local.costs.bytes[value] for value in local.kept - local.forward_results])
        replayed = [
            (edge.last, size[edge.value]) for edge in segment.boundaries if edge.value not in self._problem.kept
        ]
        return _Member(entry, _peak(segment, entry), entry.time_ns, pinned_bytes, replayed)

    def _single(self, start: int) -> list[_Link]:
        segment, menu = self._segments[start], self._menus[start]
        return [_Link((entry,), entry.saved_bytes, _peak(segment, entry), entry.time_ns) for entry in menu]

    def _nested(self, start: int, in_flight: int) -> list[_Link]:
        """Groups from `start`, all on their fastest entry or all on their lowest, of up to about √segments.

        Each microbatch in flight holds the groups' inputs, so more of them call for longer groups, up to a chunk.
        """
        last = len(self._segments) - 1
        longest = max(16, 2 * math.isqrt(in_flight * len(self._segments)))
        links = []
        for members in self._members:
            entries: list[Candidate] = []
            inside = pinned = peak_bytes = time_ns = 0
            leaving: dict[int, int] = {}  # bytes of the group's boundaries, by their last reader
            for index in range(start, min(start + longest, last + 1)):
                entry, own_peak, own_time, own_pins, boundaries = members[index]
                entries.append(entry)
                peak_bytes = max(peak_bytes, inside + own_peak)
                time_ns += own_time
                pinned -= leaving.pop(index, 0)
                if len(entries) > 1 and (len(entries) <= 16 or len(entries) % 4 == 0 or index == last):
                    links.append(_Link(tuple(entries), pinned + entry.saved_bytes, peak_bytes, time_ns))
                inside += max(entry.saved_bytes, own_pins)
                pinned += own_pins
                time_ns += entry.forward.time_ns
                for reader, size in boundaries:
                    leaving[reader] = leaving.get(reader, 0) + size
        return links

    def _extend(self, start: int, in_flight: int, points: int) -> _Suffixes:
        """Puts each link before each point of the frontier that follows it, and keeps the best of those pairs."""
        rests = [self._frontiers[start + len(link.entries)] for link in self._links[start]]
        counts = np.array([len(rest.link) for rest in rests])
        own = np.array([(link.peak_bytes, link.time_ns, link.saved_bytes) for link in self._links[start]]).T
        own_peak, own_time, own_saved = (np.repeat(column, counts) for column in own)
        rest_peak, rest_time, rest_saved = map(np.concatenate, zip(*(rest[:3] for rest in rests), strict=True))
        saved, time_ns = own_saved + rest_saved, own_time + rest_time
        peak = np.maximum(own_peak + (in_flight - 1) * saved, rest_peak + in_flight * own_saved)
        best = _undominated(peak, time_ns)
        if len(best) > points:
            best = best[_spread(time_ns[best], points)]
        ends = np.cumsum(counts)
        link = np.searchsorted(ends, best, side="right")
        return _Suffixes(peak[best], time_ns[best], saved[best], link, best - (ends - counts)[link])


def _peak(segment: Segment, entry: Candidate) -> int:
    forward_bytes = segment.forward_offset_bytes + entry.forward.peak_bytes
    return max(forward_bytes, segment.backward_offset_bytes + entry.backward.peak_bytes) + entry.copy_bytes


def _undominated(peak_bytes: Integers, time_ns: Integers) -> Integers:
    """The points that no other beats on both counts, lowest first. A sample rules most out before they are sorted."""
    left = np.arange(len(peak_bytes))
    if len(left) > _SAMPLE**2:
        best = _SAMPLE * _undominated(peak_bytes[::_SAMPLE], time_ns[::_SAMPLE])
        lower = np.searchsorted(peak_bytes[best], peak_bytes)
        left = left[(lower == 0) | (time_ns < time_ns[best][lower - 1])]
    order = left[np.argsort(peak_bytes[left], kind="stable")]
    fastest_so_far = np.minimum.accumulate(time_ns[order])
    faster = order[np.concatenate(([True], fastest_so_far[1:] < fastest_so_far[:-1]))]
    return faster[np.concatenate((peak_bytes[faster[:-1]] < peak_bytes[faster[1:]], [True]))]


def _spread(time_ns: Integers, count: int) -> Integers:
    """Up to `count` positions among falling times, evenly spaced in time, with the first and the last.

    A point that is left out then has a lower neighbour that is little slower. Spacing by position would not bound that
    loss: a frontier is sparse where it is steep, which is at the tight budgets.
    """
    gained_ns = time_ns[0] - time_ns
    step_ns = -(-gained_ns[-1] // (count - 1))
    return np.unique(np.searchsorted(gained_ns, np.minimum(step_ns * np.arange(count), gained_ns[-1])))


def _extremes(problem: Problem, menu: list[Candidate]) -> list[Candidate]:
    """A menu's fastest and lowest entries. Neither stores, since the boundaries that a group replays must be exact."""
    entries = menu[0], min(menu, key=lambda entry: (entry.saved_bytes, entry.peak_bytes))
    return [evaluate_choice(problem, e.choice._replace(stored=frozenset())) if e.choice.stored else e for e in entries]
