"""The checker of emitted graphs, on graphs that are written by hand."""

import pytest
import torch
from torch import fx

from recut.passes.emit.check_transfers import TransferError, check_transfers

aten, ours, collectives = torch.ops.aten, torch.ops.recut, torch.ops._c10d_functional


def graph_of(*steps):
    """Each step is a result's name, an operator, and the names of its tensors."""
    graph = fx.Graph()
    nodes = {name: graph.placeholder(name) for name in ("x", "y", "ticket")}
    for name, op, *sources in steps:
        nodes[name] = graph.call_function(op, tuple(nodes[it] for it in sources))
    for node in graph.nodes:
        node.meta["val"] = torch.empty(1)
    graph.output(list(nodes.values())[-1])
    return graph


OFFLOAD, RELOAD = ("made", ours.offload.default, "x"), ("back", ours.reload.default, "ticket")
OFFLOADED, RELOADED = ("_", ours.wait_copy.default, "x", "made"), ("_", ours.wait_copy.default, "back", "ticket")
SEND, SENT = (
    ("arriving", collectives.all_to_all_single.default, "x"),
    ("z", collectives.wait_tensor.default, "arriving"),
)
READ_X, WRITE_X = ("z", aten.sin.default, "x"), ("z", aten.sin_.default, "x")
VIEW, READ_VIEW = ("view", aten.t.default, "back"), ("z", aten.sin.default, "view")


@pytest.mark.parametrize(
    "steps",
    [(OFFLOAD, READ_X, OFFLOADED, WRITE_X), (RELOAD, VIEW, READ_X, RELOADED, READ_VIEW), (SEND, READ_X, SENT, WRITE_X)],
)
def test_sound_graphs_pass_and_fail_without_their_wait(steps):
    check_transfers(graph_of(*steps))
    if SEND not in steps:
        with pytest.raises(TransferError):
            check_transfers(graph_of(*(it for it in steps if it not in (OFFLOADED, RELOADED))))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((OFFLOAD, READ_X), "never waited for"),
        ((OFFLOAD, ("_", ours.wait_copy.default, "y", "made")), "never waited for"),
        ((OFFLOAD, WRITE_X, OFFLOADED), "writes x"),
        ((OFFLOAD, ("z", ours.overwrite.default, "y", "x"), OFFLOADED), "writes x"),
        ((RELOAD, VIEW, READ_VIEW, RELOADED), "reads reload"),
        ((RELOAD, ("_", ours.wait_copy.default, "back", "y"), VIEW, READ_VIEW), "reads reload"),
        ((SEND, ("early", aten.sin.default, "arriving"), SENT), "reads all_to_all"),
        ((SEND, WRITE_X, SENT), "writes x"),
    ],
)
def test_each_race_is_named(steps, message):
    with pytest.raises(TransferError, match=message):
        check_transfers(graph_of(*steps))
