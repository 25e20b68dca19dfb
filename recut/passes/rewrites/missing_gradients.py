"""Makes a backward graph skip the results that get no gradient, as autograd does.

AOTAutograd passes zeros for those. A weight that only they depend on would then get zeros in place of None, and a
derivative that is infinite there would turn the zeros into NaN.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from recut.compat.aliases import tree_leaves
from recut.compat.dynamo import copy_graph
from recut.compat.joint import is_tangent, tangent_owner
from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import NUMBER_TYPES


def without_gradients(
    backward: fx.GraphModule, results: Collection[int], may_be_none: Collection[int]
) -> fx.GraphModule:
    """A copy of a backward graph for when some results get no gradient. `may_be_none` are positions among its own."""
    module = copy_graph(backward)
    graph = module.graph
    tangents = [node for node in graph.find_nodes(op="placeholder") if is_tangent(node)]
    missing = {node for node in tangents if tangent_owner(node) in results}
    arriving = set(tangents) - missing
    for node in list(graph.nodes) if missing else ():
        sources = [source for source in node.all_input_nodes if source in missing]
        if isinstance(node.meta.get(FAKE_VALUE), NUMBER_TYPES):
            continue
        if node.op == "output":
            gradients = enumerate(tree_leaves(node.args))
            node.args = (tuple(None if at in may_be_none and one in missing else one for at, one in gradients),)
        elif not arriving.isdisjoint(node.all_input_nodes):
            arriving.add(node)
            for source in sources:
                _read_zeros(node, source)
        elif sources:
            missing.add(node)
    return module


def _read_zeros(reader: fx.Node, source: fx.Node) -> None:
    if source.op != "placeholder" and isinstance(source.meta.get(FAKE_VALUE), torch.Tensor):
        with reader.graph.inserting_before(reader):
            reader.replace_input_with(source, reader.graph.call_function(torch.zeros_like, (source,)))
