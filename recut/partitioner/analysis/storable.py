"""Finds the values that a save method may keep, and those that backward must have exactly."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from recut.ir.graph import MAY_APPLY_WEIGHTS, PRODUCTS, BlockPart, Graph, Pin, Work
from recut.options import Options
from recut.partitioner.analysis.blocks import enclosing, named_calls
from recut.partitioner.analysis.replay_rules import ReplayRules
from recut.partitioner.analysis.structure import Structure
from recut.save_methods.base import SaveMethod
from recut.save_methods.exactness import makes_statistic, reads_logits


def exact_values(graph: Graph, structure: Structure, rules: ReplayRules, options: Options) -> dict[int, str]:
    """The values that backward must not derive from a lossy stand-in, each with the reason."""
    if not any(method.is_lossy for method in options.save_methods):
        return {}
    forward = graph.ops[: len(structure.part)]
    opted_in = enclosing(graph.calls, named_calls(graph.calls, options.save_packed, "save_packed"))
    opted_out = enclosing(graph.calls, named_calls(graph.calls, options.save_exact, "save_exact"))
    exact: dict[int, str] = {}
    for index, values, reason in _sensitive(graph, structure, _weights(graph)):
        if opted_in[forward[index].call] < 0:
            exact.update({value: reason for value in values if value not in exact})
    for op in forward:
        if opted_out[op.call] >= 0:
            exact.update(dict.fromkeys(op.inputs + op.outputs, "part of a module that save_exact names"))
    entering = {value for op in forward if opted_in[op.call] >= 0 for value in op.inputs}
    return exact | {value: "a region's boundary" for value in rules.boundary if value not in entering}


def storable_values(
    graph: Graph, rules: ReplayRules, exact: Collection[int], methods: Sequence[SaveMethod]
) -> list[tuple[int, SaveMethod]]:
    """Each value that may be kept as a stand-in, in ascending order, once for each save method that may keep it."""
    if not methods:
        return []
    forward, weights = [op for op in graph.ops if not op.backward], _weights(graph)
    savable = {value for op in forward for value in op.outputs}.difference(rules.dropped, graph.outputs)
    if graph.blocks is not None:  # a wrapper can store only the one result of a call that it could keep
        compiled = (
            op for block in graph.blocks if block.is_compiled for op in forward[block.start : block.replay_stop]
        )
        single = {op.outputs[0] for op in forward if len(op.outputs) == 1 and op.work in PRODUCTS}
        keepable = single.intersection(value for block in graph.blocks for value in block.keepable)
        savable &= keepable.union(value for op in compiled for value in op.outputs)
    drawn = {value for op in forward if op.pin is Pin.RANDOM and op.work is not Work.ATTENTION for value in op.outputs}
    activations = graph.downstream(weights) - weights  # unlike a mask, or a weight's cast
    tolerant = activations.difference(exact, drawn)
    pairs = ((value, method) for value in sorted(savable) for method in methods if method.suits(graph.values[value]))
    return [(value, method) for value, method in pairs if value in tolerant or not method.is_lossy]


def _sensitive(graph: Graph, structure: Structure, weights: set[int]) -> Iterator[tuple[int, tuple[int, ...], str]]:
    """Each op that needs values exactly, with those values and the reason."""
    count, producers = len(structure.part), graph.producers()
    statistics: set[int] = set()
    for index, op in enumerate(graph.ops[:count]):
        if structure.part[index] is BlockPart.ROUTER or op.pin is Pin.ROUTE:
            yield index, op.inputs + op.outputs, "a route, or a router's input or logits"
        computed = [value for value in op.inputs if producers[value] >= 0]
        derived = op.work is Work.ELEMENTWISE and computed and statistics.issuperset(computed)
        statistics.update(op.outputs if derived or makes_statistic(op.target) else op.outputs[1:])
        yield index, tuple(statistics.intersection(op.outputs)), "a normalisation statistic or log-sum-exp"
        if reads_logits(op.target):
            yield index, op.inputs, "a softmax's logits"
        crossing = (v for v in computed if structure.block[producers[v]] != structure.block[index] >= 0)
        yield index, tuple(crossing), "a block's boundary"

    projected: set[int] = set()
    for index in reversed(range(count)):
        op = graph.ops[index]
        if projected.isdisjoint(op.outputs):
            yield index, op.outputs, "part of the loss"
        if not projected.isdisjoint(op.outputs) or (op.work in MAY_APPLY_WEIGHTS and not weights.isdisjoint(op.inputs)):
            projected.update(op.inputs)


def _weights(graph: Graph) -> set[int]:
    """Parameters, and what derives from nothing else, such as their casts."""
    weights = graph.weights()
    for op in graph.ops:
        if not op.backward and op.inputs and weights.issuperset(op.inputs):
            weights.update(op.outputs)
    return weights
