"""Finds each forward op's block and part: attention, router, dispatch, experts, combine or unpermute.

Blocks come from module paths. Parts come from dataflow, so they do not depend on where a model draws its module
boundaries; names are the fallback for attention and experts that dataflow cannot show.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from recut.ir.graph import MAY_APPLY_WEIGHTS, BlockPart, Graph, Owner, Pin, Work
from recut.options import Names
from recut.partitioner.analysis.blocks import enclosing, find_blocks, is_named_attention, named_calls

_SEEDS = ("prims::inductor_seed", "prims::inductor_seeds")
_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax", "aten::exp", "aten::exp2", "prims::prepare_softmax_online")
_EXPERTS_NAME = re.compile(r"(^|\.)(?!shared)\w*experts(\.\w+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Structure:
    """Where each forward op lies in the model."""

    blocks: tuple[int, ...]  # the module calls that are blocks
    block: tuple[int, ...]  # by op: a position in `blocks`, or -1
    part: tuple[BlockPart, ...]  # by op


def find_structure(graph: Graph, names: Names) -> Structure:
    """The structure of a graph; what `names` gives is taken instead of discovered."""
    blocks = find_blocks(graph.calls, names.blocks)
    flow = _Dataflow(graph, blocks)
    part = [BlockPart.OTHER] * len(flow.ops)

    router = flow.within(named_calls(graph.calls, names.router, "router")) if names.router else _routers(flow)
    if names.attention:
        attention = flow.within(named_calls(graph.calls, names.attention, "attention"))
    else:
        attention = _attention(flow)
    for index in router:
        part[index] = BlockPart.ROUTER
    for index, found in _routed_parts(flow, router, set(attention), names).items():
        part[index] = found
    for index in attention:
        part[index] = BlockPart.ATTENTION
    return Structure(tuple(blocks), tuple(flow.block), tuple(part))


class _Dataflow:
    """The forward ops, with the lookups that discovery needs."""

    def __init__(self, graph: Graph, blocks: list[int]) -> None:
        self.graph = graph
        self.ops = [op for op in graph.ops if not op.backward]
        self.producer = graph.producers()
        self.readers = graph.forward_readers()
        self.blocks = blocks
        position = {call: index for index, call in enumerate(blocks)}
        owners = enclosing(graph.calls, blocks)
        self.block = [position.get(owners[op.call], -1) for op in self.ops]
        # A weight stays one through casts and gathers; an activation is any other float that the inputs reach.
        floats = {index for index, value in enumerate(graph.values) if value.is_float}
        self.weights = graph.weights()
        self.activations = {value for value in floats if graph.values[value].owner is Owner.INPUT}
        given = set(range(len(graph.values))) - floats  # token ids and positions, unlike routes
        for op in self.ops:
            weighted = not self.weights.isdisjoint(op.inputs)
            embeds = weighted and any(value in given and "int" in graph.values[value].dtype for value in op.inputs)
            if op.pin is not None or not given.issuperset(op.inputs):
                given.difference_update(op.outputs)
            if embeds or not self.activations.isdisjoint(op.inputs):
                self.activations.update(floats.intersection(op.outputs))
            elif weighted:
                self.weights.update(op.outputs)
        self.projects = [op.work in MAY_APPLY_WEIGHTS and not self.weights.isdisjoint(op.inputs) for op in self.ops]

    def decides(self, index: int) -> bool:
        """Whether an op picks or draws indices."""
        op = self.ops[index]
        return op.pin in (Pin.ROUTE, Pin.RANDOM) and any("int" in self.graph.values[out].dtype for out in op.outputs)

    def within(self, calls: list[int]) -> list[int]:
        owners = enclosing(self.graph.calls, calls)
        return [index for index, op in enumerate(self.ops) if owners[op.call] >= 0]

    def stack(self, index: int) -> list[int]:
        """The calls around an op, innermost first."""
        calls, call = [], self.ops[index].call
        while call >= 0:
            calls.append(call)
            call = self.graph.calls[call].parent
        return calls

    def before(self, index: int) -> Iterable[int]:
        return (self.producer[value] for value in self.ops[index].inputs if self.producer[value] >= 0)

    def after(self, index: int) -> Iterable[int]:
        return (reader for value in self.ops[index].outputs for reader in self.readers[value])

    def to_projections(self, start: int, neighbours: Callable[[int], Iterable[int]]) -> set[int]:
        """The ops from `start` to the nearest products with a weight, those included, within its block."""
        seen, worklist = {start}, [start]
        while worklist:
            for index in neighbours(worklist.pop()):
                if index not in seen and self.block[index] == self.block[start]:
                    seen.add(index)
                    if not self.projects[index]:
                        worklist.append(index)
        return seen


def _routers(flow: _Dataflow) -> list[int]:
    """Each decision over floats, back to the product that scores it, and that product's widening casts."""
    found: set[int] = set()
    for index, op in enumerate(flow.ops):
        if op.pin is Pin.ROUTE and flow.decides(index) and not flow.activations.isdisjoint(op.inputs):
            found |= flow.to_projections(index, flow.before)
    casts = {cast for index in found if flow.projects[index] for cast in flow.before(index) if flow.ops[cast].widens}
    return sorted(found | casts)


