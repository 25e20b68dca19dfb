"""Returns a copy of each small result that forward goes on to read.

Such a result may become module state, as in `self.level = 0.9 * self.level + x.mean()`, and be written in place before
backward. A step with no recompute allows that, since it does not save the tensor. A replay would.
"""

from __future__ import annotations

from collections import Counter

import torch
from torch import fx

from recut.compat.aliases import tree_leaves
from recut.compat.joint import pass_tag
from recut.compat.nodes import is_mutating
from recut.ops import SMALL_BYTES, is_built_in, is_view
from recut.passes.nodes import add_call, tensors


def copy_small_results(graph: fx.Graph, forward_outputs: int) -> None:
    """Edits the joint graph in place. Inductor drops a copy whose source is not saved."""
    output = graph.output_node()
    results = tree_leaves(output.args)
    sharing = Counter(_base(node) for node in results if isinstance(node, fx.Node))
    for node in results[:forward_outputs]:
        if isinstance(node, fx.Node) and sharing[node] == 1 and _is_small_and_read(node):
            with graph.inserting_after(node):
                copy = add_call(node, torch.ops.aten.clone.default, node)
            copy.meta = node.meta | copy.meta
            output.replace_input_with(node, copy)


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if is_view(node.target) else node


def _is_small_and_read(node: fx.Node) -> bool:
    if not is_built_in(node.target) or is_mutating(node.target) or len(values := tensors(node)) != 1:
        return False
    size = values[0].element_size() * values[0].numel()
    is_read = any(pass_tag(user) == "forward" and user.op != "output" for user in node.users)
    return is_read and isinstance(size, int) and size <= SMALL_BYTES
