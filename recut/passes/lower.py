"""Lowers AOTAutograd's joint graph to the planner's graph, and keeps the way back."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from recut import ops
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import BACKWARD_OWNS_GRADIENTS
from recut.compat.compilers import donates_buffers
from recut.compat.joint import input_position, is_tangent, pass_tag
from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import is_mutating
from recut.ir.graph import Graph, Owner, Pin
from recut.ops import SMALL_BYTES
from recut.options import Options
from recut.passes.builder import (
    Descriptions,
    GraphBuilder,
    any_on_cuda,
)
from recut.passes.custom_ops import ReplayNeeds
from recut.passes.layout import dense_bytes
from recut.passes.nodes import tensors
from recut.passes.origins import Origins
from recut.passes.symbols import estimate_symbols


@dataclass(frozen=True)
class Lowered:
    """The planner's graph, with the joint graph's node for each of its ops and values."""

    graph: Graph
    forward: Sequence[fx.Node]  # all of forward's nodes in order, views included
    op_nodes: Sequence[fx.Node]
    value_nodes: Sequence[fx.Node]
    waits: dict[fx.Node, fx.Node]  # each collective's result, with the node that waits for it
    written_in_forward: Collection[fx.Node]  # the inputs that forward writes in place
    precautions: dict[fx.Node, ReplayNeeds]  # what each unknown operator needs if it is replayed
    reads: dict[fx.Node, tuple[int, ...]]  # the values behind each live node, of either pass

    def with_unknown_ops_pinned(self) -> Lowered:
        """For when an unknown operator may draw from a generator that a graph cannot rewind, such as a tracker's."""
        drawing = {node for node, precautions in self.precautions.items() if precautions.device}
        pairs = zip(self.graph.ops, self.op_nodes, strict=True)
        pinned = tuple(dataclasses.replace(op, pin=Pin.RANDOM) if node in drawing else op for op, node in pairs)
        return dataclasses.replace(self, graph=dataclasses.replace(self.graph, ops=pinned))

    def with_draws_unpinned(self) -> Lowered:
        """Lets a plan repeat PyTorch's own draws from their RNG states. No rewrite may, so they come before this."""
        draws = {node for node in self.precautions if ops.is_built_in(node.target)}
        pairs = zip(self.graph.ops, self.op_nodes, strict=True)
        unpinned = tuple(dataclasses.replace(op, pin=None) if node in draws else op for op, node in pairs)
        return dataclasses.replace(self, graph=dataclasses.replace(self.graph, ops=unpinned))


def lower(
    joint: fx.GraphModule,
    forward_outputs: int,
    static_inputs: Collection[int],
    origins: Origins,
    options: Options,
    may_replay: bool,
    replays_draws: bool = False,
) -> Lowered:
    """The planner's graph of a joint graph whose first `forward_outputs` results are forward's.

    `may_replay`: a wrapper may run the graph again. `replays_draws`: a plan may repeat a draw from its RNG state.
    """
    results = tree_leaves(joint.graph.output_node().args)
    forward, backward = _split_passes(joint.graph, results[:forward_outputs])
    written = {node.args[0] for node in forward if is_mutating(node.target) and isinstance(node.args[0], fx.Node)}
    known = Descriptions()
    builder = GraphBuilder(origins, options, known, replays_draws)
    placeholders = joint.graph.find_nodes(op="placeholder")
    for position, node in enumerate(placeholders):
        builder.add_value(node, _owner(node, position in static_inputs, node in written, origins))
    for nodes, is_backward in ((forward, False), (backward, True)):
        for node in nodes:
            builder.add(node, is_backward)

    def behind(some: Sequence[Any], is_backward: bool) -> tuple[int, ...]:
        nodes = (node for node in some if isinstance(node, fx.Node) and (is_backward or node not in late))
        return tuple(dict.fromkeys(value for node in nodes for value in builder.reads[node]))

    late = set(backward)
    outputs, gradients = behind(results[:forward_outputs], False), behind(results[forward_outputs:], True)
    builder.return_from_backward(gradients, joint.graph.output_node())
    symbols = estimate_symbols([*placeholders, *forward, *backward], known.signatures.of_layout)
    placed = tensors(list({known.signatures.of_layout(node): node for node in builder.value_nodes}.values()))
    on_each_device = dict(zip([tensor.device for tensor in placed], placed, strict=True)).values()
    device, is_cuda = ops.device_name(on_each_device), any_on_cuda(on_each_device)
    parts = tuple(builder.values), tuple(builder.ops), outputs, gradients, origins.calls, symbols
    # Beside a loss, the other outputs' gradients are zeros that autograd makes. Otherwise the caller may hold them.
    has_loss = any(value.owner is Owner.TANGENT and value.is_float and not value.shape for value in builder.values)
    graph = Graph(
        *parts,
        device=device,
        caching_allocator=is_cuda,
        splits_runs=is_cuda,
        donates_saves=donates_buffers() and not may_replay,
        frees_tangents=has_loss and BACKWARD_OWNS_GRADIENTS,
    )
    sources = builder.op_nodes, builder.value_nodes
    return Lowered(graph, forward, *sources, builder.waits, written, builder.precautions, builder.reads)


def _split_passes(graph: fx.Graph, forward_results: Sequence[Any]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The live nodes of each pass. Inductor's rewrites leave some untagged; those go where their readers are."""
    late: set[fx.Node] = set()
    early = {node for node in forward_results if isinstance(node, fx.Node)}
    begun = False
    for node in graph.nodes:
        tag = pass_tag(node)
        begun |= tag == "backward"
        if node.op == "placeholder":
            late.update([node] if is_tangent(node) else [])
        elif not late.isdisjoint(node.all_input_nodes) or (tag == "backward" and is_mutating(node.target)):
            late.add(node)
        elif tag == "forward" or not begun:
            early.add(node)
    early -= late
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in live or node.is_impure():
            live.add(node)
            live.update(node.all_input_nodes)
            if node in early and node.op != "output":
                early.update(node.all_input_nodes)
    body = [node for node in graph.nodes if node in live and node.op not in ("placeholder", "output")]
    return [node for node in body if node in early], [node for node in body if node not in early]


def _owner(node: fx.Node, static: bool, written: bool, origins: Origins) -> Owner:
    value = node.meta.get(FAKE_VALUE)
    if is_tangent(node):
        return Owner.TANGENT
    if not isinstance(value, torch.Tensor):
        return Owner.INPUT
    if written:
        return Owner.STATE
    if input_position(node) in origins.weights:
        return Owner.WEIGHT
    # Small resident state is copied if backward reads it, since code outside the graph may write it first. A larger
    # tensor is copied only if the graph itself writes it; otherwise autograd's version check guards it.
    size = dense_bytes(value)
    small = static and isinstance(size, int) and size <= SMALL_BYTES
    return Owner.STATE if small else Owner.WEIGHT if static else Owner.INPUT
