"""Prepares one graph for the search: binds sizes, marks regions, orders backward and lays out segments."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from recut.options import Compiler, Options
from recut.partitioner.exact import settle_packing
from recut.partitioner.graph import Graph, Owner, Pin, Work
from recut.partitioner.hardware import default_hardware
from recut.partitioner.order import order_backward
from recut.partitioner.packing import add_packs
from recut.partitioner.problem import Costs, Problem, Stop, price
from recut.partitioner.regions import mark_regions, settle_rules
from recut.partitioner.schedule import Outcome
from recut.partitioner.segments import lay_out, number_segments
from recut.partitioner.sizes import evaluate
from recut.partitioner.structure import discover


class Step:
    """A graph under one set of options and sizes. `problem` obeys the rules, and leaves transport free."""

    def __init__(self, graph: Graph, options: Options, sizes: Mapping[str, int] | None = None) -> None:
        self.graph, self.options = graph, options
        self.symbols = graph.bind(options.imbalance, sizes)
        self.hardware = options.hardware or default_hardware(graph.device)
        self.structure = discover(graph, options.structure)
        self.regions = mark_regions(graph, self.structure, options)
        self.rules = settle_rules(graph, self.structure, self.regions)
        packable, self.exact = settle_packing(graph, self.structure, self.rules, options)
        self.with_packs, packs = add_packs(graph, packable, options.compiler is Compiler.INDUCTOR)
        self.costs = costs = price(self.with_packs, self.symbols, self.hardware)
        self.segment = number_segments(costs, self.structure.block)

        count = len(self.segment)
        self.transport = [index for index in range(count) if graph.ops[index].work is Work.TRANSPORT]
        self.payloads = frozenset(value for index in self.transport for value in costs.outputs[index])
        owners = [value.owner for value in graph.values]
        state = [value for value, owner in enumerate(owners) if owner is Owner.STATE]
        results = frozenset(graph.backward_results())
        backward = range(count, len(graph.ops))
        fixed = {i for i in backward if graph.ops[i].work is Work.TRANSPORT or graph.ops[i].pin in _IN_ORDER}
        ordered = order_backward(costs, backward, fixed, results, may_hold_more=not options.recomputes)
        stops, home = lay_out(costs, self.segment, ordered, graph.outputs, set(state))
        kept = frozenset(self.rules.kept).union(value for value, op in enumerate(costs.producer) if op < 0)
        self.problem = Problem(
            costs=costs,
            forward=tuple(range(count)),
            stops=stops,
            kept=kept,
            dropped=frozenset(self.rules.dropped),
            forward_results=frozenset(graph.outputs),
            backward_results=results,
            home=home,
            inlined=_inlined(costs, count, stops, kept),
            once=self.payloads,
            copy_bytes={value: graph.block_bytes(evaluate(graph.values[value].bytes, self.symbols)) for value in state},
            packs=packs,
            exact=frozenset(self.exact),
            donates_saves=graph.donates_saves and not options.recomputes,
        )
        self._output_bytes = sum(costs.bytes[value] for value in set(graph.outputs))
        self._gradient_bytes = sum(costs.bytes[value] for value in set(graph.gradients))

    def peak_bytes(self, outcome: Outcome) -> int:
        """With several microbatches, the others' saves and outputs are held too, and so are earlier gradients."""
        others = self.options.in_flight - 1
        held = others * (outcome.saved_bytes + self._output_bytes) + self._gradient_bytes if others else 0
        return outcome.peak_bytes + held

    def keeping(self, values: frozenset[int]) -> Problem:
        """The problem in which these values are never replayed, unless a region drops them."""
        return dataclasses.replace(self.problem, kept=self.problem.kept | (values - self.problem.dropped))

    def agreeing(self, transport: frozenset[int]) -> Problem:
        """The problem that replays just these collectives, unless pinned, each once, as its segment's window opens.

        That order depends on no size, so ranks with different shapes arrive at the same one.
        """
        problem = self.problem
        replayed = [value for rank in sorted(transport) for value in self.costs.outputs[self.transport[rank]]]
        replayed = [value for value in replayed if value not in problem.kept]
        stops = list(problem.stops)
        for value in reversed(replayed):
            segment = self.segment[self.costs.producer[value]]
            at = next((at for at, stop in enumerate(stops) if stop.segment <= segment), len(stops) - 1)
            stops[at] = stops[at]._replace(needs=(value, *stops[at].needs))
        return dataclasses.replace(
            problem,
            stops=tuple(stops),
            kept=problem.kept | self.payloads.difference(replayed),
            dropped=(problem.dropped - self.payloads).union(replayed),
        )

    def spanning(self) -> frozenset[int]:
        """The values of regions that span segments."""
        wide = (region for region in self.regions if self.segment[region.ops[0]] != self.segment[region.ops[-1]])
        return frozenset(value for region in wide for op in region.ops for value in self.costs.outputs[op])


_IN_ORDER = (Pin.EFFECT, Pin.RANDOM)


def _inlined(costs: Costs, count: int, stops: tuple[Stop, ...], kept: frozenset[int]) -> frozenset[int]:
    """Fused values whose large inputs backward holds anyway, for as long as it reads the value itself."""
    until = {value: at for at, stop in enumerate(stops) for value in stop.needs}
    inlined = set()
    for op in range(count):
        if costs.fused[op] and len(costs.outputs[op]) == 1 and (value := costs.outputs[op][0]) not in kept:
            large = (read for read in costs.inputs[op] if 8 * costs.bytes[read] > costs.bytes[value])
            derivable_until = min((until.get(read, -1) for read in large), default=len(stops))
            if derivable_until >= until.get(value, 0):
                inlined.add(value)
                until[value] = derivable_until
    return frozenset(inlined)
