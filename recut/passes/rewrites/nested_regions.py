"""Shows which results of a `nested_compile_region` share storage with its arguments.

The forward half of such a region returns its inputs, or views of them, as saves. Inductor takes every result for a
new buffer, and so may write over an argument that backward still reads.
"""

from __future__ import annotations

from torch import fx

from recut.compat.aliases import tree_leaves
from recut.compat.meta import FAKE_VALUE
from recut.compat.operators import fake_mode_of
from recut.passes.nodes import body_of, name_of_node, picks_of, view_chain


def expose_aliases(graph: fx.Graph) -> None:
    """Edits the joint graph in place, so that the readers of such a result read the argument itself."""
    for call in [node for node in graph.nodes if name_of_node(node) == "higher_order::invoke_subgraph"]:
        body = body_of(call.all_input_nodes[0])
        assert body is not None
        outer = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[2:], strict=True))
        for position, result in enumerate(tree_leaves(body.graph.output_node().args)):
            if not isinstance(result, fx.Node) or view_chain(result)[-1].op != "placeholder":
                continue
            for pick in picks_of(call, position):
                with graph.inserting_before(pick):
                    fx.map_arg(_hoist(result, outer, pick), pick.replace_all_uses_with)


def _hoist(node: fx.Node, outer: dict[fx.Node, fx.node.Argument], pick: fx.Node) -> fx.node.Argument:
    """The node of the outer graph that stands for one of the body, with the marks of `pick`."""
    if node in outer:
        return outer[node]
    copy = pick.graph.node_copy(node, lambda source: _hoist(source, outer, pick))
    args, kwargs = fx.map_arg((copy.args, copy.kwargs), lambda source: source.meta[FAKE_VALUE])
    with fake_mode_of(pick):
        copy.meta = {**pick.meta, FAKE_VALUE: copy.target(*args, **kwargs)}  # type: ignore[operator]
    return copy
