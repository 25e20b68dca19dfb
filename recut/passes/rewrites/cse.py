"""Common subexpression elimination (CSE), as for autocast's three casts of an attention input.

Only nodes of one pass and one region merge. Where a block may be replayed, no merge ties a value's life to another
block. Otherwise blocks share what they all derive, such as the float form of an attention mask.
"""

from __future__ import annotations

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
    draws = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
    tensor = isinstance(node.meta.get(FAKE_VALUE), torch.Tensor)
    return tensor and not draws and not binds_sizes(node) and name_of(node.target) not in aten.ALLOCATIONS


def _frozen(argument: Any) -> Hashable:
    """Arguments as a key. It holds each constant's text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0."""
    if isinstance(argument, dict):
        return tuple((name, _frozen(value)) for name, value in argument.items())
    if isinstance(argument, tuple | list):
        return tuple(map(_frozen, argument))
    if not isinstance(argument, fx.Node):
        return repr(argument)
    return (argument.target, _frozen(argument.args), _frozen(argument.kwargs)) if _is_number(argument) else argument


def _is_number(node: fx.Node) -> bool:
    """Whether a node is a constant with no dimensions. Those are never merged, since they cost nothing."""
    return name_of_node(node) in aten.FILLS and not node.all_input_nodes and not tensors(node)[0].dim()
