"""Times a schedule with a clock for each of compute, the interconnect and the host link.

A collective or a copy starts once compute has launched it and its link is free. Compute stands still from its wait
until it ends. A collective with no wait of its own is waited for at once.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from recut.ir.graph import Graph, Work
from recut.ir.hardware import Hardware
from recut.partitioner.problem import Costs
from recut.partitioner.simulate import simulate
from recut.partitioner.stand_ins import AWAIT, ExpandedSchedule

COMPUTE, INTERCONNECT, HOST_LINK = "compute", "interconnect", "host link"


@dataclass
class Clocks:
    """One step, in nanoseconds from its start."""

    step_ns: int = 0
    serial_ns: int = 0  # what it would take if no collective overlapped anything, and no copy were ever waited for
    stalled_ns: int = 0  # the time that compute waits for the host link
    backward_ns: int = 0  # when backward begins
    busy: dict[str, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))  # by resource
    host_bytes: list[tuple[int, int]] = field(default_factory=list)  # each time that it changes, and its new value

    @property
    def hidden_ns(self) -> int:
        """The compute that runs under collectives."""
        return self.serial_ns + self.stalled_ns - self.step_ns

    def occupy(self, resource: str, duration_ns: int) -> int:
        """Queues work on a resource, and returns when it ends."""
        spans = self.busy[resource]
        start = max(self.step_ns, spans[-1][1] if spans else 0)
        if spans and spans[-1][1] == start:
            spans[-1] = spans[-1][0], start + duration_ns
        elif duration_ns:
            spans.append((start, start + duration_ns))
        return start + duration_ns


def run_clocks(expanded: ExpandedSchedule, costs: Costs, hardware: Hardware) -> Clocks:
    """The clocks of a schedule. `costs` are those of its graph."""
    graph, clocks, ends = expanded.graph, Clocks(), dict[int, int]()
    copies = {op: way.value for way in expanded.stand_ins if way.method.is_asynchronous for op in (way.store, way.load)}
    offloaded, on_host = set(copies.values()), 0
    passes = (expanded.forward, {*expanded.saves, *graph.outputs}), (expanded.steps, graph.backward_results())
    for steps, results in passes:
        clocks.backward_ns = clocks.step_ns
        for index, is_awaited, compute_ns in _transfers(graph, costs, steps, results, copies):
            clocks.step_ns = clocks.occupy(COMPUTE, compute_ns)
            clocks.serial_ns += compute_ns
            if index is None:
                continue
            op = graph.ops[index]
            if index in copies:
                size = costs.bytes[copies[index]]
                ends[copies[index]] = clocks.occupy(HOST_LINK, hardware.host_copy_ns(size))
                on_host += -size if copies[index] in op.outputs else size
                clocks.host_bytes.append((clocks.step_ns, on_host))
            elif op.target == AWAIT:
                idle_ns = max(0, ends[op.inputs[0]] - clocks.step_ns)
                clocks.step_ns += idle_ns
                clocks.stalled_ns += idle_ns if op.inputs[0] in offloaded else 0
            else:
                own_ns = costs.time_ns[index]
                ends.update(dict.fromkeys(op.outputs, end := clocks.occupy(INTERCONNECT, own_ns)))
                clocks.serial_ns += own_ns
                clocks.step_ns = clocks.step_ns + own_ns - int(own_ns * hardware.overlap_share) if is_awaited else end
    return clocks


def _transfers(
    graph: Graph, costs: Costs, steps: Sequence[int], results: Iterable[int], copies: Mapping[int, int]
) -> list[tuple[int | None, bool, int]]:
    """Each op that starts or waits for a transfer, with whether it has a wait, and the compute since the last.

    None stands for the end of the pass. `copies` gives the value of each op that offloads or reloads one.
    """
    found, live, awaited, offloaded = [], set(results), set[int](), set(copies.values())
    marks = [
        at
        for at, op in enumerate(steps)
        if op in copies or graph.ops[op].work is Work.TRANSPORT or graph.ops[op].target == AWAIT
    ]
    for start, stop in reversed(list(itertools.pairwise([-1, *marks, len(steps)]))):
        index = steps[stop] if stop < len(steps) else None
        stretch = steps[start + 1 : stop + 1]
        touched = live & costs.touched_by(stretch)  # no other value bears on its time
        run = simulate(costs, stretch, touched)
        op = None if index is None else graph.ops[index]
        is_collective = op is not None and op.work is Work.TRANSPORT
        own_ns = costs.time_ns[steps[stop]] if is_collective else 0
        found.append((index, op is not None and not awaited.isdisjoint(op.outputs), run.time_ns - own_ns))
        if op is not None and op.target != AWAIT:
            awaited.difference_update(op.outputs)
        elif op is not None and op.inputs[0] not in offloaded:  # that is a copy's wait, and not its collective's
            awaited.add(op.inputs[0])
        live -= touched
        live |= run.live_in
    return found[::-1]
