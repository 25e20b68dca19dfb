"""Finds, inside a loop, which elements of each result depend on one number to which they are proportional.

A backward that is run for a gradient of one, and scaled afterwards, is wrong if the scale is infinite or NaN: it spoils
the zeros that a mask put in the scale's place, such as those of ignored labels. Those cannot be told by value from the
zeros of a product, which the scale must spoil. So each such tensor gets a *probe*, which is NaN where the tensor would
be if the scale were NaN, and zero elsewhere. NaN times anything is NaN, so a probe skips the other factors, and for a
cross-entropy it is one column wide.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from recut.ops.schema import names
from recut.passes.nodes import name_of_node
from recut.passes.patterns import CASTS

_aten = torch.ops.aten
# Each element of the result depends on the same element of the inputs, or on the whole row of the first.
_BY_ELEMENT = (
    CASTS
    | names("aten", "mul div neg add sub expand tanh_backward sigmoid_backward gelu_backward silu_backward")
    | names("prims", "fma")
)
_BY_ROW = names("aten", "mm _softmax_backward_data _log_softmax_backward_data")


def add_probes(graph: fx.Graph, inputs: Mapping[fx.Node, fx.Node], device: torch.device) -> dict[fx.Node, fx.Node]:
    """The probe of each node of a body that follows from some inputs, given theirs. It broadcasts to its node."""
    probes = {}
    calls = [node for node in graph.nodes if node.op == "call_function"]
    first = next((node for node in calls if not inputs.keys().isdisjoint(node.all_input_nodes)), calls[0])
    with graph.inserting_before(first):  # here they share a kernel with that node
        zero = graph.call_function(_aten.full.default, ([1, 1], 0), {"dtype": torch.float32, "device": device})
        for node, probe in inputs.items():
            probes[node] = graph.call_function(_aten.add.Tensor, (probe, zero))  # which makes a matrix of a number
    for node in calls:
        if not probes.keys().isdisjoint(node.all_input_nodes):
            with graph.inserting_before(node):
                probes[node] = _probe(node, probes, zero)
    return probes


def _probe(node: fx.Node, probes: Mapping[fx.Node, fx.Node], zero: fx.Node) -> fx.Node:
    def call(op: Any, *args: Any) -> fx.Node:
        return node.graph.call_function(op, args)

    def probe_of(argument: Any) -> fx.Node:
        return probes.get(argument, zero)

    name, args = name_of_node(node), node.args
    first, *others = (probes[source] for source in node.all_input_nodes if source in probes)
    if name in _BY_ELEMENT:
        return call(_aten.add.Tensor, first, *others) if others else first
    if name in _BY_ROW:
        return call(_aten.sum.dim_IntList, first, [-1 if args[0] in probes else 0], True)
    if name in ("aten::sum", "aten::mean"):
        return call(_aten.sum.dim_IntList, first, *args[1:3])
    if name == "aten::where":
        return call(_aten.where.self, args[0], probe_of(args[1]), probe_of(args[2]))
    if name == "aten::masked_fill":
        return call(_aten.where.self, args[1], probe_of(args[2]), probe_of(args[0]))

    def widened(source: fx.Node) -> fx.Node:
        if source not in probes or not name:  # a getitem's input is a list of tensors, which are as wide as they get
            return probes.get(source, source)
        return call(_aten.copy.default, source, probes[source])

    # Any other operator is run on the probes themselves, which is right for whatever is linear.
    return node.graph.call_function(node.target, fx.map_arg(args, widened), dict(fx.map_arg(node.kwargs, widened)))  # type: ignore[arg-type]