def _is_attention_core(flow: _Dataflow, index: int) -> bool:
    """A fused attention kernel, or a product of activations whose left side is the softmax of another."""

    def mixes(candidate: int) -> bool:
        op = flow.ops[candidate]
        return op.work is Work.MATMUL and sum(value in flow.activations for value in op.inputs) > 1

    if not mixes(index):
        return flow.ops[index].work is Work.ATTENTION
    upstream = flow.to_projections(index, flow.before) - {index}
    return any(map(mixes, upstream)) and any(flow.ops[other].target in _SOFTMAXES for other in upstream)


def _attention(flow: _Dataflow) -> list[int]:
    """The module around each core and its projections. Where that is the block itself, only those ops."""
    calls: list[int] = []
    inline: set[int] = set()
    for index in range(len(flow.ops)):
        if _is_attention_core(flow, index):
            ops = flow.to_projections(index, flow.before) | flow.to_projections(index, flow.after)
            members = [index, *(other for other in ops if flow.projects[other])]
            common = [call for call in flow.stack(index) if all(call in flow.stack(other) for other in members)]
            if common and common[0] not in flow.blocks and (flow.block[index] >= 0 or not flow.blocks):
                calls.append(common[0])
            else:
                inline |= ops
    covered = {flow.block[index] for index in (*inline, *flow.within(calls))}
    named = [
        index for index, call in enumerate(flow.graph.calls) if index not in flow.blocks and is_named_attention(call)
    ]
    by_name = [index for index in flow.within(named) if flow.block[index] not in covered]
    return sorted({*inline, *flow.within(calls), *by_name})


class _RoutingStage(enum.IntEnum):
    """How far a value has come through a routed layer."""

    TOKENS = 0
    SCORES = 1
    ROUTES = 2
    PERMUTED = 3
    COMPUTED = 4


def _trace_rows(flow: _Dataflow, router: set[int], attention: set[int], seeds: set[int] | None) -> list[_RoutingStage]:
    """Each op's stage. Rows are permuted when routes meet tokens, and are tokens again when they rejoin them.

    `seeds` are the ops that compute experts; by default, each product of permuted rows with a weight.
    """
    stage = [_RoutingStage.TOKENS] * len(flow.graph.values)
    stages = []
    layer = decided = -1  # the call that holds the current routed layer, and its latest decision
    for index, op in enumerate(flow.ops):
        local = [value for value in op.inputs if flow.block[flow.producer[value]] == flow.block[index]]
        reached = max((stage[value] for value in local), default=_RoutingStage.TOKENS)
        tokens = any(value in flow.activations and (value not in local or not stage[value]) for value in op.inputs)
        if reached is _RoutingStage.ROUTES and (tokens or not flow.weights.isdisjoint(op.inputs)):
            reached, tokens = _RoutingStage.PERMUTED, False
        left = reached is _RoutingStage.COMPUTED and layer >= 0 and layer not in flow.stack(index)
        if flow.decides(index) and op.target not in _SEEDS and index not in attention:
            reached, decided = _RoutingStage.ROUTES, index
        elif index in attention or (left and index not in (seeds or ())):
            reached = _RoutingStage.TOKENS
        elif (index in seeds) if seeds is not None else (reached >= _RoutingStage.PERMUTED and flow.projects[index]):
            if reached is not _RoutingStage.COMPUTED:
                around = flow.stack(decided) if decided >= 0 and flow.block[decided] == flow.block[index] else []
                layer = next((call for call in flow.stack(index) if call in around), -1)
            reached = _RoutingStage.COMPUTED
        elif index in router and reached < _RoutingStage.ROUTES:
            reached = _RoutingStage.SCORES
        elif tokens:
            reached = _RoutingStage.TOKENS
        stages.append(reached)
        for value in op.outputs:
            stage[value] = reached
    return stages


def _expert_seeds(flow: _Dataflow, calls: list[int]) -> set[int]:
    ops = flow.within(calls)
    return {index for index in ops if flow.projects[index]} or set(ops)


def _routed_parts(flow: _Dataflow, router: list[int], attention: set[int], names: Names) -> dict[int, BlockPart]:
    calls = flow.graph.calls
    seeds = _expert_seeds(flow, named_calls(calls, names.experts, "experts")) if names.experts else None
    stages = _trace_rows(flow, set(router), attention, seeds)
    if seeds is None and _RoutingStage.COMPUTED not in stages:  # every expert may run on every token
        seeds = _expert_seeds(flow, [index for index, call in enumerate(calls) if _EXPERTS_NAME.search(call.path)])
        stages = _trace_rows(flow, set(router), attention, seeds)

    parts: dict[int, BlockPart] = {}
    for index in reversed(range(len(flow.ops))):
        transport = flow.ops[index].work is Work.TRANSPORT
        following = {parts.get(reader) for reader in flow.after(index)}
        if stages[index] is _RoutingStage.COMPUTED:
            computes = flow.projects[index] or index in (seeds or ())
            if computes or following & {BlockPart.EXPERTS, BlockPart.COMBINE}:
                parts[index] = BlockPart.EXPERTS
            else:
                parts[index] = BlockPart.COMBINE if transport else BlockPart.UNPERMUTE
        elif following == {BlockPart.EXPERTS} and flow.weights.issuperset(flow.ops[index].outputs):
            parts[index] = BlockPart.EXPERTS
        elif stages[index] is _RoutingStage.PERMUTED and transport:
            parts[index] = BlockPart.DISPATCH
    return parts
