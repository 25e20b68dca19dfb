"""Makes backward find a maximum again in the very values that it searches.

The derivative of `amax` and its kin looks for the result among the inputs, with `==`. A saved result may be nowhere
in inputs that were replayed, since their last bits can differ, and the gradient would then be NaN or zero.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from recut.compat.joint import pass_tag
from recut.compat.meta import FAKE_VALUE, TENSOR_META
from recut.ops import is_view
from recut.passes.nodes import name_of_node, tensors
from recut.passes.routes import opaque_copy
from recut.save_methods.exactness import EXTREMA

_SEARCHES = ("aten::eq", "aten::_segment_reduce_backward")
_EXACT = ("aten::abs", "aten::gather", "aten::index_select", "aten::_to_copy", "prims::convert_element_type")


def recompute_extrema(graph: fx.Graph, fuses: bool) -> None:
    """Edits the joint graph in place. With `fuses`, the values are written out first, so that all are rounded alike."""
    for test in [node for node in graph.nodes if name_of_node(node) in _SEARCHES]:
        if pass_tag(test) == "backward" and any(map(_is_extremum, steps := _steps_before(test))):
            _repeat(test, steps, fuses)


def _is_extremum(node: fx.Node) -> bool:
    return name_of_node(node) in EXTREMA and any(result.is_floating_point() for result in tensors(node))


def _steps_before(test: fx.Node) -> list[fx.Node]:
    """The nodes that only pick among the values that a test compares, in order."""
    found, worklist = set(), list(test.all_input_nodes)
    while worklist:
        name = name_of_node(node := worklist.pop())
        views = is_view(node.target) and name != "aten::as_strided"
        picks = node.target is operator.getitem and _is_extremum(node.all_input_nodes[0])
        is_float = any(result.is_floating_point() for result in tensors(node))
        if node not in found and is_float and (views or picks or name in _EXACT or _is_extremum(node)):
            found.add(node)
            worklist += node.all_input_nodes
    return sorted(found)


def _repeat(test: fx.Node, steps: list[fx.Node], fuses: bool) -> None:
    graph, copies = test.graph, dict[fx.Node, fx.Node]()

    def read(node: fx.Node) -> fx.Node:
        value = node.meta.get(FAKE_VALUE)
        if node not in copies and fuses and isinstance(value, torch.Tensor) and value.is_floating_point():
            copies[node] = opaque_copy(node)
        return copies.get(node, node)

    with graph.inserting_before(test):
        for step in steps:
            copies[step] = graph.node_copy(step, read)
        test.args = fx.map_arg(test.args, read)
    for copy in copies.values():
        copy.meta = test.meta | {FAKE_VALUE: copy.meta[FAKE_VALUE], TENSOR_META: None}
