"""The `tile_attention` rewrite: runs attention, with the model's own kernels, on one group of heads at a time.

The span is all that works head by head between the projections: norms of the queries and keys, rotary embeddings,
repeated keys, and the kernel itself or the products and scans of a linear attention.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import sympy
from torch import fx

from recut.ir.graph import PRODUCTS, Work
from recut.options import TILE_ATTENTION
from recut.passes.alternatives import Offer, Site
from recut.passes.drafts import JointStep, NotApplicable, fake, shape_of_node
from recut.passes.loops.program import Part
from recut.passes.nodes import name_of_node, view_chain
from recut.passes.spans.axis import Axis, may_split
from recut.passes.spans.body import LoopWriter
from recut.passes.spans.costs import Tiling
from recut.passes.spans.free_ops import FreeOps
from recut.passes.spans.places import Place, Split, head_dimension, quotient, result_shapes, split_from
from recut.passes.spans.runs import Run, find_spans

_MOST_GROUPS = 8


def attention_sites(step: JointStep, free: FreeOps, is_compiled: bool) -> Iterator[Site]:
    """A site for each span that works head by head. `free` loses their ops."""
    for seed in free.seeds(functools.partial(_is_core, step)):
        axes = (Axis(step, seed, *found, functools.partial(_accepts, free, seed)) for found in _head_splits(seed))
        if (axis := next(filter(_divides_features, axes), None)) is None:
            continue
        for span in find_spans(axis):
            if any(_is_core(step, node) for node in span[0].members):
                free.take(node for run in span for node in run.members)
                path = step.common_path(span[0].members)
                yield Site(TILE_ATTENTION, path, functools.partial(_offer, axis, span, is_compiled))


def _is_core(step: JointStep, node: fx.Node) -> bool:
    op = step.graph.ops[step.position[node]]
    return (op.work is Work.ATTENTION or op.target in ("aten::bmm", "aten::baddbmm")) and may_split(step, node)


def _head_splits(seed: fx.Node) -> Iterator[tuple[Split, int]]:
    """The ways in which a kernel or a batched product may hold the heads, each with a factor of their count."""
    if "bmm" not in name_of_node(seed):
        query, dim = seed.all_input_nodes[0], head_dimension(seed)
        counts = [shape_of_node(operand)[dim] for operand in seed.all_input_nodes[:3]] if dim is not None else []
        if dim is not None and (unit := _least_factor([count for count in counts if count != 1])):
            yield from ((split, unit) for split in [split_from(seed, query, Place(Part.TILE, dim), unit)] if split)
        return
    left = seed.all_input_nodes[name_of_node(seed) == "aten::baddbmm"]
    shape = next((shape_of_node(view) for view in view_chain(left)[:2] if fake(view).dim() > 3), ())
    for dim in sorted(range(len(shape) - 2), key=lambda at: at == 0):
        place = Place(Part.TILE, 0, math.prod(shape[:dim]))
        if (unit := _least_factor([shape[dim]])) and (split := split_from(seed, left, place, unit)):
            yield split, unit


def _least_factor(counts: Sequence[object]) -> int | None:
    numbers = [count for count in counts if isinstance(count, int)]
    return min(sympy.primefactors(math.gcd(*numbers)), default=None) if len(numbers) == len(counts) else None


def _in_features(shape: Sequence[object], place: Place) -> bool:
    return place.part is Part.TILE and place.dim == len(shape) - 1


def _accepts(free: FreeOps, seed: fx.Node, node: fx.Node, split: Split) -> bool:
    """The span ends where the heads are one dimension with their features, as a projection has them."""
    is_projection = name_of_node(node) in ("aten::mm", "aten::addmm")
    return not is_projection and not _in_features(result_shapes(node)[0], split.results[0]) and free.allows(node, seed)


def _divides_features(axis: Axis) -> bool:
    """A kernel's heads are known. Of a product's batch, they are the part that comes from a projection's columns."""
    ops = (axis.step.graph.ops[axis.step.position[node]] for node in axis.splits)
    sources = (pair for node in axis.splits for pair in axis.sources(node))
    return any(op.work is Work.ATTENTION for op in ops) or any(
        _in_features(shape_of_node(node), place) for node, place in sources
    )


def _offer(axis: Axis, span: Sequence[Run], is_compiled: bool) -> Offer:
    step, members = axis.step, [node for run in span for node in run.members]
    places = [(shape_of_node(node), place) for op in members for node, place in axis.sources(op)]
    places += [pair for op in members for pair in zip(result_shapes(op), axis.splits[op].results, strict=True)]
    sizes = (quotient(shape[place.dim], place.outer) for shape, place in places if place.part is Part.TILE)
    groups = math.gcd(*(int(sympy.factor_terms(size).as_coeff_Mul()[0]) for size in set(sizes)))
    if len(span) == 1:
        raise NotApplicable("its backward does not work head by head")
    counts = sorted(
        {axis.unit, max(count for count in sympy.divisors(groups) if count <= max(_MOST_GROUPS, axis.unit))}
    )
    origin = next(node for node in members if step.graph.ops[step.position[node]].work in PRODUCTS)
    loops = (LoopWriter(axis, run, Tiling(groups, 1), is_compiled) for run in span if run.exits)
    return Offer("runs a group of heads at a time", [loop.draft(origin) for loop in loops], counts)
