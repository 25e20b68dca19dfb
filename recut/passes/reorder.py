"""Delays forward's fused ops to the runs where they move the fewest bytes. The planner orders backward."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence

from torch import fx

from recut.ir.graph import Pin, Work
from recut.ir.hardware import FALLBACK
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.partitioner.placement import gather_fused
from recut.partitioner.problem import costs_of
from recut.passes.lower import Lowered


def reorder_forward(lowered: Lowered) -> Lowered:
    """The same step with forward in a better order, in the planner's graph and among the joint graph's nodes alike."""
    graph = lowered.graph
    forward = [index for index, op in enumerate(graph.ops) if not op.backward]
    alone = dataclasses.replace(graph, ops=graph.ops[: len(forward)])
    costs = costs_of(alone, graph.bind(1.0), FALLBACK)  # only its sizes are read
    order = gather_fused(costs, forward, _zones(lowered), set(graph.outputs), may_hoist=False, may_hold_more=False)
    nodes = _follow(lowered.forward, [lowered.op_nodes[index] for index in order])
    position = {node: at for at, node in enumerate(nodes)}
    # The planner's graph does not show that an op may take a size from a tensor that it never reads.
    if any(position.get(source, -1) > position[node] for node in nodes for source in node.all_input_nodes):
        return lowered
    order += range(len(forward), len(graph.ops))
    graph = dataclasses.replace(graph, ops=tuple(graph.ops[index] for index in order))
    return dataclasses.replace(lowered, graph=graph, forward=nodes, op_nodes=[lowered.op_nodes[at] for at in order])


def _zones(lowered: Lowered) -> dict[int, object]:
    """No op leaves its block or its checkpoint, or passes a collective, an effect or a route taken from a tuple."""
    calls = lowered.graph.calls
    block = enclosing(calls, find_blocks(calls))
    zones: dict[int, object] = {}
    for index, (op, node) in enumerate(zip(lowered.graph.ops, lowered.op_nodes, strict=True)):
        is_fixed = op.pin is Pin.EFFECT or op.work is Work.TRANSPORT or node.target is operator.getitem
        zones[index] = index if is_fixed else (block[op.call], op.checkpoint)
    return zones


def _follow(nodes: Sequence[fx.Node], op_nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """`nodes` with its ops in the order of `op_nodes`. Any other node stays, unless what it views is delayed."""
    rank = {node: at for at, node in enumerate(op_nodes)}
    ranks = [rank.get(node, len(rank)) for node in nodes]
    lowest_from_here = list(itertools.accumulate(reversed(ranks), min))[::-1]
    last_unmoved = -1
    for node, lowest in zip(nodes, lowest_from_here, strict=True):
        if node not in rank:
            rank[node] = max([last_unmoved, *(rank.get(source, -1) for source in node.all_input_nodes)])
        elif rank[node] == lowest:
            last_unmoved = lowest
    return sorted(nodes, key=rank.__getitem__)
