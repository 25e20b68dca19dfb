"""A graph's nodes as calls of operators on fake tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from recut.compat.aliases import tree_leaves
from recut.compat.meta import FAKE_VALUE, MUTATION_REGION, STACK_TRACE
from recut.compat.nodes import create_node
from recut.compat.operators import fake_mode_of, functionalized_call, functionalized_writes, triton_outputs
from recut.ops import OpCall, aten, facts_of, is_view, name_of, tensors_in


def tensors(tree: Any) -> list[torch.Tensor]:
    """The fake tensors behind some nodes."""
    if isinstance(tree, fx.Node):
        return tensors_in([tree.meta.get(FAKE_VALUE)])
    return tensors_in([fx.map_arg(tree, lambda node: node.meta.get(FAKE_VALUE))])


def name_of_node(node: fx.Node) -> str:
    """The name of the operator that a node calls; empty if it is no call."""
    return name_of(node.target) if node.op == "call_function" else ""


def kernel_op(node: fx.Node) -> Any:
    """The operator whose kernel a node runs. One that writes to its arguments is inside a functional wrapper."""
    return node.args[0] if name_of_node(node) in aten.FUNCTIONALIZED else node.target


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """The arguments that the kernel inside a functional wrapper writes."""
    name = name_of_node(node)
    if name in aten.FUNCTIONALIZED:
        written = functionalized_writes([name for _, name in facts_of(node.args[0]).written], node.kwargs)
    elif name in aten.TRITON_KERNELS:
        written = triton_outputs(node.kwargs)
    else:
        return []
    return [part for part in tree_leaves(written) if isinstance(part, fx.Node)]


def is_fresh(node: fx.Node) -> bool:
    """Whether a node is a tensor that was just allocated, and at most filled with a constant."""
    while is_view(node.target):
        node = node.all_input_nodes[0]
    return name_of_node(node) in aten.ALLOCATIONS or name_of_node(node) in aten.FILLS


def view_chain(node: fx.Node) -> list[fx.Node]:
    """A node, then each node that it is a view or an element of. The last one made the storage."""
    chain = [node]
    while is_view(node.target) or node.target is operator.getitem:
        chain.append(node := node.all_input_nodes[0])
    return chain


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that read a node, or any view of it."""
    return [reader for user in node.users for reader in (readers_of(user) if is_view(user.target) else [user])]


def picks_of(node: fx.Node, key: Any) -> list[fx.Node]:
    """The nodes that take one element from the tuple or dict that a node returns."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == key]


def elements(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and elements of the tuple or dict that an operator returns; None if it returns one thing."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple | list) else None


def result_nodes(node: fx.Node) -> list[fx.Node | None]:
    """For each tensor that a node returns, the node that stands for it, or None if nothing reads it."""
    return list(_result_nodes(node, node.meta.get(FAKE_VALUE)))


def _result_nodes(node: fx.Node | None, value: Any) -> Iterator[fx.Node | None]:
    if isinstance(value, torch.Tensor):
        yield node
    for key, element in elements(value) or ():
        picks = picks_of(node, key) if node else []
        yield from _result_nodes(picks[0] if any(pick.users for pick in picks) else None, element)


def call_of(node: fx.Node) -> OpCall:
    """The call that a node makes. A fresh tensor that the kernel fills is one of its results, and no input."""
    op, (args, kwargs) = kernel_op(node), fx.map_arg((node.args, node.kwargs), _value_of)
    if op is not node.target:
        args, kwargs = functionalized_call(op, kwargs)
    filled = [written for written in written_nodes(node) if is_fresh(written)]
    inputs = tensors([source for source in node.all_input_nodes if source not in filled])
    unread = [at for at, result in enumerate(result_nodes(node)) if result is None]
    return OpCall(op, args, kwargs, node.meta.get(FAKE_VALUE), inputs, tensors(node), unread)


def body_of(node: fx.Node) -> fx.GraphModule | None:
    """The graph that a node names, as the body of a higher-order operator."""
    body = getattr(node.graph.owning_module, str(node.target), None) if node.op == "get_attr" else None
    return body if isinstance(body, fx.GraphModule) else None


def inner_nodes(node: fx.Node) -> list[fx.Node]:
    """The calls that make tensors in the bodies of a higher-order operator."""
    nodes = (inner for body in map(body_of, node.all_input_nodes) if body for inner in body.graph.nodes)
    return [inner for inner in nodes if inner.op == "call_function" and tensors(inner)]


def add_call(beside: fx.Node, op: Any, *args: Any) -> fx.Node:
    """Adds a call at the insertion point of the graph that holds `beside`."""
    with fake_mode_of(beside):
        result = op(*fx.map_arg(args, lambda source: source.meta[FAKE_VALUE]))
    return add_call_giving(result, beside, op, *args)


def add_call_giving(result: Any, beside: fx.Node, op: Any, *args: Any) -> fx.Node:
    """As `add_call`, for a call whose fake result is known."""
    node = create_node(beside.graph, "call_function", op, args, {})
    node.meta.update({key: beside.meta[key] for key in (MUTATION_REGION, STACK_TRACE) if key in beside.meta})
    node.meta[FAKE_VALUE] = result
    return node


def _value_of(node: fx.Node) -> Any:
    return body_of(node) or node.meta.get(FAKE_VALUE)
