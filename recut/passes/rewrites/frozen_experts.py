"""Takes the weights' gradient out of a grouped product's derivative, if nothing reads it.

Some libraries compute both gradients in one operator. With frozen experts, as under LoRA, half of that is wasted, and
backward must also hold the product's input.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from recut.compat.meta import FAKE_VALUE
from recut.integrations import GROUPED_MATMUL_DERIVATIVES
from recut.passes.nodes import add_call, name_of_node, picks_of


def drop_unread_weight_gradients(graph: fx.Graph) -> None:
    """Edits the joint graph in place."""
    for node in [node for node in graph.nodes if name_of_node(node) in GROUPED_MATMUL_DERIVATIVES]:
        if any(pick.users for pick in picks_of(node, 1)):
            continue
        product = operator.attrgetter(GROUPED_MATMUL_DERIVATIVES[name_of_node(node)].replace("::", "."))(torch.ops)
        _, weights, ends, gradient = node.args
        with graph.inserting_before(node):
            transposed = add_call(node, torch.ops.aten.permute.default, weights, [0, 2, 1])
            rows = add_call(node, product.default, gradient, transposed, ends)
        for new in (transposed, rows):
            new.meta = node.meta | {FAKE_VALUE: new.meta[FAKE_VALUE]}
        for pick in list(node.users):
            pick.replace_all_uses_with(rows)
            graph.erase_node(pick)
        graph.erase_node(node)
