"""The `tile_rows` rewrite: runs an MLP or the experts a few rows at a time, so their hidden rows never exist whole.

Backward computes each tile's hidden rows again, and each tile costs a pass over the weights and their gradients. So it
is slower than a plain replay, and serves where one layer's hidden rows set the peak, as at long context.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from recut.ir.graph import Work
from recut.ir.sizes import evaluate
from recut.options import TILE_ROWS, Options
from recut.passes.alternatives import Offer, Site
from recut.passes.drafts import JointStep, NotApplicable
from recut.passes.tiling.region import FoundRegion, WideRegion, replaying_loops

_TILE_COUNTS = (4, 16)
_SHARE_OF_GRADIENTS = 32  # hidden rows of under one part in this many of the gradients are not worth a loop


def least_hidden_bytes(step: JointStep, options: Options) -> int:
    """Hidden rows that are smaller than this could lower no peak by much, since every plan holds the gradients."""
    graph = step.graph
    may_grow = any(isinstance(symbol.size, int) for symbol in graph.symbols)
    if options.rewrites != "auto" or may_grow:
        return 0
    return sum(evaluate(graph.values[it].bytes, step.symbols) for it in set(graph.gradients)) // _SHARE_OF_GRADIENTS


def layer_sites(step: JointStep, regions: Iterable[FoundRegion], is_compiled: bool) -> Iterator[Site]:
    """A site for each pair of products with only row-wise work between them."""
    for seed, region in regions:
        assert isinstance(region, WideRegion)
        path = step.path_of(seed)
        is_grouped = step.graph.ops[step.position[seed]].work is Work.GROUPED_MATMUL
        layer = path if is_grouped else path.rpartition(".")[0]
        yield Site(TILE_ROWS, layer, functools.partial(_offer, region, is_grouped, is_compiled))


def _offer(region: WideRegion, is_grouped: bool, is_compiled: bool) -> Offer:
    if region.is_returned:
        raise NotApplicable("the model returns its hidden rows")
    form = f"replays and differentiates {'the experts' if is_grouped else 'a dense MLP'}"
    return Offer(form, replaying_loops(region, is_compiled), region.tile_counts(_TILE_COUNTS))
