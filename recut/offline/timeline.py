"""Follows a dump's schedule through forward and backward: its time, and its memory at each kernel."""

from __future__ import annotations

from dataclasses import dataclass

from recut.dumps.dump import Dump
from recut.ir.graph import Graph
from recut.partitioner.clocks import Clocks, run_clocks
from recut.partitioner.peak import PeakAccount, explain_peak
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import simulate
from recut.partitioner.stand_ins import expand_schedule


@dataclass(frozen=True)
class Timeline:
    """The time and the memory of a plan."""

    graph: Graph  # the dump's, with the plan's alternatives and stand-ins
    step_ns: int
    clocks: Clocks
    peak: PeakAccount


def timeline_of(dump: Dump) -> Timeline:
    """The timeline of a dump's own plan."""
    plan, symbols = dump.plan, dict(dump.plan.sizes)
    graph, forward, backward, saves, _ = expanded = expand_schedule(dump.graph, plan.schedule)
    costs = costs_of(graph, symbols, dump.hardware)
    clocks = run_clocks(expanded, costs, dump.hardware)
    passes = ((forward, [*saves, *graph.outputs]), (backward, graph.backward_results()))
    step_ns = clocks.step_ns if plan.schedule.waits else sum(simulate(costs, *each).time_ns for each in passes)
    return Timeline(graph, step_ns, clocks, explain_peak(expanded, plan.schedule, costs, symbols, plan.peak_bytes))
