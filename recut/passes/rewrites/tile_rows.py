"""The `tile_rows` rewrite: runs all the work between two attention calls a few tokens at a time.

Backward computes each tile again, and each tile costs a pass over the weights and their gradients. So it is slower than
a plain replay, and serves where one block's own tensors set the peak, as at long context.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

from torch import fx

from recut.ir.graph import PRODUCTS, Work
from recut.ir.sizes import evaluate
from recut.options import TILE_ROWS
from recut.passes.alternatives import Offer, Site, declined_site
from recut.passes.drafts import JointStep, NotApplicable, fake, shape_of_node
from recut.passes.loops.program import ROW_MULTIPLE, Part
from recut.passes.nodes import name_of_node, view_chain
from recut.passes.patterns import RESHAPES
from recut.passes.spans.axis import Axis, may_split
from recut.passes.spans.body import LoopWriter
from recut.passes.spans.costs import Tiling
from recut.passes.spans.free_ops import FreeOps
from recut.passes.spans.places import Place, Split, split_from
from recut.passes.spans.routing import Routing, is_grouped_product, is_row_exchange
from recut.passes.spans.runs import Run, escaping, find_spans
from recut.passes.symbols import size_of

_TILE_COUNTS = (4, 16, 64)
_SMALL_TILE = 16  # more tiles gain little once each holds one part in this many of the largest result
_LEAST_GAIN = 2.5  # a loop's own tensors must come to this many of the largest that it gives
_SEEDS = ("aten::mm", "aten::addmm", "aten::mean", "aten::var_mean", "aten::native_layer_norm", "aten::_fused_rms_norm")


def row_sites(step: JointStep, free: FreeOps, is_compiled: bool) -> Iterator[Site]:
    """A site for each span that works token by token, among the ops that `free` still has."""
    for seed in free.seeds(lambda node: name_of_node(node) in _SEEDS or is_grouped_product(node)):
        for axis, span in _spans(step, free, seed, with_exchanges=False):
            yield from _sites(axis, span, is_compiled)


def exchange_sites(step: JointStep, free: FreeOps) -> Iterator[Site]:
    """A site for each span that reaches across a routed layer's exchanges. `free` keeps their ops.

    The ranks must offer the same ones whatever their sizes. Where they choose differently, the first listed is taken,
    so the most tiles come first.
    """
    exchanges, free = dict.fromkeys(filter(is_row_exchange, step.lowered.forward)), free.of_any_size()
    for seed in free.seeds(lambda node: name_of_node(node) in _SEEDS) if exchanges else ():
        is_beside_one = any(free.allows(exchange, seed) for exchange in exchanges)
        for axis, span in _spans(step, free, seed, with_exchanges=True) if is_beside_one else ():
            if not exchanges.keys().isdisjoint(members := span[0].members):
                yield Site(TILE_ROWS, step.common_path(members), functools.partial(_across_ranks, axis, span))
                exchanges = {node: None for node in exchanges if node not in members}
    for path in dict.fromkeys(map(step.path_of, exchanges)):
        yield declined_site(TILE_ROWS, path, "its tokens cannot be followed through its exchanges")


def _spans(step: JointStep, free: FreeOps, seed: fx.Node, with_exchanges: bool) -> list[tuple[Axis, list[Run]]]:
    """Those that the tokens of one op reach, in both passes. `free` loses their ops."""
    if (found := _token_split(step, seed)) is None:
        return []
    left_out: set[fx.Node] = set()
    while True:
        axis = Axis(step, seed, *found, functools.partial(_accepts, free, seed, left_out), with_exchanges)
        if not (more := escaping(axis, spans := find_spans(axis))):
            break
        left_out |= more
    free.take([*axis.splits, *left_out])
    return [(axis, span) for span in spans if any(run.is_backward for run in span)]


def _accepts(free: FreeOps, seed: fx.Node, left_out: Collection[fx.Node], node: fx.Node, split: Split) -> bool:
    return node not in left_out and free.allows(node, seed)


def _token_split(step: JointStep, seed: fx.Node) -> tuple[Split, object] | None:
    """A seed's split, and the length of the axis. That is the longest dimension that its rows were flattened from."""
    rows = seed.all_input_nodes[name_of_node(seed) == "aten::addmm"]
    if not may_split(step, seed) or fake(rows).dim() < 2:
        return None
    if is_grouped_product(seed):
        routing = Routing(lambda _: None, count := shape_of_node(rows)[0], with_exchanges=False)
        return (split := routing.split_grouped(seed, Place(Part.TILE))) and (split, count)
    chain = [rows]
    while name_of_node(chain[-1]) in RESHAPES and fake(chain[-1]).dim() == 2:
        chain.append(view_chain(chain[-1])[1])
    shape = shape_of_node(chain[-1])
    if len(shape) < 2 or shape[-1] != shape_of_node(rows)[-1]:
        chain, shape = chain[:1], shape_of_node(rows)
    dim = max(reversed(range(len(shape) - 1)), key=lambda at: evaluate(size_of(shape[at]), step.symbols))
    place: Place | None = Place(Part.TILE, dim)
    for view, source in zip(chain[-2::-1], chain[:0:-1], strict=True):
        place = place and (split := split_from(view, source, place, shape[dim])) and split.results[0]
    return place and (split := split_from(seed, rows, place, shape[dim])) and (split, shape[dim])


