"""Writes a save method's stores and loads into emitted graphs, as the ops that they are made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recut.compat.aliases import tree_leaves
from recut.compat.joint import trace_on_fakes
from recut.compat.meta import FAKE_VALUE
from recut.passes.layout import memory_order
from recut.passes.nodes import add_call
from recut.save_methods.base import Layout, SaveMethod
from recut.save_methods.offload import Offload


class StandInEmitter:
    """Traces each distinct store and load once. With `for_inductor`, the ops are decomposed as Inductor expects."""

    def __init__(self, for_inductor: bool, host_bytes: int | None) -> None:
        self._for_inductor, self._host_bytes = for_inductor, host_bytes or 0
        self._traces: dict[Hashable, fx.Graph] = {}

    def store(self, graph: fx.Graph, method: SaveMethod, source: fx.Node) -> list[fx.Node]:
        """The parts of a node's stand-in, added at the graph's insertion point."""
        method = Offload(self._host_bytes) if method.name == Offload.name else method
        return self._inline(graph, method.name, lambda tensor: method.store(tensor, self._for_inductor), [source])

    def load(self, graph: fx.Graph, method: SaveMethod, parts: Sequence[fx.Node], like: Tensor) -> fx.Node:
        """A node with the dtype and layout of `like`."""
        order = memory_order(like)
        assert order is not None
        layout = Layout(like.dtype, like.device, order)
        return self._inline(graph, (method.name, layout), lambda *some: method.load(some, layout), parts)[0]

    def _inline(
        self, graph: fx.Graph, kind: Hashable, function: Callable[..., Any], sources: Sequence[fx.Node]
    ) -> list[fx.Node]:
        values = [source.meta[FAKE_VALUE] for source in sources]
        key = kind, repr([(value.shape, value.stride(), value.dtype, value.device) for value in values])
        if key not in self._traces:
            self._traces[key] = trace_on_fakes(function, values, self._for_inductor)
        traced = self._traces[key]
        results = graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True)))
        return list(tree_leaves(results))


def wait_for_copy(tensor: fx.Node, ticket: fx.Node) -> fx.Node:
    """Adds the wait for an offload or a reload, at the graph's insertion point."""
    return add_call(tensor, torch.ops.recut.wait_copy.default, tensor, ticket)
