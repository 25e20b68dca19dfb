"""Makes a graph on the CPU wait until gloo has dropped each collective's buffers, so that the plan's peak holds."""

from __future__ import annotations

import torch
from torch import fx

from recut.compat.distributed import wait_op
from recut.passes.drafts import fake
from recut.passes.nodes import add_call, add_call_giving, name_of_node


def wait_for_releases(graph: fx.Graph) -> None:
    """Edits one emitted graph. It leaves out a collective that was launched elsewhere, whose result others may hold."""
    unshared = None
    for wait in graph.find_nodes(op="call_function", target=wait_op()):
        if fake(wait).device.type == "cpu" and name_of_node(wait.all_input_nodes[0]).startswith("_c10d_functional::"):
            with graph.inserting_before(wait.next):
                unshared = unshared or add_call(wait, torch.ops.aten.new_empty.default, wait, [1])
                add_call_giving(None, wait, torch.ops.recut.wait_release.default, wait, unshared)