def _sites(axis: Axis, span: Sequence[Run], is_compiled: bool) -> list[Site]:
    """There is none if the span's own tensors are not much larger than those that it would have to hold whole."""
    step, path = axis.step, axis.step.common_path(span[0].members)
    is_one_sequence = all(place.outer == 1 for node in span[0].members for place in axis.splits[node].results)
    tiling = Tiling(axis.unit, ROW_MULTIPLE if is_one_sequence else 1)
    try:
        loops = [LoopWriter(axis, run, tiling, is_compiled) for run in span if run.exits]
    except NotApplicable as error:
        return [declined_site(TILE_ROWS, path, str(error))]
    whole_bytes = max(step.bytes_of(node) for run in span for node in run.exits)
    ratio = max(loop.trace.untiled_bytes() for loop in loops) / max(1, whole_bytes)
    return [Site(TILE_ROWS, path, functools.partial(_offer, axis, span, loops, ratio))] if ratio > _LEAST_GAIN else []


def _offer(axis: Axis, span: Sequence[Run], loops: Sequence[LoopWriter], ratio: float) -> Offer:
    step, length = axis.step, axis.unit
    counts = [count for count in _TILE_COUNTS if count == _TILE_COUNTS[0] or count < _SMALL_TILE * ratio]
    if isinstance(length, int):
        counts = [count for count in counts if length >= count * loops[0].tiling.multiple]
    if not counts:
        raise NotApplicable(f"it has only {length} rows")
    ops = {node: step.graph.ops[step.position[node]] for node in span[0].members}
    if any(op.work is Work.GROUPED_MATMUL for op in ops.values()):
        what = "a routed layer" if any(op.target == "aten::sort" for op in ops.values()) else "the experts"
    else:
        widths = [shape_of_node(node)[-1] for node, op in ops.items() if op.target in _SEEDS[:2]]
        given = {size for node in span[0].exits for size in shape_of_node(node)[-1:] if isinstance(size, int)}
        is_wider = any(isinstance(width, int) and width > max(given, default=width) for width in widths)
        what = "a dense MLP" if is_wider else "projections and norms"
    return Offer(f"replays and differentiates {what}", [loop.draft(_origin(step, span)) for loop in loops], counts)


def _across_ranks(axis: Axis, span: Sequence[Run]) -> Offer:
    loops = (LoopWriter(axis, run, Tiling(axis.unit, 1), is_compiled=False) for run in span if run.exits)
    drafts = [loop.draft(_origin(axis.step, span)) for loop in loops]
    return Offer("replays and differentiates a routed layer with its exchanges", drafts, _TILE_COUNTS[::-1])


def _origin(step: JointStep, span: Sequence[Run]) -> fx.Node:
    """The op for which a span's loops stand in a plan: its largest product."""
    ops = {node: step.graph.ops[step.position[node]] for node in span[0].members}
    return max(ops, key=lambda node: (ops[node].work in PRODUCTS, evaluate(ops[node].flops, step.symbols)))
