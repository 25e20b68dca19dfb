"""Turns a choice into a backward schedule: replay just before use, and only what backward reads."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from recut.partitioner.liveness import Trace, simulate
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
    """Schedules a choice and simulates both passes."""
    costs = problem.costs
    steps, starts = schedule(problem, choice)
    backward = simulate(costs, steps, problem.backward_results)
    last_forward = problem.forward[-1] if problem.forward else -1
    saved = frozenset([value for value in backward.live_in if 0 <= costs.producer[value] <= last_forward])
    forward = simulate(costs, problem.forward, saved | problem.forward_results)
    copied = sum([size for value, size in problem.copy_bytes.items() if value in backward.live_in])
    saved_bytes = copied + sum([costs.bytes[value] for value in saved - problem.forward_results])
    return Outcome(Choice(saved, choice.held, choice.evicted), steps, starts, saved_bytes, forward, backward, copied)


def schedule(problem: Problem, choice: Choice) -> tuple[list[int], list[int]]:
    """The backward ops with replays between them, and the position at which each stop's replays begin."""
    costs, home, inlined, held = problem.costs, problem.home, problem.inlined, choice.held
    evicted = defaultdict(list)
    for stop, value in choice.evicted:
        evicted[stop].append(value)
    present = set(problem.kept)
    present.update(choice.saved - problem.dropped)
    steps: list[int] = []
    starts = []
    for stop, (ops, needs, segment) in enumerate(problem.stops):
        starts.append(len(steps))
        if stop in evicted:
            present.difference_update(evicted[stop])
        if not present.issuperset(needs):
            replays = replays_for(costs, needs, present)
            steps += replays
            for op in replays:
                for value in costs.outputs[op]:
                    if value in held or (value not in inlined and home[value] in (-1, segment)):
                        present.add(value)
        steps += ops
    return steps, starts


def replays_for(costs: Costs, needs: tuple[int, ...], present: set[int] | frozenset[int]) -> list[int]:
    """The ops that derive `needs` from `present`, in forward order.

    Fused ops that no extern replay reads go last, where they share a run with their readers.
    """
    found: set[int] = set()
    missing = [value for value in needs if value not in present]
    while missing:
        op = costs.producer[missing.pop()]
        if op not in found:
            found.add(op)
            missing += [value for value in costs.inputs[op] if value not in present]
    early, late = [], []
    read_early: set[int] = set()
    for op in sorted(found, reverse=True):
        if costs.fused[op] and read_early.isdisjoint(costs.outputs[op]):
            late.append(op)
        else:
            early.append(op)
            read_early.update(costs.inputs[op])
    return early[::-1] + late[::-1]
