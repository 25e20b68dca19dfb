"""Writes packs and unpacks into emitted graphs, as the ops that they are made of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recut import compat
from recut.partitioner.packing import BLOCK
from recut.passes import mxfp8

_SAMPLE = 64  # stands for every symbol, to tell strides apart


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """A tensor's dimensions, outermost first, if it can be packed: a dense float matrix of whole blocks."""
    width = tensor.shape[-1] if tensor.dim() > 1 else 0
    whole = isinstance(width, int) and width > 0 and width % BLOCK == 0
    if not whole or tensor.dtype not in mxfp8.FLOATS or tensor.layout != torch.strided:
        return None
    return _dense_order(*(tuple(map(compat.expression, numbers)) for numbers in (tensor.shape, tensor.stride())))


@functools.lru_cache(maxsize=1 << 12)
def _dense_order(*layout: tuple[Any, ...]) -> tuple[int, ...] | None:
    shape, strides = ([_sampled(number) for number in numbers] for numbers in layout)
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    expected = 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != expected:
            return None
        expected *= shape[dim]
    return tuple(order)


def _sampled(number: Any) -> int:
    return number if isinstance(number, int) else int(number.xreplace(dict.fromkeys(number.free_symbols, _SAMPLE)))


class Packer:
    """Traces each distinct pack and unpack once. With `for_inductor`, the ops are decomposed as Inductor expects."""

    def __init__(self, for_inductor: bool) -> None:
        self._for_inductor = for_inductor
        self._traces: dict[Hashable, fx.Graph] = {}

    def pack(self, graph: fx.Graph, source: fx.Node) -> list[fx.Node]:
        """The data and scales of a node, added at the graph's insertion point."""
        return self._inline(graph, "pack", functools.partial(mxfp8.pack, compiled=self._for_inductor), [source])

    def unpack(self, graph: fx.Graph, parts: Sequence[fx.Node], like: Tensor) -> fx.Node:
        """A node with the type and layout of `like`."""
        order = memory_order(like)
        assert order is not None
        function = functools.partial(mxfp8.unpack, dtype=like.dtype, order=order)
        return self._inline(graph, (like.dtype, order), function, parts)[0]

    def _inline(
        self, graph: fx.Graph, kind: Hashable, function: Callable[..., Any], sources: Sequence[fx.Node]
    ) -> list[fx.Node]:
        values = [source.meta["val"] for source in sources]
        key = kind, repr([(value.shape, value.stride(), value.dtype, value.device) for value in values])
        if key not in self._traces:
            self._traces[key] = compat.trace(function, values, self._for_inductor)
        traced = self._traces[key]
        results = graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True)))
        return list(compat.tree_leaves(results))
