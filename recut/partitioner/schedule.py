"""Turns a choice into a backward schedule: replay just before use, and only what backward reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from recut.partitioner.liveness import Trace, simulate
from recut.partitioner.packing import with_packs
from recut.partitioner.problem import Choice, Costs, Problem


class Outcome(NamedTuple):
    """What a choice comes to. Its `choice.saved` holds only what backward reads; `starts` places each stop."""

    choice: Choice
    steps: list[int]
    starts: list[int]
    saved_bytes: int
    forward: Trace
    backward: Trace
    copy_bytes: int

    @property
    def time_ns(self) -> int:
        return self.forward.time_ns + self.backward.time_ns

    @property
    def peak_bytes(self) -> int:
        return max(self.forward.peak_bytes, self.backward.peak_bytes) + self.copy_bytes


def run(problem: Problem, choice: Choice) -> Outcome:
    """Schedules a choice and simulates both passes. A save from which an exact value is replayed is not packed."""
    costs = problem.costs
    steps, starts = schedule(problem, choice)
    if choice.packed and (spoiling := _feeding_exact(problem, steps)):
        return run(problem, choice._replace(packed=choice.packed - spoiling))
    intact = choice.packed if problem.donates_saves else choice.saved | problem.kept
    backward = simulate(costs, steps, problem.backward_results, intact=intact)
    last_forward = problem.forward[-1] if problem.forward else -1
    whole = frozenset([value for value in backward.live_in if 0 <= costs.producer[value] <= last_forward])
    packs = [problem.pack_of[value] for value in choice.packed if problem.pack_of[value].packed in backward.live_in]
    held = whole.union([pack.packed for pack in packs])
    forward_ops = with_packs(problem.forward, packs) if packs else problem.forward
    forward = simulate(costs, forward_ops, held | problem.forward_results)
    copied = sum([size for value, size in problem.copy_bytes.items() if value in backward.live_in])
    saved_bytes = copied + sum([costs.bytes[value] for value in held - problem.forward_results])
    packed = frozenset([pack.value for pack in packs])
    choice = Choice(whole | packed, choice.held, choice.evicted, packed)
    return Outcome(choice, steps, starts, saved_bytes, forward, backward, copied)


def _feeding_exact(problem: Problem, steps: list[int]) -> set[int]:
    """The unpacked values from which backward derives an exact value that it reads."""
    costs, unpacks = problem.costs, {pack.unpack: pack.value for pack in problem.packs}
    wanted: set[int] = set()
    found = set()
    for op in reversed(steps):
        feeds = not wanted.isdisjoint(costs.outputs[op])
        wanted.difference_update(costs.outputs[op])
        wanted.update(costs.inputs[op] if feeds else problem.exact.intersection(costs.inputs[op]))
        if feeds and op in unpacks:
            found.add(unpacks[op])
    return found


def schedule(problem: Problem, choice: Choice) -> tuple[list[int], list[int]]:
    """The backward ops with replays between them, and the position at which each stop's replays begin."""
    costs, home, held = problem.costs, problem.home, choice.held
    evicted = defaultdict(list)
    for stop, value in choice.evicted:
        evicted[stop].append(value)
    present = set(problem.kept)
    present.update(choice.saved - problem.dropped)
    unpack = {value: problem.pack_of[value].unpack for value in choice.packed & present}
    present.difference_update(unpack)
    present.update([problem.pack_of[value].packed for value in unpack])
    fleeting = problem.inlined.union(unpack) if unpack else problem.inlined
    steps: list[int] = []
    starts = []
    for stop, (ops, needs, segment) in enumerate(problem.stops):
        starts.append(len(steps))
        if stop in evicted:
            present.difference_update(evicted[stop])
        if not present.issuperset(needs):
            replays = _replays_for(costs, needs, present, unpack)
            steps += replays
            for op in replays:
                for value in costs.outputs[op]:
                    if value in held or (value not in fleeting and home[value] in (-1, segment)):
                        present.add(value)
        steps += ops
    return steps, starts


def _replays_for(costs: Costs, needs: tuple[int, ...], present: set[int], unpack: Mapping[int, int]) -> list[int]:
    """The ops that derive `needs` from `present`, in forward order. An unpack stands in for its value's producer.

    Fused ops that no extern replay reads go last, where they share a run with their readers.
    """
    found: dict[int, tuple[int, int]] = {}
    missing = [value for value in needs if value not in present]
    while missing:
        value = missing.pop()
        op = unpack.get(value, costs.producer[value])
        if op not in found:
            found[op] = costs.producer[value], op
            missing += [value for value in costs.inputs[op] if value not in present]
    early, late = [], []
    read_early: set[int] = set()
    for _, op in sorted(found.values(), reverse=True):
        if costs.fused[op] and read_early.isdisjoint(costs.outputs[op]):
            late.append(op)
        else:
            early.append(op)
            read_early.update(costs.inputs[op])
    return early[::-1] + late[::-1]
