"""AOTAutograd's joint graph and its calling convention."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import SavedForBackwardsAOTOutput
from torch._inductor.decomposition import select_decomp_table
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from recut.compat.nodes import NUMBER_TYPES

_PASS = "partitioner_tag"
_aten = torch.ops.aten
_SIZE_READS = _aten.sym_size.int, _aten.sym_stride.int, _aten.sym_numel.default, _aten.sym_storage_offset.default


def pass_tag(node: fx.Node) -> str | None:
    """The pass, "forward" or "backward", in which AOTAutograd says that it traced a node; None if it does not say."""
    tag = node.meta.get(_PASS)
    return tag and str(tag).rpartition("_")[2]


def read_sizes_in_forward(graph: fx.Graph) -> None:
    """Moves each read of a forward tensor's size, stride or offset out of backward, to just after that tensor.

    Tracing adds such a read where its number is first used. On PyTorch 2.16 that is in backward for the number of
    routed rows, and backward would then hold the rows only to count them.
    """
    for target in _SIZE_READS:
        for node in graph.find_nodes(op="call_function", target=target):
            source = node.all_input_nodes[0]
            if pass_tag(source) == "forward" and pass_tag(node) != "forward":
                source.append(node)
                node.meta[_PASS] = source.meta[_PASS]


def is_nested_region(joint_inputs: Any) -> bool:
    """Whether a partitioner has been given the body of a `nested_compile_region`, which comes with no inputs."""
    return isinstance(joint_inputs, list) and not joint_inputs


def is_tangent(node: fx.Node) -> bool:
    """Whether a placeholder is one that only backward receives."""
    return any(word in str(node.target) for word in ("tangents", "bwd_seed", "bwd_base_offset"))


def is_backward_state(node: fx.Node) -> bool:
    """Whether a placeholder is the object that carries backward hooks, which both passes receive."""
    return isinstance(node.meta.get("val"), BackwardState)


def input_position(node: fx.Node) -> int | None:
    """Which of the Dynamo graph's inputs a placeholder is, or is a part of."""
    description = node.meta.get("desc")
    while hasattr(description, "base"):
        description = operator.attrgetter("base")(description)
    return getattr(description, "idx", None)


def saved_order(node: fx.Node) -> int:
    """AOTAutograd takes saves in this order: tensors, those with no version check, objects, then numbers."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return int(node.meta.get("saved_tensor_with_no_vc_check", False))
    return 3 if isinstance(value, NUMBER_TYPES) else 2


def finish_graph(
    joint: fx.GraphModule, graph: fx.Graph, results: Sequence[Any], positions: slice, saves: Sequence[fx.Node] = ()
) -> fx.GraphModule:
    """Ends one half of a joint graph. `results` stand for the joint graph's outputs at `positions`."""
    descriptions = tree_leaves(joint.graph.output_node().meta.get("desc", []))[positions]
    output = graph.output((*results, *saves))
    output.meta["desc"] = [*descriptions, *map(SavedForBackwardsAOTOutput, range(len(saves)))]
    traces = [node.meta.get("stack_trace") if isinstance(node, fx.Node) else None for node in (*results, *saves)]
    output.meta["output_stack_traces"] = traces
    module: fx.GraphModule = _make_graph_module(joint, graph)
    return module


def signatures_without_saves(joint: fx.GraphModule, forward_outputs: int) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Two halves that save nothing and cannot run, for a compiler that supplies the real ones itself."""
    placeholders, results = joint.graph.find_nodes(op="placeholder"), tree_leaves(joint.graph.output_node().args)

    def half(inputs: Sequence[fx.Node], positions: slice) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.node_copy(node) for node in inputs}

        def result(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.call_function(_refuse_compiled_autograd)
                copies[node].meta["val"] = node.meta.get("val")
            return copies[node]

        return finish_graph(joint, graph, fx.map_arg(results[positions], result), positions)

    given = [*filter(is_tangent, placeholders), *filter(is_backward_state, placeholders)]
    forward = half([node for node in placeholders if not is_tangent(node)], slice(forward_outputs))
    return forward, half(given, slice(forward_outputs, None))


def _refuse_compiled_autograd() -> None:
    raise RuntimeError("compiled autograd cannot trace the backward of a captured block. Give recut capture=False.")


def tangent_owner(node: fx.Node) -> int | None:
    """Which of the Dynamo graph's results a placeholder is the whole gradient of."""
    output = getattr(node.meta.get("desc"), "output", None)
    return getattr(output, "idx", None) if type(output).__name__ == "PlainAOTOutput" else None


def has_effect_tokens(graph: fx.Graph) -> bool:
    """Whether a joint graph orders operators with effects by passing tokens."""
    return any("Token" in type(node.meta.get("desc")).__name__ for node in graph.find_nodes(op="placeholder"))


def trace_on_fakes(function: Callable[..., Any], fakes: Sequence[Any], for_inductor: bool) -> fx.Graph:
    """A function's ops on a joint graph's fake tensors, ready to join that graph."""
    with fakes[0].fake_mode, torch.no_grad(), enable_python_dispatcher():
        traced = make_fx(lambda *some: function(*some), select_decomp_table() if for_inductor else {})(*fakes)
    traced.graph.eliminate_dead_code()
    return traced.graph


def decompositions_of(ops: Sequence[Any]) -> dict[Any, Any]:
    """PyTorch's own decompositions of some operators."""
    return dict(get_decompositions(ops))


def gradient_owners(graph: fx.Graph) -> dict[int, int]:
    """By position among a joint graph's results: the Dynamo graph's input whose whole gradient it is."""
    descriptions = tree_leaves(graph.output_node().meta.get("desc", []))
    owners = (getattr(getattr(description, "grad_of", None), "idx", None) for description in descriptions)
    return {at: owner for at, owner in enumerate(owners) if owner is not None}
