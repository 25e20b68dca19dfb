"""What a span's loop takes, from the planner's own account of the ops that it runs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from recut.integrations import PACKED_MATMUL_OPS
from recut.ir.allocator import with_most_rounding
from recut.ir.graph import PRODUCTS, REPLAYED_EXCHANGES, Kernel, Op, Pin, Work
from recut.ir.sizes import Size, evaluate, product, total
from recut.ops.scratch import has_fixed_scratch
from recut.passes.drafts import JointStep, fake
from recut.passes.layout import dense_bytes
from recut.passes.loops.kernels import adds_to_fp32
from recut.passes.loops.needed_rows import host_read_launches
from recut.passes.loops.program import Part
from recut.passes.nodes import tensors
from recut.passes.spans.places import Place, Split
from recut.passes.symbols import size_of

_LONGER = 1 << 10  # the peak is also looked for with every symbol this many times larger, where a square may lead


class Tiling(NamedTuple):
    """An axis that has `length` steps. Each tile but the last takes a multiple of `multiple` of them."""

    length: Any
    multiple: int

    def share(self, size: Size, tiles: int) -> Size:
        """The part of a size that the longest tile has."""
        length, step = size_of(self.length), tiles * self.multiple
        return f"({size})*min({length},({length}+{step - 1})//{step}*{self.multiple})/max(1,{length})"


class _Buffer(NamedTuple):
    whole_bytes: Size
    is_tiled: bool


class Trace:
    """The buffers and the ops of a body, noted as it is written."""

    def __init__(self, step: JointStep, body: fx.Graph) -> None:
        self.step, self._body = step, body
        self.ops: list[Op] = []
        self.buffers: dict[fx.Node, list[_Buffer]] = {}
        self.whole_inputs: list[Size] = []
        self.products = 0  # how many the loop adds to sums for each tile
        self._scratch: dict[fx.Node, _Buffer] = {}
        self._bases: dict[fx.Node, fx.Node] = {}

    def note_tensor(self, tile: fx.Node, node: fx.Node, place: Place) -> None:
        """An input, of which the loop copies a tile, or a constant."""
        self.buffers[tile] = [_Buffer(dense_bytes(fake(node)), place.part is Part.TILE)]

    def base_of(self, tile: fx.Node) -> fx.Node:
        """The node whose storage a tile has."""
        return self._bases.get(tile, tile)

    def note_view(self, view: fx.Node) -> fx.Node:
        if view not in self.buffers and view not in self._bases and view.all_input_nodes:
            source = view.all_input_nodes[0]
            self._bases[view] = self.base_of(source)
        return view

    def note_op(self, made: fx.Node, node: fx.Node, split: Split) -> None:
        if made in self.buffers or made in self._bases or made.op == "placeholder":  # it does nothing to a tile
            return
        self.ops.append(op := self.step.graph.ops[self.step.position[node]])
        results = zip(tensors(node), split.results, strict=True)
        self.buffers[made] = [_Buffer(dense_bytes(result), place.part is Part.TILE) for result, place in results]
        self._scratch[made] = _Buffer(op.scratch_bytes, not has_fixed_scratch(op.target))
        if op.target in PACKED_MATMUL_OPS:  # each tile writes the unpacked weight, and reads it
            self.whole_inputs.append(product(2, op.scratch_bytes))

    def note_product(self, made: fx.Node, node: fx.Node) -> None:
        """A product that is added to its sum."""
        self.ops.append(self.step.graph.ops[self.step.position[node]])
        self.products += math.prod(fake(node).shape[:-2])
        self.buffers[made] = []
        if is_narrow(node) and fake(node).device.type == "cpu":
            self._scratch[made] = _Buffer(product(2, total(*map(dense_bytes, tensors(node.all_input_nodes)))), True)
        elif is_narrow(node) and not adds_to_fp32(fake(node)):  # it is made in parts, of under a byte for each element
            self._scratch[made] = _Buffer(math.prod(fake(node).shape[-2:]), False)

    @functools.cached_property
    def peaks(self) -> list[Counter[_Buffer]]:
        """The buffers that are live wherever the body may peak. The loop holds a tile's inputs throughout."""
        nodes = [node for node in self._body.nodes if node.op != "placeholder"]
        last = {self.base_of(source): node for node in nodes for source in node.all_input_nodes}
        live = Counter(buffer for node, some in self.buffers.items() if node.op == "placeholder" for buffer in some)
        moments = []
        for node in nodes:
            live.update(self.buffers.get(node, ()))
            if node in self.buffers or node.op == "output":
                moments.append(live + Counter([self._scratch[node]] if node in self._scratch else []))
            bases = set(map(self.base_of, (node, *node.all_input_nodes)))
            for base in (base for base in bases if last.get(base, node) is node and base.op != "placeholder"):
                live.subtract(self.buffers.get(base, ()))
        longer = {name: size * _LONGER for name, size in self.step.symbols.items()}
        found = [moment for symbols in (self.step.symbols, longer) for moment in _unsurpassed(moments, symbols)]
        return [moment for at, moment in enumerate(found) if moment not in found[:at]]

    def untiled_bytes(self) -> int:
        """The most that the body's own tensors would take with one tile, at the traced sizes."""
        given = (buffer for node, some in self.buffers.items() if node.op == "placeholder" for buffer in some)
        measure = _measure(self.step.symbols)
        return max(sum(measure(live)) for live in self.peaks) - sum(measure(Counter(given)))


