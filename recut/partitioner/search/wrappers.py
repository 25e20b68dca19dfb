"""The choices for a block that was not captured, which only a wrapper can replay.

A wrapper's replay runs every op whose results it has not kept. Its choice is therefore a knapsack: which matmuls and
attention calls to keep, and whether to keep its collectives' results or to repeat all of them.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from recut.ir.graph import Graph, RecordedBlock, Work
from recut.partitioner.analysis.replay_rules import ReplayRules
from recut.partitioner.problem import Choice, Problem, Wrapper
from recut.partitioner.schedule import Candidate, evaluate_choice
from recut.partitioner.search.menu import Score, build_menu

_MOST_CHOICES = 20  # of kept results, for one block


def wrappers_of(graph: Graph, rules: ReplayRules) -> tuple[Wrapper, ...]:
    """The wrapper that each uncaptured block of a recorded step could have."""
    wrappers = []
    for block in (block for block in graph.blocks or () if not block.is_compiled):
        runs = [index for index in range(block.start, block.stop) if not graph.ops[index].pin]
        later = tuple(index for index in runs if index >= block.replay_stop)
        collectives = (at + 1 for at, index in enumerate(later) if graph.ops[index].work is Work.TRANSPORT)
        # With no wrapper, the regions within the block still keep their inputs.
        inputs = (value for index in runs for value in graph.ops[index].outputs if value in rules.boundary)
        (marker,) = graph.ops[block.start].outputs
        wrappers.append(
            Wrapper(
                marker=marker,
                ops=tuple(runs[: len(runs) - len(later)]),
                later_ops=later,
                collective_count=max(collectives, default=0),
                saves=frozenset([marker, *block.saves]),
                keepable=frozenset(block.keepable),
                unwrapped_saves=frozenset([marker, *block.saves, *inputs]),
                must_wrap=block.must_wrap,
            )
        )
    return tuple(wrappers)


def recorded_menu(problem: Problem, score: Score, trials: int) -> list[Candidate]:
    """As `build_menu`, for one segment of a recorded step."""
    if not problem.wrappers:  # a captured block, or a stretch between blocks, where nothing can be replayed
        can_replay = any(not problem.kept.issuperset(problem.costs.outputs[op]) for op in problem.forward)
        return build_menu(problem, score, trials) if can_replay else [evaluate_choice(problem, Choice(problem.kept))]
    (wrapper,) = problem.wrappers
    payloads = problem.once - problem.pinned
    wrapped = Choice(frozenset(), wrapped=frozenset([wrapper.marker]))
    if wrapper.must_wrap:
        return [evaluate_choice(problem, wrapped)]
    candidates = [evaluate_choice(problem, Choice(wrapper.unwrapped_saves | payloads))]
    ways = [payloads] if payloads <= wrapper.keepable else []
    ways += [frozenset()] if payloads and payloads.isdisjoint(problem.kept) else []
    for saved, stored in _knapsack(problem, wrapper):
        candidates += [evaluate_choice(problem, wrapped._replace(saved=saved | way, stored=stored)) for way in ways]
    best: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda entry: (entry.time_ns, len(entry.choice.wrapped), score(entry))):
        if not any(all(map(operator.le, score(other), score(candidate))) for other in best):
            best.append(candidate)
    return best


class _Kept(NamedTuple):
    bytes: int
    gained_ns: int
    saved: frozenset[int]
    stored: frozenset[int]


def _knapsack(problem: Problem, wrapper: Wrapper) -> list[tuple[frozenset[int], frozenset[int]]]:
    """The sets of results that save the most time for their bytes, each with the stand-ins that it uses."""
    costs, best = problem.costs, [_Kept(0, 0, frozenset(), frozenset())]
    allowed = wrapper.keepable - problem.once - problem.dropped - problem.kept
    for op in wrapper.ops:
        if not (results := frozenset(costs.outputs[op])) or not results <= allowed:
            continue
        size = sum(costs.bytes[value] for value in results)
        ways = [_Kept(size, costs.time_ns[op] - costs.move_ns(2 * size), results, frozenset())]  # it is kept as a copy
        for way in problem.stand_ins_of.get(costs.outputs[op][0], ()):
            gained_ns = costs.time_ns[op] - costs.time_ns[way.store] - costs.time_ns[way.load]
            ways.append(_Kept(costs.bytes[way.stand_in], gained_ns, results, frozenset([way.stand_in])))
        sums = (
            _Kept(a.bytes + b.bytes, a.gained_ns + b.gained_ns, a.saved | b.saved, a.stored | b.stored)
            for a in best
            for b in ways
        )
        best = _pareto([*best, *sums])
    return [(kept.saved, kept.stored) for kept in best]


def _pareto(points: list[_Kept]) -> list[_Kept]:
    """Those that gain more than any smaller one, thinned evenly."""
    front: list[_Kept] = []
    for point in sorted(points, key=lambda kept: (kept.bytes, -kept.gained_ns)):
        if not front or point.gained_ns > front[-1].gained_ns:
            front.append(point)
    count = min(len(front), _MOST_CHOICES)
    return [front[at * (len(front) - 1) // max(1, count - 1)] for at in range(count)]


def as_chunk(problem: Problem, blocks: Sequence[RecordedBlock]) -> Candidate | None:
    """The plan that replays all the blocks at once, and so does not keep their inputs either; None if it cannot."""
    chained = problem.wrappers
    if not chained or not all(block.may_chain for block in blocks):
        return None
    inside = {
        kernel.segment for kernel in problem.backward if any(wrapper.marker in kernel.needs for wrapper in chained)
    }
    outside = frozenset(value for kernel in problem.backward if kernel.segment not in inside for value in kernel.needs)
    return evaluate_choice(
        problem, Choice(outside, wrapped=frozenset(wrapper.marker for wrapper in chained), chained=True)
    )
