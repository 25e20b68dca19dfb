"""Shows a forward graph's routes to the wrapper around it. Inductor would fuse many of them out of sight."""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor, fx

from recut.compat.meta import FAKE_VALUE, MUTATION_REGION, STACK_TRACE
from recut.compat.nodes import binds_sizes
from recut.ir.graph import Pin, Work
from recut.passes.lower import Lowered


def opaque_copy(node: fx.Node) -> fx.Node:
    """Adds `recut::route` of a node at its graph's insertion point."""
    copy = node.graph.call_function(torch.ops.recut.route.default, (node,))
    copy.meta = {key: node.meta[key] for key in (MUTATION_REGION, STACK_TRACE) if key in node.meta}
    with node.meta[FAKE_VALUE].fake_mode:
        copy.meta[FAKE_VALUE] = torch.empty_like(node.meta[FAKE_VALUE])
    return copy


def expose_routes(forward: fx.GraphModule, lowered: Lowered) -> None:
    """Passes each route through `recut::route`."""
    nodes = {node.name: node for node in forward.graph.nodes}
    for op, joint in zip(lowered.graph.ops, lowered.op_nodes, strict=True):
        if op.backward or op.pin is not Pin.ROUTE or op.work is Work.TRANSPORT or binds_sizes(joint):
            continue
        for value in op.outputs:
            node = nodes[lowered.value_nodes[value].name]
            if isinstance(node.meta.get(FAKE_VALUE), Tensor) and not lowered.graph.values[value].is_float:
                with forward.graph.inserting_after(node):
                    route = opaque_copy(node)
                node.replace_all_uses_with(route, delete_user_cb=functools.partial(operator.is_not, route))
    forward.recompile()