def is_narrow(node: fx.Node) -> bool:
    """Whether a result has floats whose sum is kept in FP32."""
    return fake(node).is_floating_point() and fake(node).itemsize < torch.float32.itemsize


def _measure(symbols: Mapping[str, int]) -> Callable[[Counter[_Buffer]], tuple[int, int]]:
    """A function that gives the bytes of some buffers: those that tiles divide, and those that they do not."""
    size = functools.cache(lambda buffer: evaluate(buffer.whole_bytes, symbols))

    def measure(live: Counter[_Buffer]) -> tuple[int, int]:
        tiled = sum(size(buffer) * count for buffer, count in live.items() if buffer.is_tiled)
        return tiled, sum(size(buffer) * count for buffer, count in live.items() if not buffer.is_tiled)

    return measure


def _unsurpassed(moments: list[Counter[_Buffer]], symbols: Mapping[str, int]) -> Iterator[Counter[_Buffer]]:
    """The moments that no other exceeds in both kinds of bytes. Whatever a tile's length, one of them is the peak."""
    most_whole_bytes, sizes = -1, list(map(_measure(symbols), moments))
    for (_, whole_bytes), moment in sorted(zip(sizes, moments, strict=True), key=lambda pair: pair[0], reverse=True):
        if whole_bytes > most_whole_bytes:
            most_whole_bytes = whole_bytes
            yield moment


def _sum(sizes: Iterable[Size]) -> Size:
    return total(*(product(count, size) for size, count in Counter(sizes).items()))


def _largest(sizes: list[Size], has_symbols: bool) -> Size:
    text = f"max({','.join(map(str, sizes))})"
    return text if has_symbols else evaluate(text, {})


def loop_prices(trace: Trace, tiling: Tiling, is_compiled: bool) -> Callable[[Pin | None, Op, int], Op]:
    """A function that gives the planner's op for a loop, with some number of tiles."""
    graph, ops = trace.step.graph, trace.ops
    work = next((kind for kind in PRODUCTS[::-1] if any(op.work is kind for op in ops)), Work.ELEMENTWISE)
    flops = _sum(op.flops for op in ops if op.work in PRODUCTS)
    kernels = [op for op in ops if op.kernel is not Kernel.FUSED or not is_compiled]
    touched = (graph.values[value] for op in kernels for value in (*op.inputs, *op.outputs))
    moved_bytes = _sum(value.bytes for value in touched if value.bytes not in trace.whole_inputs)
    fixed = (buffer.whole_bytes for some in trace.buffers.values() for buffer in some if not buffer.is_tiled)
    streamed_bytes, peaks = _sum([*trace.whole_inputs, *(product(3, size) for size in fixed)]), trace.peaks
    launches = len(kernels) + sum(node.op == "placeholder" for node in trace.buffers)
    exchanges = [op for op in ops if op.work is Work.TRANSPORT]
    if exchanges:
        launches += trace.products + host_read_launches(graph.device == "cpu")
    exchanged_bytes = _sum(graph.values[op.inputs[0]].bytes for op in exchanges)

    def held_bytes(live: Counter[_Buffer], tiles: int) -> Size:
        tiled, whole = (
            _sum(buffer.whole_bytes for buffer in live.elements() if buffer.is_tiled == kind) for kind in (True, False)
        )
        size, count = total(tiling.share(tiled, tiles), whole), live.total()
        return with_most_rounding(size, count) if graph.caching_allocator else size

    def priced(pin: Pin | None, op: Op, tiles: int) -> Op:
        replayed = sum(op.backward and not exchange.backward for exchange in exchanges)
        return dataclasses.replace(
            op,
            work=work,
            flops=flops,
            pin=pin,
            scratch_bytes=_largest([held_bytes(live, tiles) for live in peaks], bool(graph.symbols)),
            inner_bytes=moved_bytes,
            inner_kernels=launches * tiles,
            streamed_bytes=product(tiles, streamed_bytes),
            exchanged_bytes=exchanged_bytes,
            group=exchanges[0].group if exchanges else "",
            arguments=(("tiles", tiles), *([(REPLAYED_EXCHANGES, replayed)] if replayed else ())),
        )

    return priced
