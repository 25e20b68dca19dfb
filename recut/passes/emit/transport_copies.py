"""Copies what an opaque transport returns, since it may be a view of a buffer that a later call writes again.

The transport may also be asynchronous, with a wait that recut cannot tell from any other custom operator. Data has
surely arrived only when the program reads it, so a copy follows every custom operator up to the first reader.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from recut.compat.aliases import HigherOrderOperator, OpOverload
from recut.compat.joint import pass_tag
from recut.ops import facts_of, is_built_in, is_view
from recut.passes.nodes import add_call, name_of_node, readers_of, result_nodes, tensors, written_nodes

_WITH_EFFECTS = "higher_order::with_effects"


def copy_borrowed(graph: fx.Graph, returned: Collection[object], transport_globs: tuple[str, ...]) -> None:
    """Edits one emitted graph. `returned` holds the nodes that its caller gets."""
    for node in [node for node in graph.nodes if _is_custom(node)]:
        results = _borrowed_results(node, transport_globs)
        arrivals = {result: arrival for result in results if (arrival := _arrival(node, result))}
        # A result that is only saved is taken to arrive with the others. The caller may wait for one that it gets.
        latest = max(arrivals.values(), default=node)
        for result in results:
            if result in arrivals or not _is_returned(result, returned):
                with graph.inserting_after(max(arrivals.get(result, latest), result)):
                    _redirect(result, add_call(result, torch.ops.recut.copy.default, result))


def _is_custom(node: fx.Node) -> bool:
    return not is_built_in(node.target) and isinstance(node.target, OpOverload | HigherOrderOperator)


def _borrowed_results(node: fx.Node, transport_globs: tuple[str, ...]) -> list[fx.Node]:
    """A functional wrapper also returns the tensors that its kernel wrote, and that of an effect a token."""
    op = next((target for target in (node.target, *node.args[:2]) if isinstance(target, OpOverload)), None)
    if op is None or not facts_of(op, transport_globs).borrows:
        return []
    results = result_nodes(node)
    first, end = 1 if name_of_node(node) == _WITH_EFFECTS else 0, len(results) - len(written_nodes(node))
    return [result for result in results[first:end] if result is not None]


def _arrival(transport: fx.Node, result: fx.Node) -> fx.Node | None:
    """The node after which a result surely holds its data, or None if nothing in this graph reads it."""
    readers = {reader for reader in readers_of(result) if reader.op != "output" and not _is_size(reader)}
    if not readers:
        return None
    last_custom = node = transport
    # A replay ends where backward's own ops begin, and those may use the buffer again.
    while node not in readers and pass_tag(node := node.next) in (None, pass_tag(transport)):
        if _is_custom(node):
            last_custom = node
    return last_custom


def _is_size(node: fx.Node) -> bool:
    return "::sym_" in name_of_node(node) and not tensors(node)


def _is_returned(node: fx.Node, returned: Collection[object]) -> bool:
    return node in returned or any(_is_returned(user, returned) for user in node.users if is_view(user.target))


def _redirect(old: fx.Node, new: fx.Node) -> None:
    """Makes every later reader of a node, or of a view that was already taken of it, read its copy."""
    for user in list(old.users):
        if user > new:
            user.replace_input_with(old, new)
        elif user < new and is_view(user.target):
            with new.graph.inserting_after(new):
                _redirect(user, new.graph.node_copy(user, lambda source: new if source is old else source))
