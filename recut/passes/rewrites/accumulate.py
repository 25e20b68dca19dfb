"""The `accumulate` rewrite: adds each weight's gradient to its `.grad` as soon as it exists.

A compiled backward otherwise holds all its gradients until it returns, beside those of earlier microbatches.
"""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import torch
from torch import fx

from recut.compat.aliases import OpOverload, tree_leaves
from recut.compat.joint import gradient_owners, pass_tag
from recut.compat.meta import FAKE_VALUE
from recut.ir.graph import Graph, Kernel
from recut.ops import is_view, kernel_of
from recut.ops.custom.accumulate import ACCUMULATE
from recut.passes.drafts import fake, gives_tensor, origin_meta, shape_of_node
from recut.passes.nodes import name_of_node, tensors, view_chain
from recut.passes.origins import Origins


def accumulate_gradients(graph: fx.Graph, origins: Origins, fuses: bool) -> None:
    """Edits the joint graph in place. A vector's gradient is small, and is returned as usual."""
    output = graph.output_node()
    results = tree_leaves(output.args)
    for at, position in gradient_owners(graph).items():
        gradient = results[at]
        if position not in origins.weights or gradient is None or fake(gradient).dim() < 2:
            continue
        terms = _terms(gradient)
        if all(_is_backwards_own(term) for term in terms):
            results[at] = None
            for term in terms:
                with graph.inserting_before(_next_kernel(term) if fuses else term.next):
                    node = graph.call_function(torch.ops.recut.accumulate.default, (term, position))
                node.meta = origin_meta(term) | {FAKE_VALUE: None}
    output.args = (results,)


def _terms(gradient: fx.Node) -> list[fx.Node]:
    """A tied weight's gradient is a sum, whose first term would wait for the whole of backward."""
    parts: Any = gradient.args
    is_sum = name_of_node(gradient) == "aten::add" and not gradient.kwargs and len(gradient.users) == 1
    if is_sum and all(gives_tensor(part) and shape_of_node(part) == shape_of_node(gradient) for part in parts):
        return [term for part in parts for term in _terms(part)]
    return [gradient]


def _is_backwards_own(node: fx.Node) -> bool:
    base = view_chain(node)[-1]
    return base.op == "call_function" and pass_tag(base) != "forward" and fake(node).layout is torch.strided


def _next_kernel(node: fx.Node) -> fx.Node:
    """The first extern kernel after a node. An op before that would split a run of fused ops."""
    while (node := node.next).op != "output":
        is_kernel = isinstance(node.target, OpOverload) and not is_view(node.target) and tensors(node)
        if is_kernel and kernel_of(node.target, tensors(node)[0].is_cuda) is Kernel.EXTERN:
            break
    return node


def accumulated_positions(graph: Graph) -> list[int]:
    """The inputs whose gradients a graph accumulates."""
    return sorted({cast("int", dict(op.arguments)["position"]) for op in graph.ops if op.target == ACCUMULATE})


def noting_accumulation(graph: Graph) -> Graph:
    """The graph, with this among its rewrites if it accumulates any gradient."""
    count = len(accumulated_positions(graph))
    line = "accumulate", "", f"adds the gradients of {count} weights to .grad as they are made"
    return dataclasses.replace(graph, applied=(*graph.applied, line)) if count else graph
