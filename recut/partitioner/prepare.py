"""Prepares one graph for the search: binds sizes, marks regions, orders backward and lays out segments."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping

from recut.ir.graph import Graph, Owner, Pin, Work
from recut.ir.hardware import default_hardware
from recut.ir.sizes import evaluate
from recut.options import Compiler, Options
from recut.partitioner.analysis.regions import mark_regions
from recut.partitioner.analysis.replay_rules import replay_rules
from recut.partitioner.analysis.storable import exact_values, storable_values
from recut.partitioner.analysis.structure import find_structure
from recut.partitioner.order import order_backward
from recut.partitioner.problem import BackwardKernel, Costs, Problem, costs_of
from recut.partitioner.schedule import Candidate
from recut.partitioner.search.segments import (
    Segment,
    group_backward,
    number_recorded_segments,
    number_segments,
    split_into_segments,
)
from recut.partitioner.search.wrappers import wrappers_of
from recut.partitioner.stand_ins import add_stand_ins


class PreparedGraph:
    """A graph that has been analysed under one set of options and sizes.

    `problem` is what the search works on. It obeys the replay rules, and leaves every collective free to be replayed.
    """

    def __init__(self, graph: Graph, options: Options, sizes: Mapping[str, int] | None = None) -> None:
        self.graph, self.options = graph, options
        self.symbols = graph.bind(options.imbalance, sizes)
        self.hardware = options.hardware or default_hardware(graph.device)
        if options.compiler is Compiler.EAGER and graph.device != "cpu":
            self.hardware = self.hardware.launched_from_python()
        self.structure = find_structure(graph, options.structure)
        self.regions = mark_regions(graph, self.structure, options)
        self.rules = replay_rules(graph, self.structure, self.regions)
        self.exact = exact_values(graph, self.structure, self.rules, options)
        storable = storable_values(graph, self.rules, self.exact, options.save_methods)
        is_recorded = graph.blocks is not None
        self.with_stand_ins, stand_ins = add_stand_ins(graph, storable, options.compiler is Compiler.INDUCTOR)
        self.costs = costs = costs_of(self.with_stand_ins, self.symbols, self.hardware)
        count = len(self.structure.block)
        if graph.blocks is None:
            self.segment = number_segments(costs, self.structure.block)
        else:
            self.segment = number_recorded_segments(graph.blocks, count)

        self.transport = [index for index in range(count) if graph.ops[index].work is Work.TRANSPORT]
        self.payloads = frozenset(value for index in self.transport for value in costs.outputs[index])
        owners = [value.owner for value in graph.values]
        state = [value for value, owner in enumerate(owners) if owner is Owner.STATE]
        results = frozenset(graph.backward_results())
        backward = range(count, len(graph.ops))
        fixed = {index for index in backward if graph.ops[index].communicates or graph.ops[index].pin in _IN_ORDER}
        if is_recorded:  # autograd runs its nodes in an order of its own
            fixed.update(set(backward).difference(*(range(*block.backward) for block in graph.blocks or ())))
        ordered = order_backward(costs, backward, fixed, results, not options.recomputes)
        markers = None
        if graph.blocks is not None:
            markers = {value for block in graph.blocks for value in costs.outputs[block.start][:1]}
        kernels, home = group_backward(costs, self.segment, ordered, graph.outputs, set(state), markers)
        kept = frozenset(self.rules.kept).union(value for value, op in enumerate(costs.producer) if op < 0)
        self.problem = Problem(
            costs=costs,
            forward=tuple(range(count)),
            backward=kernels,
            kept=kept,
            dropped=frozenset(self.rules.dropped),
            forward_results=frozenset(graph.outputs),
            backward_results=results,
            home=home,
            inlined=_inlined(costs, count, kernels, kept),
            once=self.payloads,
            copy_bytes={value: graph.block_bytes(evaluate(graph.values[value].bytes, self.symbols)) for value in state},
            stand_ins=stand_ins,
            exact=frozenset(self.exact),
            donates_saves=graph.donates_saves and not options.recomputes,
            pinned=kept,
            wrappers=wrappers_of(graph, self.rules) if is_recorded and options.budget is not None else None,
        )
        self._output_bytes = sum(costs.bytes[value] for value in set(graph.outputs))
        self._gradient_bytes = sum(costs.bytes[value] for value in set(graph.gradients))

    def peak_bytes(self, candidate: Candidate) -> int:
        """A candidate's peak, with the other microbatches in flight."""
        return candidate.peak_bytes + self.others_bytes(candidate.saved_bytes)

    def others_bytes(self, saved_bytes: int) -> int:
        """Other microbatches in flight hold their saves and outputs too, and earlier gradients."""
        others = self.options.in_flight - 1
        return others * (saved_bytes + self._output_bytes) + self._gradient_bytes if others else 0

    @functools.cached_property
    def segment_ns(self) -> list[int]:
        """The time of each segment's forward, leaving out the memory traffic of its fused ops."""
        by_segment = itertools.groupby(range(len(self.segment)), self.segment.__getitem__)
        times = {number: sum(self.costs.time_ns[op] for op in ops) for number, ops in by_segment}
        return [times.get(number, 0) for number in range(max(times, default=-1) + 1)]

    def keeping(self, values: frozenset[int]) -> Problem:
        """The problem in which these values are never replayed, unless a region drops them."""
        problem, outputs = self.problem, self.costs.outputs
        always = [wrapper for wrapper in problem.wrappers or () if wrapper.must_wrap]
        replayed = {value for wrapper in always for op in (*wrapper.ops, *wrapper.later_ops) for value in outputs[op]}
        return dataclasses.replace(problem, kept=problem.kept | (values - problem.dropped - replayed))

    def agreeing(self, transport: Collection[int]) -> Problem:
        """The problem that replays just these collectives, unless pinned, each once, as its segment's window opens.

        That order depends on no size, so ranks with different shapes arrive at the same one.
        """
        problem = self.problem
        replayed = [value for rank in sorted(transport) for value in self.costs.outputs[self.transport[rank]]]
        replayed = [value for value in replayed if value not in problem.kept]
        kernels = list(problem.backward)
        for value in reversed(replayed):
            segment = self.segment[self.costs.producer[value]]
            at = next((at for at, kernel in enumerate(kernels) if kernel.segment <= segment), len(kernels) - 1)
            kernels[at] = kernels[at]._replace(needs=(value, *kernels[at].needs))
        return dataclasses.replace(
            problem,
            backward=tuple(kernels),
            kept=problem.kept | self.payloads.difference(replayed),
            dropped=(problem.dropped - self.payloads).union(replayed),
        )

    def segments_of(self, problem: Problem) -> list[Segment]:
        """A problem's chain of segments. The problems that `keeping` gives are all split as one."""
        if problem.kept >= self.problem.kept and dataclasses.replace(problem, kept=self.problem.kept) == self.problem:
            return [segment.keeping(problem.kept) for segment in self._segments]
        return split_into_segments(problem, self.segment, self.spanning())

    @functools.cached_property
    def _segments(self) -> list[Segment]:
        return split_into_segments(self.problem, self.segment, self.spanning())

    def spanning(self) -> frozenset[int]:
        """The values of the regions that span several segments, as a chunk does."""
        wide = (region for region in self.regions if self.segment[region.ops[0]] != self.segment[region.ops[-1]])
        return frozenset(value for region in wide for op in region.ops for value in self.costs.outputs[op])


_IN_ORDER = (Pin.EFFECT, Pin.RANDOM)


def _inlined(costs: Costs, count: int, kernels: tuple[BackwardKernel, ...], kept: frozenset[int]) -> frozenset[int]:
    """Fused values whose large inputs backward holds anyway, for as long as it reads the value itself."""
    until = {value: at for at, kernel in enumerate(kernels) for value in kernel.needs}
    inlined = set()
    for op in range(count):
        if costs.fused[op] and len(costs.outputs[op]) == 1 and (value := costs.outputs[op][0]) not in kept:
            large = (read for read in costs.inputs[op] if 8 * costs.bytes[read] > costs.bytes[value])
            derivable_until = min((until.get(read, -1) for read in large), default=len(kernels))
            if derivable_until >= until.get(value, 0):
                inlined.add(value)
                until[value] = derivable_until
    return frozenset(inlined)
