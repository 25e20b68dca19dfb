"""Common subexpression elimination (CSE), as for autocast's three casts of an attention input.

Only nodes of one pass and one region merge. Where a block may be replayed, no merge ties a value's life to another
block. Otherwise blocks share what they all derive, such as the float form of an attention mask.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from recut.compat.joint import pass_tag
from recut.compat.meta import CHECKPOINT_ID, FAKE_VALUE
from recut.compat.nodes import binds_sizes, is_mutating
from recut.ops import aten, is_built_in, name_of
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.passes.nodes import name_of_node, tensors, view_chain
from recut.passes.origins import Origins


def merge_duplicates(graph: fx.Graph, origins: Origins, across_blocks: bool) -> None:
    """Edits the joint graph in place. The nodes that it replaces are left dead."""
    block = enclosing(origins.calls, find_blocks(origins.calls))
    seen: dict[Hashable, fx.Node] = {}
    results = _behind_results(graph)
    for node in graph.nodes:
        if is_mutating(node.target):
            seen.clear()
        elif is_built_in(node.target) and node.all_input_nodes and node not in results and _is_pure(node):
            origin = origins.of(node)
            scope = (
                pass_tag(node),
                across_blocks or (origin and block[origin.call]),
                node.meta.get(CHECKPOINT_ID),
            )
            first = seen.setdefault((node.target, _frozen(node.args), _frozen(node.kwargs), scope), node)
            if first is not node:
                node.replace_all_uses_with(first)


def _behind_results(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose storage the graph returns. Two results must not come to share one."""
    return {node for result in graph.output_node().all_input_nodes for node in view_chain(result)}


def _is_pure(node: fx.Node) -> bool:
    return _is_repeatable(node.target) and isinstance(node.meta.get(FAKE_VALUE), torch.Tensor) and not binds_sizes(node)


@functools.cache
def _is_repeatable(op: Any) -> bool:
    """Whether an operator gives the same elements whenever it has the same arguments."""
    return torch.Tag.nondeterministic_seeded not in op.tags and name_of(op) not in aten.ALLOCATIONS


def _frozen(argument: Any) -> Hashable:
    """Arguments as a key. It holds each constant's text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0."""
    if isinstance(argument, fx.Node):
        return (argument.target, _frozen(argument.args), _frozen(argument.kwargs)) if _is_number(argument) else argument
    if isinstance(argument, dict):
        return tuple([(name, _frozen(value)) for name, value in argument.items()])
    return tuple(map(_frozen, argument)) if isinstance(argument, tuple | list) else repr(argument)


def _is_number(node: fx.Node) -> bool:
    """Whether a node is a constant with no dimensions. Those are never merged, since they cost nothing."""
    return not node.all_input_nodes and name_of_node(node) in aten.FILLS and not tensors(node)[0].dim()
