"""The passes that every joint graph goes through on its way to the planner, and the settings for its compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import fx

from recut.compat.compilers import inductor_modes, inductor_setting_names
from recut.compat.joint import read_sizes_in_forward
from recut.errors import OptionError, unknown
from recut.options import Compiler, Options
from recut.passes.alternatives import Offered
from recut.passes.lower import lower
from recut.passes.origins import Origins
from recut.passes.reorder import reorder_forward
from recut.passes.rewrites.accumulate import accumulate_gradients, noting_accumulation
from recut.passes.rewrites.cse import merge_duplicates
from recut.passes.rewrites.extrema import recompute_extrema
from recut.passes.rewrites.frozen_experts import drop_unread_weight_gradients
from recut.passes.rewrites.nested_regions import expose_aliases
from recut.passes.rewrites.offers import offer_rewrites
from recut.passes.rewrites.small_results import copy_small_results
from recut.passes.size_nodes import take_sizes_from_symbols


def lower_joint(
    joint: fx.GraphModule,
    outputs: int,
    static_inputs: Collection[int] | None,
    origins: Origins,
    options: Options,
    *,
    may_replay: bool = False,
    pins_unknown_ops: bool = False,
    replays_draws: bool = False,
) -> Offered:
    """The passes over the joint graph, and then the planner's graph with the alternatives that rewrites offer."""
    expose_aliases(joint.graph)
    merge_duplicates(joint.graph, origins, across_blocks=not options.recomputes)
    drop_unread_weight_gradients(joint.graph)
    recompute_extrema(joint.graph, fuses=options.compiler is Compiler.INDUCTOR)
    copy_small_results(joint.graph, outputs)
    if options.offered_rewrites:
        take_sizes_from_symbols(joint.graph)
    read_sizes_in_forward(joint.graph)
    if options.accumulate:
        accumulate_gradients(joint.graph, origins, fuses=options.compiler is Compiler.INDUCTOR)
    lowered = lower(joint, outputs, set(static_inputs or ()), origins, options, may_replay, replays_draws)
    lowered = reorder_forward(lowered) if options.compiler is Compiler.INDUCTOR else lowered
    lowered = lowered.with_unknown_ops_pinned() if pins_unknown_ops else lowered
    lowered = dataclasses.replace(lowered, graph=noting_accumulation(lowered.graph))
    offered = offer_rewrites(joint.graph, lowered, origins, options, may_replay)
    return dataclasses.replace(offered, lowered=offered.lowered.with_draws_unpinned()) if replays_draws else offered


def inductor_settings(options: Options) -> dict[str, Any]:
    """What `mode` and `inductor` come to."""
    modes, names = inductor_modes(), inductor_setting_names()
    if options.mode is not None and options.mode not in modes:
        raise unknown("mode", options.mode, modes)
    settings = {name.replace("-", "_"): value for name, value in options.inductor}
    for name in settings:
        if name not in names:
            raise unknown("Inductor setting", name, names)
    settings = {**modes[options.mode or "default"], **settings}
    if options.accumulate and settings.get("triton.cudagraphs"):
        raise OptionError("accumulate=True writes to .grad, whose address a CUDA graph would fix. Drop one of them.")
    if options.offload and settings.get("triton.cudagraphs"):
        raise OptionError("offload takes other host memory at each step, which a CUDA graph cannot. Drop one of them.")
    if options.offload and settings.get("allow_buffer_reuse"):
        raise OptionError(
            "with allow_buffer_reuse, Inductor could overwrite a tensor that is being offloaded. Drop it."
        )
    return settings
