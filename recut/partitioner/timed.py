"""A schedule with the simulation of its memory and its time."""

from __future__ import annotations

import dataclasses
import functools

from recut.ir.plan import Schedule
from recut.options import Compiler
from recut.partitioner.clocks import Clocks, run_clocks
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.problem import costs_of
from recut.partitioner.schedule import Candidate
from recut.partitioner.simulate import simulate
from recut.partitioner.stand_ins import expand_schedule


def schedule_of(prepared: PreparedGraph, candidate: Candidate) -> Schedule:
    """A candidate's schedule, by positions in the prepared graph."""
    problem, choice = prepared.problem, candidate.choice
    steps, loads = list[int](), []
    for index in candidate.steps:
        if index < len(prepared.graph.ops):
            steps.append(index)
        else:
            loads.append((len(steps), prepared.costs.outputs[index][0]))
    blocks = enumerate(prepared.graph.blocks or ())
    copies = [value for value in problem.copy_bytes if value in candidate.backward.live_in]
    return Schedule(
        saves=tuple(sorted([*choice.saved, *copies])),
        steps=tuple(steps),
        stored=tuple((value, way.method.name) for value, way in problem.stored_values(sorted(choice.stored)).items()),
        loads=tuple(loads),
        fused=prepared.options.compiler is Compiler.INDUCTOR,
        wrapped=tuple(at for at, block in blocks if not choice.wrapped.isdisjoint(prepared.costs.outputs[block.start])),
        chained=choice.chained,
    )


class TimedSchedule:
    """A schedule of a prepared graph. It gets the overwrites that its simulation finds."""

    def __init__(self, prepared: PreparedGraph, schedule: Schedule) -> None:
        problem, stored = prepared.problem, {value for value, _ in schedule.stored}
        self.prepared, self.expanded = prepared, expand_schedule(prepared.graph, schedule)
        is_plain = not (schedule.stored or schedule.waits or problem.stand_ins)
        known, whole = None if problem.stand_ins else prepared.costs, self.expanded.graph
        self.costs = prepared.costs if is_plain else costs_of(whole, prepared.symbols, prepared.hardware, known)
        self.intact = stored if problem.donates_saves else problem.kept.union(schedule.saves)
        self.held = frozenset(self.expanded.saves).difference(problem.copy_bytes)
        self.forward = simulate(self.costs, self.expanded.forward, self.held | problem.forward_results)
        self.backward = simulate(self.costs, self.expanded.steps, problem.backward_results, intact=self.intact)
        self.schedule = dataclasses.replace(schedule, overwrites=self.backward.overwrites)
        self.copy_bytes = sum(problem.copy_bytes.get(value, 0) for value in schedule.saves)
        self.saved_bytes = self.copy_bytes + sum(
            self.costs.bytes[value] for value in self.held - problem.forward_results
        )
        self.own_peak_bytes = max(self.forward.peak_bytes, self.backward.peak_bytes) + self.copy_bytes
        self.peak_bytes = self.own_peak_bytes + prepared.others_bytes(self.saved_bytes)

    @functools.cached_property
    def clocks(self) -> Clocks:
        return run_clocks(self.expanded, self.costs, self.prepared.hardware)

    @property
    def time_ns(self) -> int:
        return self.clocks.step_ns if self.schedule.waits else self.forward.time_ns + self.backward.time_ns

    @property
    def host_bytes(self) -> int:
        """The offloaded saves of all microbatches in flight."""
        own = sum(self.costs.bytes[value] for value, _, _ in self.schedule.offloads)
        return own * self.prepared.options.in_flight


def timed_candidate(prepared: PreparedGraph, candidate: Candidate) -> TimedSchedule:
    """A candidate as it is, with nothing offloaded or overlapped."""
    return TimedSchedule(prepared, schedule_of(prepared, candidate))
