"""The frontier of a step: its plans from the lowest peak to the least time."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.problem import Choice, Problem
from recut.partitioner.schedule import Candidate, evaluate_choice
from recut.partitioner.search.chain import Chain
from recut.partitioner.search.menu import build_menu
from recut.partitioner.search.wrappers import recorded_menu

_SEARCH_OPS = 120_000  # simulated ops for all of a step's menus: a count, not a time, so that plans repeat
_TRIAL_BITS = 3  # the significant bits of a menu's count of trials, which is then at most a quarter higher
_CACHED_MENUS = 32  # a few kinds of segment, for each of a step's problems and rewrites; a menu takes about 1 MB
_SMALL_GRAPH_OPS = 160  # up to here the whole graph is searched as well, which needs no estimate
_AS_GOOD = 100  # added times within one part in this many are alike: no cost profile is that accurate
_FLOOR_POINTS = 4  # the chain's peaks are estimates, so the floor is the lowest of its first few
_FLOOR_OPS = 48_000  # or of fewer, so that no more ops than this are simulated


class Frontier:
    """A step's plans from the lowest peak to the least time. It does not depend on the budget."""

    def __init__(self, prepared: PreparedGraph, problem: Problem, nest: bool = True) -> None:
        self._prepared = prepared
        self._choices = choices = _candidates(prepared, problem, nest)
        self.candidate = functools.cache(lambda point: evaluate_choice(problem, choices[point]))

    def __len__(self) -> int:
        return len(self._choices)

    def peak_bytes(self, point: int) -> int:
        return self._prepared.peak_bytes(self.candidate(point))

    @functools.cached_property
    def floor(self) -> int:
        """The point with the lowest peak."""
        count = min(_FLOOR_POINTS, len(self), max(1, _FLOOR_OPS // len(self._prepared.graph.ops)))
        return min(range(count), key=lambda point: (self.peak_bytes(point), -point))

    def fitting(self, budget: int) -> Candidate | None:
        """The plan for a budget: of those as good as the fastest that fits, the lowest.

        The last bytes of a budget often buy next to no time, and left free they absorb a step that routes unevenly.
        A recorded step takes the fastest itself, since its forwards are watched for growth.
        """
        if self.peak_bytes(self.floor) > budget:
            return None
        fastest = self.last(lambda point: self.peak_bytes(point) <= budget, self.floor)
        if self._prepared.graph.blocks is not None:
            return self.candidate(fastest)
        time_ns = self.candidate(fastest).time_ns
        time_ns += max(0, time_ns - self.candidate(len(self) - 1).time_ns) // _AS_GOOD
        if self.candidate(self.floor).time_ns <= time_ns:
            return self.candidate(self.floor)
        lowest = self.last(lambda point: self.candidate(point).time_ns > time_ns, self.floor) + 1
        return self.candidate(lowest if lowest < fastest and self.peak_bytes(lowest) <= budget else fastest)

    def last(self, holds: Callable[[int], bool], start: int) -> int:
        """Bisects from a point where `holds` does. A fixed bisection never gives a looser budget a slower plan."""
        low, high = start, len(self) - 1
        if holds(high):
            return high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low


def whole_menu(prepared: PreparedGraph, problem: Problem) -> Iterator[Candidate]:
    """For a step of one segment, fastest first. Unlike its frontier, it has the plans that only save less."""
    (segment,) = prepared.segments_of(problem)
    for entry in _menus([segment.problem])[0]:
        yield evaluate_choice(problem, Chain(problem, [segment], [[entry]], in_flight=1, nest=False)[0])


def _rounded_up(trials: int) -> int:
    """A repeated segment's share of the search, in steps so coarse that a change to another seldom alters it."""
    step = 1 << max(0, trials.bit_length() - _TRIAL_BITS)
    return -(-trials // step) * step


@functools.lru_cache(maxsize=_CACHED_MENUS)
def _segment_menu(problem: Problem, trials: int) -> list[Candidate]:
    """A menu depends on these arguments alone, so a plan is the same whatever was planned before it."""
    search = build_menu if problem.wrappers is None else recorded_menu
    return search(problem, lambda entry: (entry.saved_bytes, entry.peak_bytes, entry.time_ns), trials)


def _menus(problems: Sequence[Problem]) -> list[list[Candidate]]:
    """Each segment's menu. Equal segments share one, and the search is divided among the menus by their bytes."""
    numbers: dict[Problem, int] = {}
    kinds = [numbers.setdefault(problem, len(numbers)) for problem in problems]
    repeats = Counter(kinds)
    weights = [repeats[kind] * sum(problem.costs.bytes) for problem, kind in numbers.items()]
    total = max(1, sum(weights))
    menus = []
    for problem, kind in numbers.items():
        trials = _SEARCH_OPS * weights[kind] // total // max(1, len(problem.costs.inputs))
        menus.append(_segment_menu(problem, _rounded_up(trials) if repeats[kind] > 1 else trials))
    return [menus[kind] for kind in kinds]


def _candidates(prepared: PreparedGraph, problem: Problem, nest: bool) -> Chain | Sequence[Choice]:
    segments = prepared.segments_of(problem)
    menus = _menus([segment.problem for segment in segments])
    chain = Chain(problem, segments, menus, prepared.options.in_flight, nest)
    if len(problem.costs.inputs) > _SMALL_GRAPH_OPS or not nest:
        return chain
    seeds = [chain[point] for point in range(0, len(chain), 1 + len(chain) // 64)]
    trials = _SEARCH_OPS // len(problem.costs.inputs)
    whole = build_menu(problem, lambda entry: (prepared.peak_bytes(entry), entry.time_ns), trials, seeds)
    return [candidate.choice for candidate in reversed(whole)]
