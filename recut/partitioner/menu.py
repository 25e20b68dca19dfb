"""The menu of a problem: the choices that no other beats on every count.

Priced cuts give the best saves for their bytes. They do not see the peak, so local moves follow: dropping a
replayed value across the peak, and saving, holding, packing or replaying one value more.
"""

from __future__ import annotations

import bisect
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from recut.partitioner.liveness import simulate
from recut.partitioner.mincut import PRICE_UNIT, Cutter
from recut.partitioner.problem import Choice, Problem
from recut.partitioner.schedule import Outcome, run

Score = Callable[[Outcome], tuple[int, ...]]

_MOST_CUTS = 20
_MOST_TRIALS = 1000  # ample for the gap that benchmarks/optimality.py reports
_DESCENT_STEPS = 12
_DESCENT_WIDTH = 4
_SMALL = 24  # moves leave alone a value this many times smaller than the largest


def build_menu(problem: Problem, score: Score, trials: int, seeds: Iterable[Choice] = ()) -> list[Outcome]:
    """The undominated outcomes, fastest first, after about `trials` simulations. Lower scores are better."""
    search, trials = _Search(problem, score), min(trials, _MOST_TRIALS)
    cuts = sorted(search.sweep_prices(min(_MOST_CUTS, 2 + trials // 8)), key=lambda outcome: outcome.saved_bytes)
    for choice in seeds:
        search.attempt(choice)
    search.descend(cuts[0])
    for outcome in cuts[1:]:
        if len(search.tried) < trials // 2:
            search.descend(outcome)
    while len(search.tried) < trials and (varied := search.next_to_vary()):
        for choice in search.neighbours(varied):
            search.attempt(choice)
    return sorted(search.best.values(), key=lambda outcome: (outcome.time_ns, score(outcome)))


class _Search:
    def __init__(self, problem: Problem, score: Score) -> None:
        self.problem, self.score = problem, score
        self.tried: dict[Choice, Outcome] = {}
        self.best: dict[tuple[int, ...], Outcome] = {}
        self.pending: deque[Outcome] = deque()
        self.runners_up: list[Outcome] = []
        self.unvaried: dict[Choice, Outcome | None] = {}
        costs = problem.costs
        free = [value for op in problem.forward for value in costs.outputs[op] if value not in problem.kept]
        least = max(1, max((costs.bytes[value] for value in free), default=0) // _SMALL)
        self.large = {value for value in free if costs.bytes[value] >= least}
        needed = {value for stop in problem.stops for value in stop.needs}
        read_whole = {value for op in problem.forward if costs.extern[op] for value in costs.inputs[op]}
        self.worth_saving = {
            value
            for value in self.large - problem.dropped
            if value in needed or value in read_whole or not costs.fused[costs.producer[value]]
        }

    def attempt(self, choice: Choice) -> Outcome:
        if choice not in self.tried:
            outcome = self.tried[choice] = run(self.problem, choice)
            score = self.score(outcome)
            self.unvaried.setdefault(outcome.choice, outcome)
            if not any(all(map(operator.le, other, score)) for other in self.best):
                self.best = {other: kept for other, kept in self.best.items() if any(map(operator.lt, other, score))}
                self.best[score] = outcome
                self.pending.append(outcome)
        return self.tried[choice]

    def next_to_vary(self) -> Outcome | None:
        """An undominated outcome whose neighbours are untried. Once there is none, the best of the rest."""
        while self.pending and self.best.get(self.score(self.pending[0])) is not self.pending[0]:
            self.pending.popleft()
        if not self.pending and not self.runners_up:
            layer: dict[tuple[int, ...], Outcome] = {}
            for outcome in sorted(filter(None, self.unvaried.values()), key=self.score):
                score = self.score(outcome)
                if not any(all(map(operator.le, other, score)) for other in layer):
                    layer[score] = outcome
            self.runners_up = list(layer.values())
        if not self.pending and not self.runners_up:
            return None
        outcome = self.pending.popleft() if self.pending else self.runners_up.pop()
        self.unvaried[outcome.choice] = None
        return outcome

    def sweep_prices(self, most: int) -> list[Outcome]:
        """The cuts between the fastest and the leanest: each new price is the slope between two neighbours."""
        cutter = Cutter(self.problem)
        steepest = 4 * sum(self.problem.costs.time_ns) + 4 * self.problem.costs.move_ns(sum(self.problem.costs.bytes))
        prices = (1, max(2, steepest * PRICE_UNIT * 64 // max(1, max(self.problem.costs.bytes, default=1))))
        fastest, leanest = (self.attempt(cutter.cut(price)) for price in prices)
        found = {outcome.choice: outcome for outcome in (fastest, leanest)}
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

    def descend(self, outcome: Outcome) -> None:
        """Follows the best eviction again and again. Kernels can tie for the peak, so a step may gain nothing."""
        for _ in range(_DESCENT_STEPS):
            steps = [self.attempt(choice) for choice in self.evictions(outcome)[:_DESCENT_WIDTH]]
            step = min(steps, key=lambda step: (step.backward.peak_bytes, step.time_ns), default=None)
            if step is None or step.backward.peak_bytes > outcome.backward.peak_bytes:
                return
            outcome = step

    def evictions(self, outcome: Outcome) -> list[Choice]:
        """One choice for each large value that the peak's stop holds and does not read, largest first."""
        problem, choice = self.problem, outcome.choice
        stop = bisect.bisect_right(outcome.starts, outcome.backward.peak_at) - 1
        if stop < 0:
            return []
        later = outcome.starts[stop + 1] if stop + 1 < len(outcome.starts) else len(outcome.steps)
        idle = self.large & simulate(problem.costs, outcome.steps[later:], ()).live_in
        idle -= problem.once
        choices = []
        for value in sorted(idle, key=lambda value: (-problem.costs.bytes[value], value)):
            used = [at for at in range(later) if self._touches(outcome.steps[at], value)]
            after = bisect.bisect_right(outcome.starts, used[-1]) if used else 0
            if not used:
                choices.append(choice._replace(saved=choice.saved - {value}))
            elif outcome.backward.peak_at > used[-1] and (after, value) not in choice.evicted:
                choices.append(choice._replace(evicted=choice.evicted | {(after, value)}))
        return choices

    def _touches(self, op: int, value: int) -> bool:
        return value in self.problem.costs.inputs[op] or value in self.problem.costs.outputs[op]

    def neighbours(self, outcome: Outcome) -> Iterator[Choice]:
        costs = self.problem.costs
        saved, held, evicted, packed = outcome.choice
        for value in sorted(saved & self.large):
            yield Choice(saved - {value}, held, evicted, packed)
            if sources := self.worth_saving.intersection(costs.inputs[costs.producer[value]]) - saved:
                yield Choice(saved - {value} | sources, held, evicted, packed)
        replays = Counter(value for op in outcome.steps for value in costs.outputs[op] if value in self.worth_saving)
        for value in sorted(replays):
            staying = frozenset(entry for entry in evicted if entry[1] != value)
            yield Choice(saved | {value}, held, staying, packed)
            if replays[value] > 1 and (self.problem.home[value] >= 0 or value in packed):
                yield Choice(saved, held | {value}, staying, packed)
        yield from self.evictions(outcome)
        for entry in sorted(evicted):
            yield Choice(saved, held, evicted - {entry}, packed)
        for value in sorted(saved.union(replays).intersection(self.problem.pack_of)):
            yield Choice(saved | {value}, held, evicted, packed ^ {value})
