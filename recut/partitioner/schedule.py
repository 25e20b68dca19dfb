"""Turns a choice into a backward schedule: replay just before use, and only what backward reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import filterfalse
from typing import NamedTuple

from recut.partitioner.problem import Choice, Costs, Problem, Wrapper
from recut.partitioner.simulate import Simulation, simulate
from recut.partitioner.stand_ins import with_stores


class Candidate(NamedTuple):
    """A choice with its schedule, and the simulation of both passes."""

    choice: Choice  # its `saved` and `stored` hold only what backward reads
    steps: list[int]  # backward's ops, with the replays and loads between them
    starts: list[int]  # for each backward kernel, the position in `steps` at which its replays begin
    saved_bytes: int
    forward: Simulation
    backward: Simulation
    copy_bytes: int  # the copies of state among the saves
    hidden_ns: int = 0  # the replay time that should run under collectives

    @property
    def time_ns(self) -> int:
        return self.forward.time_ns + self.backward.time_ns - self.hidden_ns

    @property
    def peak_bytes(self) -> int:
        return max(self.forward.peak_bytes, self.backward.peak_bytes) + self.copy_bytes


def evaluate_choice(problem: Problem, choice: Choice) -> Candidate:
    """Schedules a choice and simulates both passes. A save that an exact value is replayed from is kept exactly."""
    costs = problem.costs
    steps, starts = schedule(problem, choice)
    if choice.stored and (spoiling := _feeding_exact(problem, steps)):
        return evaluate_choice(problem, choice._replace(stored=choice.stored - spoiling))
    stored = problem.stored_values(choice.stored)
    intact = stored.keys() if problem.donates_saves else choice.saved | problem.kept
    backward = simulate(costs, steps, problem.backward_results, intact=intact)
    last_forward = problem.forward[-1] if problem.forward else -1
    whole = frozenset([value for value in backward.live_in if 0 <= costs.producer[value] <= last_forward])
    used = [way for way in stored.values() if way.stand_in in backward.live_in]
    stand_ins = frozenset([way.stand_in for way in used])
    held = whole | stand_ins
    forward = simulate(
        costs, with_stores(problem.forward, used) if used else problem.forward, held | problem.forward_results
    )
    copied = sum([size for value, size in problem.copy_bytes.items() if value in backward.live_in])
    saved_bytes = copied + sum([costs.bytes[value] for value in held - problem.forward_results])
    choice = choice._replace(saved=whole.union([way.value for way in used]), stored=stand_ins)
    return Candidate(choice, steps, starts, saved_bytes, forward, backward, copied, _hidden_ns(problem, steps))


def _hidden_ns(problem: Problem, steps: list[int]) -> int:
    """An estimate of what `overlap.py` will do. It ignores the peak, and the replays past the next collective."""
    costs, count = problem.costs, len(problem.forward)
    hidden_ns = room_ns = 0
    for op in steps if costs.hides_ns else ():
        if costs.hides_ns[op]:
            room_ns = costs.hides_ns[op]
        elif op < count and not problem.once.isdisjoint(costs.outputs[op]):
            room_ns = 0
        elif room_ns and op < count and costs.extern[op]:
            hidden_ns += (covered := min(room_ns, costs.time_ns[op]))
            room_ns -= covered
    return hidden_ns - hidden_ns // 10  # so that a replay is nearly free, and is not made for nothing


def _feeding_exact(problem: Problem, steps: list[int]) -> set[int]:
    """The lossy stand-ins from which backward derives an exact value that it reads."""
    costs, lossy = problem.costs, {way.load: way.stand_in for way in problem.stand_ins if way.method.is_lossy}
    wanted: set[int] = set()
    found = set()
    for op in reversed(steps):
        feeds = not wanted.isdisjoint(costs.outputs[op])
        wanted.difference_update(costs.outputs[op])
        wanted.update(costs.inputs[op] if feeds else problem.exact.intersection(costs.inputs[op]))
        if feeds and op in lossy:
            found.add(lossy[op])
    return found


def schedule(problem: Problem, choice: Choice) -> tuple[list[int], list[int]]:
    """The backward ops with replays between them, and the position at which each kernel's replays begin."""
    costs, home, held = problem.costs, problem.home, choice.held
    evicted = defaultdict(list)
    for kernel, value in choice.evicted:
        evicted[kernel].append(value)
    present = set(problem.kept)
    present.update(choice.saved - problem.dropped)
    stored = [way for way in problem.stored_values(choice.stored).values() if way.value in present]
    loads = {way.value: way.load for way in stored}
    present.difference_update(loads)
    present.update([way.stand_in for way in stored])
    fleeting = problem.inlined.union(loads) if loads else problem.inlined
    waiting = {wrapper.marker: wrapper for wrapper in problem.wrappers or () if wrapper.marker in choice.wrapped}
    steps: list[int] = []
    starts = []
    for kernel, (ops, needs, segment) in enumerate(problem.backward):
        starts.append(len(steps))
        if kernel in evicted:
            present.difference_update(evicted[kernel])
        if waiting and (due := [marker for marker in needs if marker in waiting]):
            for marker in list(waiting) if choice.chained else due:
                steps += _wrapper_replay(problem, waiting.pop(marker), present, loads, choice.chained)
        if not present.issuperset(needs):
            replays = _replays_for(costs, needs, present, loads)
            steps += replays
            for op in replays:
                for value in costs.outputs[op]:
                    if value in held or (value not in fleeting and home[value] in (-1, segment)):
                        present.add(value)
        steps += ops
    return steps, starts


def _wrapper_replay(
    problem: Problem, wrapper: Wrapper, present: set[int], loads: Mapping[int, int], to_the_end: bool
) -> list[int]:
    """The ops that a wrapper runs again. What they leave joins `present`."""
    outputs, later = problem.costs.outputs, wrapper.later_ops
    repeats = any(value in problem.once and value not in present for op in later for value in outputs[op])
    if not to_the_end:
        later = (*later[: wrapper.collective_count if repeats else 0], later[-1])
    steps = []
    for op in (*wrapper.ops, *later):
        if present.isdisjoint(outputs[op]):
            steps.append(loads.get(outputs[op][0], op) if outputs[op] else op)
    present.update(wrapper.saves)
    if to_the_end:
        present.update(value for op in steps for value in outputs[op] if problem.home[value] < 0)
    return steps


def _replays_for(costs: Costs, needs: tuple[int, ...], present: set[int], loads: Mapping[int, int]) -> list[int]:
    """The ops that derive `needs` from `present`, in forward order. A load takes the place of its value's producer.

    Fused ops that no extern replay reads go last, where they share a run with their readers.
    """
    producer, inputs = costs.producer, costs.inputs
    found: dict[int, int] = {}  # each op, with the forward op in whose place it goes
    missing = [value for value in needs if value not in present]
    for value in missing:
        op = loads[value] if value in loads else producer[value]
        if op not in found:
            found[op] = producer[value]
            missing += filterfalse(present.__contains__, inputs[op])
    if len(found) == 1:
        return list(found)
    early, late = [], []
    read_early: set[int] = set()
    for _, op in sorted(zip(found.values(), found, strict=True), reverse=True):
        if costs.fused[op] and read_early.isdisjoint(costs.outputs[op]):
            late.append(op)
        else:
            early.append(op)
            read_early.update(inputs[op])
    return early[::-1] + late[::-1]
