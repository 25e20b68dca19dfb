"""The *menu* of a problem: its Pareto-optimal choices, by saved bytes, peak and time.

Min-cuts at several prices give the best saves for their bytes. They do not see the peak, so a local search follows. Its
moves drop a replayed value across the peak, or save, hold, store or replay one value more.
"""

from __future__ import annotations

import bisect
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from recut.partitioner.problem import Choice, Problem
from recut.partitioner.schedule import Candidate, evaluate_choice
from recut.partitioner.search.mincut import PRICE_UNIT, MinCut
from recut.partitioner.simulate import live_before

Score = Callable[[Candidate], tuple[int, ...]]

_MOST_CUTS = 20
_MOST_TRIALS = 1000  # ample for the gap that benchmarks/optimality.py reports
_DESCENT_STEPS = 12
_DESCENT_WIDTH = 4
_SMALL = 24  # moves leave alone a value this many times smaller than the largest


def build_menu(problem: Problem, score: Score, trials: int, seeds: Iterable[Choice] = ()) -> list[Candidate]:
    """The undominated candidates, fastest first, after about `trials` simulations. Lower scores are better."""
    search, trials = _Search(problem, score), min(trials, _MOST_TRIALS)
    cuts = sorted(search.sweep_prices(min(_MOST_CUTS, 2 + trials // 8)), key=lambda candidate: candidate.saved_bytes)
    for choice in seeds:
        search.attempt(choice)
    search.descend(cuts[0])
    for candidate in cuts[1:]:
        if len(search.tried) < trials // 2:
            search.descend(candidate)
    while len(search.tried) < trials and (varied := search.next_to_vary()):
        for choice in search.neighbours(varied):
            search.attempt(choice)
    return sorted(search.best.values(), key=lambda candidate: (candidate.time_ns, score(candidate)))


class _Search:
    def __init__(self, problem: Problem, score: Score) -> None:
        self.problem, self.score = problem, score
        self.tried: dict[Choice, Candidate] = {}
        self.best: dict[tuple[int, ...], Candidate] = {}
        self.pending: deque[Candidate] = deque()
        self.runners_up: list[Candidate] = []
        self.unvaried: dict[Choice, Candidate | None] = {}
        costs = problem.costs
        free = [value for op in problem.forward for value in costs.outputs[op] if value not in problem.kept]
        least = max(1, max((costs.bytes[value] for value in free), default=0) // _SMALL)
        self.large = {value for value in free if costs.bytes[value] >= least}
        needed = {value for kernel in problem.backward for value in kernel.needs}
        read_whole = {value for op in problem.forward if costs.extern[op] for value in costs.inputs[op]}
        self.worth_saving = {
            value
            for value in self.large - problem.dropped
            if value in needed or value in read_whole or not costs.fused[costs.producer[value]]
        }

    def attempt(self, choice: Choice) -> Candidate:
        if choice not in self.tried:
            candidate = self.tried[choice] = evaluate_choice(self.problem, choice)
            score = self.score(candidate)
            self.unvaried.setdefault(candidate.choice, candidate)
            if not any(all(map(operator.le, other, score)) for other in self.best):
                self.best = {other: kept for other, kept in self.best.items() if any(map(operator.lt, other, score))}
                self.best[score] = candidate
                self.pending.append(candidate)
        return self.tried[choice]

    def next_to_vary(self) -> Candidate | None:
        """An undominated candidate whose neighbours are untried. Once there is none, the best of the rest."""
        while self.pending and self.best.get(self.score(self.pending[0])) is not self.pending[0]:
            self.pending.popleft()
        if not self.pending and not self.runners_up:
            layer: dict[tuple[int, ...], Candidate] = {}
            for candidate in sorted(filter(None, self.unvaried.values()), key=self.score):
                score = self.score(candidate)
                if not any(all(map(operator.le, other, score)) for other in layer):
                    layer[score] = candidate
            self.runners_up = list(layer.values())
        if not self.pending and not self.runners_up:
            return None
        candidate = self.pending.popleft() if self.pending else self.runners_up.pop()
        self.unvaried[candidate.choice] = None
        return candidate

    def sweep_prices(self, most: int) -> list[Candidate]:
        """The cuts between the fastest and the leanest: each new price is the slope between two neighbours."""
        cutter = MinCut(self.problem)
        steepest = 4 * sum(self.problem.costs.time_ns) + 4 * self.problem.costs.move_ns(sum(self.problem.costs.bytes))
        prices = (1, max(2, steepest * PRICE_UNIT * 64 // max(1, max(self.problem.costs.bytes, default=1))))
        fastest, leanest = (self.attempt(cutter.cut(price)) for price in prices)
        found = {candidate.choice: candidate for candidate in (fastest, leanest)}
        gaps = deque([(fastest, leanest)])
        for _ in range(most - 2):
            if not gaps:
                break
            fast, lean = gaps.popleft()
            if fast.saved_bytes > lean.saved_bytes:
                slope = (lean.time_ns - fast.time_ns) * PRICE_UNIT // (fast.saved_bytes - lean.saved_bytes)
                middle = self.attempt(cutter.cut(max(1, slope)))
                if middle.choice not in found:
                    found[middle.choice] = middle
                    gaps += [(fast, middle), (middle, lean)]
        return list(found.values())

    def descend(self, candidate: Candidate) -> None:
        """Follows the best eviction again and again. Kernels can tie for the peak, so a step may gain nothing."""
        for _ in range(_DESCENT_STEPS):
            evicting = [self.attempt(choice) for choice in self.evictions(candidate)[:_DESCENT_WIDTH]]
            lowest = min(evicting, key=lambda entry: (entry.backward.peak_bytes, entry.time_ns), default=None)
            if lowest is None or lowest.backward.peak_bytes > candidate.backward.peak_bytes:
                return
            candidate = lowest

    def evictions(self, candidate: Candidate) -> list[Choice]:
        """One choice for each large value that the peak's kernel holds and does not read, largest first."""
        problem, choice = self.problem, candidate.choice
        kernel = bisect.bisect_right(candidate.starts, candidate.backward.peak_at) - 1
        if kernel < 0:
            return []
        later = candidate.starts[kernel + 1] if kernel + 1 < len(candidate.starts) else len(candidate.steps)
        idle = self.large & live_before(problem.costs, candidate.steps[later:], ())
        idle -= problem.once
        choices = []
        for value in sorted(idle, key=lambda value: (-problem.costs.bytes[value], value)):
            used = [at for at in range(later) if self._touches(candidate.steps[at], value)]
            after = bisect.bisect_right(candidate.starts, used[-1]) if used else 0
            if not used:
                choices.append(choice._replace(saved=choice.saved - {value}))
            elif candidate.backward.peak_at > used[-1] and (after, value) not in choice.evicted:
                choices.append(choice._replace(evicted=choice.evicted | {(after, value)}))
        return choices

    def _touches(self, op: int, value: int) -> bool:
        return value in self.problem.costs.inputs[op] or value in self.problem.costs.outputs[op]

    def neighbours(self, candidate: Candidate) -> Iterator[Choice]:
        costs = self.problem.costs
        saved, held, evicted, stored = candidate.choice[:4]
        for value in sorted(saved & self.large):
            yield Choice(saved - {value}, held, evicted, stored)
            if sources := self.worth_saving.intersection(costs.inputs[costs.producer[value]]) - saved:
                yield Choice(saved - {value} | sources, held, evicted, stored)
        replays = Counter(value for op in candidate.steps for value in costs.outputs[op] if value in self.worth_saving)
        for value in sorted(replays):
            staying = frozenset(entry for entry in evicted if entry[1] != value)
            yield Choice(saved | {value}, held, staying, stored)
            if replays[value] > 1 and (self.problem.home[value] >= 0 or value in self.problem.stored_values(stored)):
                yield Choice(saved, held | {value}, staying, stored)
        yield from self.evictions(candidate)
        for entry in sorted(evicted):
            yield Choice(saved, held, evicted - {entry}, stored)
        for value in sorted(saved.union(replays).intersection(self.problem.stand_ins_of)):
            ways = [way.stand_in for way in self.problem.stand_ins_of[value]]
            for way in ways:  # the one in use is given up, and any other takes its place
                yield Choice(saved | {value}, held, evicted, stored.difference(ways) | ({way} - stored))
