"""Follows a dump's schedule through forward and backward: the bytes at each kernel, and what is live at the peak."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from recut.dumps.dump import Dump
from recut.ir.graph import Graph
from recut.partitioner.clocks import Clocks, run_clocks
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import live_before, simulate
from recut.partitioner.stand_ins import expand_schedule


class KernelMemory(NamedTuple):
    """The bytes that are held during one kernel."""

    op: int  # its first op
    backward: bool
    replays: bool  # it runs a forward op in backward
    bytes: int


@dataclass(frozen=True)
class Timeline:
    """The memory of a plan, kernel by kernel."""

    graph: Graph  # the dump's, with the plan's alternatives and stand-ins
    moments: list[KernelMemory]
    step_ns: int
    at_peak: dict[int, str]  # the values that the peak's kernel finds or writes, each with what it is there as
    overwritten: frozenset[int] = frozenset()  # those of them whose storage one of its results takes
    clocks: Clocks = field(default_factory=Clocks)


def timeline_of(dump: Dump) -> Timeline:
    """The timeline of a dump's own plan."""
    plan = dump.plan
    graph, forward, backward_steps, saves, _ = expanded = expand_schedule(dump.graph, plan.schedule)
    costs = costs_of(graph, dict(plan.sizes), dump.hardware)
    passes = [
        (forward, [*saves, *graph.outputs]),
        (backward_steps, list(graph.backward_results())),
    ]
    kernels: list[tuple[bool, int, int, int]] = []  # the pass, the kernel's span in it, and its bytes
    step_ns = 0
    for backward, (steps, results) in zip((False, True), passes, strict=True):
        held: list[tuple[int, int]] = []
        step_ns += simulate(costs, steps, results, held).time_ns
        ends = [len(steps), *(start for start, _ in held)]
        for (start, size), end in reversed(list(zip(held, ends, strict=False))):
            reused = (value for at, value in plan.schedule.overwrites if backward and start <= at < end)
            kernels.append((backward, start, end, size - sum(costs.bytes[value] for value in reused)))
    if not kernels:
        return Timeline(graph, [], 0, {})

    clocks = run_clocks(expanded, costs, dump.hardware)
    step_ns = clocks.step_ns if plan.schedule.waits else step_ns
    backward, start, end, highest = max(kernels, key=lambda kernel: (kernel[3], kernel[0]))
    steps, results = passes[1 if backward else 0]
    live = live_before(costs, steps[start:], results) | live_before(costs, steps[end:], results)
    live.update(value for op in steps[start:end] if not costs.fused[op] for value in costs.outputs[op])
    replayed = {value for op in steps[:end] if backward and not graph.ops[op].backward for value in costs.outputs[op]}
    roles = dict.fromkeys(saves, "saved") | dict.fromkeys(replayed, "replayed")
    roles |= dict.fromkeys(graph.outputs, "output") | dict.fromkeys(graph.gradients, "gradient")
    at_peak = {value: roles.get(value, "working") for value in sorted(live) if costs.bytes[value]}
    overwritten = frozenset(value for at, value in plan.schedule.overwrites if backward and start <= at < end)

    throughout = plan.peak_bytes - highest  # copies of state and other microbatches, which no kernel frees
    moments = []
    for backward, start, end, size in kernels:
        ops = passes[1 if backward else 0][0][start:end]
        replays = backward and not all(graph.ops[op].backward for op in ops)
        moments.append(KernelMemory(ops[0], backward, replays, size + throughout))
    return Timeline(graph, moments, step_ns, at_peak, overwritten, clocks)
