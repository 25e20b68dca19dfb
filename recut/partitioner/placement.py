"""Moves fused ops from one run to another, so that fewer values are written by one kernel only for the next to read.

In `silu(x @ a) * (x @ b)`, the activation is traced between the two products, where it would be a kernel of its own.
Inductor would fuse it into the multiplication by itself, and so hold other tensors than the plan says. It is not
allowed to, and this makes the same move before the plan is made.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from recut.partitioner.problem import Costs

_ACCESS_BYTES = 4096  # added to each read and write, so that small ops gather into few kernels as well
_SWEEPS = 3


def gather_fused(
    costs: Costs,
    ops: Sequence[int],
    zone: Mapping[int, object],
    results: Collection[int],
    may_hoist: bool,
    may_hold_more: bool,
) -> list[int]:
    """`ops` in an order that moves fewer bytes. An op stays among its neighbours of the same `zone`.

    Without `may_hold_more`, no move raises the bytes that are live between the two runs.
    """
    placement = _Placement(costs, ops, zone, results, may_hold_more)
    for _ in range(_SWEEPS):
        pairs = placement.linked_runs()
        moves = [*pairs, *((late, early) for early, late in pairs if may_hoist)]
        if not sum(placement.improve(source, target) for source, target in moves):
            break
    return sorted(ops, key=placement.slot.__getitem__)


class _Placement:
    """Gives each op a slot: an odd one of its own if it is extern, and otherwise the even one of its run."""

    def __init__(
        self, costs: Costs, ops: Sequence[int], zone: Mapping[int, object], results: Collection[int], holds_more: bool
    ) -> None:
        self._costs, self._results, self._may_hold_more = costs, results, holds_more
        self.slot: dict[int, int] = {}
        self._members: dict[int, set[int]] = defaultdict(set)
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._position = {op: position for position, op in enumerate(ops)}
        stretches = itertools.groupby(ops, key=zone.__getitem__)
        self._stretch = {op: number for number, (_, members) in enumerate(stretches) for op in members}
        self._externs = [op for op in ops if costs.extern[op]]
        passed = 0
        for op in ops:
            self.slot[op] = 2 * passed + (1 if costs.extern[op] else 0)
            if costs.extern[op]:
                passed += 1
            self._members[self.slot[op]].add(op)
            for value in costs.inputs[op]:
                self._readers[value].append(op)

    def linked_runs(self) -> list[tuple[int, int]]:
        """The pairs of runs, earlier first, that touch one value in turn."""
        pairs: set[tuple[int, int]] = set()
        for value in self._readers:
            pairs.update(itertools.pairwise(sorted({slot for slot in self._slots_of(value) if slot % 2 == 0})))
        return sorted(pairs)

    def improve(self, source: int, target: int) -> bool:
        """Makes each move between two runs that saves traffic. Returns whether there was one."""
        improved = False
        while True:
            gains = ((self._gain(group, source, target), sorted(group)) for group in self._groups(source, target))
            gain, group = max(gains, default=(0, []))
            if gain <= 0:
                return improved
            self._move(group, source, target)
            improved = True

    def _groups(self, source: int, target: int) -> Iterator[frozenset[int]]:
        """For each op that touches a value of the target run: the least that must go with it, and all that can."""
        is_sinking = source < target
        gate = self._externs[target // 2 - 1 if is_sinking else target // 2]  # the last kernel that a move passes
        blockers: dict[int, list[int]] = {}  # for each op that can move, those of its run that must then move too
        for op in sorted(self._members[source], key=self._position.__getitem__, reverse=is_sinking):
            linked = self._successors(op) if is_sinking else self._predecessors(op)
            passed = [
                other for other in linked if (self.slot[other] < target if is_sinking else self.slot[other] > target)
            ]
            if self._stretch[op] == self._stretch[gate] and all(other in blockers for other in passed):
                blockers[op] = passed
        neighbours = {op: list(passed) for op, passed in blockers.items()}
        for op, passed in blockers.items():
            for other in passed:
                neighbours[other].append(op)
        touched = self._costs.touched
        seeds = [op for op in blockers if any(target in self._slots_of(value) for value in touched[op])]
        yield from {_reach(seed, edges) for seed in seeds for edges in (blockers, neighbours)}

    def _gain(self, group: frozenset[int], source: int, target: int) -> int:
        values = self._costs.touched_by(group)
        gaps = min(source, target) + 1, max(source, target) - 1  # the first and last kernels between the runs
        traffic, held = self._traffic(values), [self._held(values, gap) for gap in gaps]
        self._move(group, source, target)
        holds_more = any(self._held(values, gap) > before for gap, before in zip(gaps, held, strict=True))
        gain = traffic - self._traffic(values)
        self._move(group, target, source)
        return 0 if holds_more and not self._may_hold_more else gain

    def _traffic(self, values: Collection[int]) -> int:
        """The bytes that runs read and write of these values."""
        total = 0
        for value in values:
            producer = self._costs.producer[value]
            own = self.slot.get(producer)
            elsewhere = {self.slot[reader] for reader in self._readers.get(value, ())} - {own}
            accesses = sum(slot % 2 == 0 for slot in elsewhere)
            if own is not None and (elsewhere or value in self._results or not self._costs.fused[producer]):
                accesses += 1
            total += accesses * (self._costs.bytes[value] + _ACCESS_BYTES)
        return total

    def _held(self, values: Collection[int], slot: int) -> int:
        """The bytes of these values that are live at one extern kernel."""
        born = (value for value in values if self.slot.get(self._costs.producer[value], -1) <= slot)
        live = (value for value in born if value in self._results or max(self._slots_of(value)) >= slot)
        return sum(self._costs.bytes[value] for value in live)

    def _move(self, group: Collection[int], source: int, target: int) -> None:
        self._members[source].difference_update(group)
        self._members[target].update(group)
        self.slot.update(dict.fromkeys(group, target))

    def _slots_of(self, value: int) -> list[int]:
        return [self.slot[op] for op in (self._costs.producer[value], *self._readers.get(value, ())) if op in self.slot]

    def _successors(self, op: int) -> list[int]:
        return [reader for value in self._costs.outputs[op] for reader in self._readers.get(value, ())]

    def _predecessors(self, op: int) -> list[int]:
        return [maker for value in self._costs.inputs[op] if (maker := self._costs.producer[value]) in self.slot]


def _reach(seed: int, edges: Mapping[int, Sequence[int]]) -> frozenset[int]:
    reached, pending = {seed}, [seed]
    while pending:
        new = set(edges[pending.pop()]) - reached
        reached |= new
        pending += new
    return frozenset(reached)
