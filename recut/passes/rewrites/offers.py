"""Looks for the rewrites that the options allow, and offers each to the planner."""

from __future__ import annotations

from torch import fx

from recut.options import EXPERT_GRADIENT, SKIP_ROWS, TILE_ATTENTION, TILE_LOSS, TILE_ROWS, Compiler, Options
from recut.passes.alternatives import Offered, Site, declined_site, offer_alternatives
from recut.passes.drafts import JointStep
from recut.passes.heads.head import find_heads
from recut.passes.lower import Lowered
from recut.passes.origins import Origins
from recut.passes.rewrites.expert_gradient import expert_sites
from recut.passes.rewrites.tile_attention import attention_sites
from recut.passes.rewrites.tile_loss import loss_sites
from recut.passes.rewrites.tile_rows import exchange_sites, row_sites
from recut.passes.spans.free_ops import FreeOps

_NOTHING_FOUND = {
    EXPERT_GRADIENT: "no product's rows are multiplied by routing weights that need a gradient",
    TILE_LOSS: "no product widens rows that row-wise work then reduces to a loss",
    TILE_ATTENTION: "no attention without dropout has several heads, and is large beside the gradients",
    TILE_ROWS: "no span of row-wise work has tensors that are large beside its own results and the gradients",
}


def offer_rewrites(joint: fx.Graph, lowered: Lowered, origins: Origins, options: Options, may_replay: bool) -> Offered:
    """The step with its alternatives. Those that may change a collective come first, so ranks number them alike.

    With `may_replay`, a wrapper may run the graph again, and has to see each of its collectives.
    """
    if not (allowed := options.offered_rewrites):
        return Offered(lowered)
    step, is_compiled = JointStep(joint, lowered), options.compiler is Compiler.INDUCTOR
    heads, free = find_heads(step) if TILE_LOSS in allowed else [], FreeOps(step, options)
    searches = {
        EXPERT_GRADIENT: expert_sites(step),
        TILE_LOSS: loss_sites(step, heads, options, is_compiled),
        TILE_ATTENTION: attention_sites(step, free, is_compiled),
        TILE_ROWS: row_sites(step, free, is_compiled),
    }
    sites: list[Site] = []
    for rewrite in filter(allowed.__contains__, searches):
        if rewrite == TILE_ROWS and not may_replay:
            sites[:0] = exchange_sites(step, free)
        sites += list(searches[rewrite]) or [declined_site(rewrite, "", _NOTHING_FOUND[rewrite])]
    if SKIP_ROWS in allowed and all(isinstance(head, str) for _, head in heads):
        sites.append(declined_site(SKIP_ROWS, "", "no head can run in tiles"))
    return offer_alternatives(step, sites, origins, options)
