"""Settles which saves may be packed, and which values backward must have exactly."""

from __future__ import annotations

import re
from collections.abc import Iterator

from recut.options import Options
from recut.partitioner.blocks import enclosing, named_calls
from recut.partitioner.graph import Graph, Part, Pin, Work
from recut.partitioner.regions import Rules
from recut.partitioner.structure import Structure

_PRODUCTS = (Work.MATMUL, Work.GROUPED_MATMUL, Work.UNKNOWN)
_STATISTIC = re.compile(r"::(mean|var|std|var_mean|norm|linalg_vector_norm|amax|logsumexp|prepare_softmax_online)$")
_READS_LOGITS = re.compile(r"softmax|::(amax|logsumexp)$")


def settle_packing(
    graph: Graph, structure: Structure, rules: Rules, options: Options
) -> tuple[list[int], dict[int, str]]:
    """The values that may be packed, and the exact ones with their reasons. No exact one derives from an unpack."""
    if options.save_format is None:
        return [], {}
    forward = graph.ops[: len(structure.part)]
    opted_in = enclosing(graph.calls, named_calls(graph.calls, options.save_packed, "save_packed"))
    opted_out = enclosing(graph.calls, named_calls(graph.calls, options.save_exact, "save_exact"))
    exact: dict[int, str] = {}
    weights = _weights(graph, len(forward))
    for index, values, reason in _sensitive(graph, structure, weights):
        if opted_in[forward[index].call] < 0:
            exact.update({value: reason for value in values if value not in exact})
    for op in forward:
        if opted_out[op.call] >= 0:
            exact.update(dict.fromkeys(op.inputs + op.outputs, "part of a module that save_exact names"))
    entering = {value for op in forward if opted_in[op.call] >= 0 for value in op.inputs}
    exact.update({value: "a region's boundary" for value in rules.boundary if value not in entering})

    activations = graph.downstream(weights) - weights  # unlike a mask, or a weight's cast
    settled = {*exact, *rules.dropped, *graph.outputs}
    drawn = {value for op in forward if op.pin is Pin.RANDOM and op.work is not Work.ATTENTION for value in op.outputs}
    produced = (value for op in forward for value in op.outputs if graph.values[value].packable)
    return sorted(activations.intersection(produced) - settled - drawn), exact


def _sensitive(graph: Graph, structure: Structure, weights: set[int]) -> Iterator[tuple[int, tuple[int, ...], str]]:
    """Each op that needs values exactly, with those values and the reason."""
    count, producers = len(structure.part), graph.producers()
    statistics: set[int] = set()
    for index, op in enumerate(graph.ops[:count]):
        if structure.part[index] is Part.ROUTER or op.pin is Pin.ROUTE:
            yield index, op.inputs + op.outputs, "a route, or a router's input or logits"
        computed = [value for value in op.inputs if producers[value] >= 0]
        derived = op.work is Work.ELEMENTWISE and computed and statistics.issuperset(computed)
        statistics.update(op.outputs if derived or _STATISTIC.search(op.target) else op.outputs[1:])
        yield index, tuple(statistics.intersection(op.outputs)), "a normalisation statistic or log-sum-exp"
        if _READS_LOGITS.search(op.target):  # an exponential magnifies their error, and a mask would swamp a block
            yield index, op.inputs, "a softmax's logits"
        crossing = (v for v in computed if structure.block[producers[v]] != structure.block[index] >= 0)
        yield index, tuple(crossing), "a block's boundary"

    projected: set[int] = set()
    for index in reversed(range(count)):
        op = graph.ops[index]
        if projected.isdisjoint(op.outputs):
            yield index, op.outputs, "part of the loss"
        if not projected.isdisjoint(op.outputs) or (op.work in _PRODUCTS and not weights.isdisjoint(op.inputs)):
            projected.update(op.inputs)


def _weights(graph: Graph, count: int) -> set[int]:
    """Parameters, and what derives from nothing else, such as their casts."""
    weights = graph.weights()
    for op in graph.ops[:count]:
        if op.inputs and weights.issuperset(op.inputs):
            weights.update(op.outputs)
    return weights
