"""Runs a chain of recorded calls as the `tile_loss` rewrite would in a graph."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.deferring import with_joint_graph
from recut.compat.joint import decompositions_of
from recut.ir.graph import Graph, Owner
from recut.ir.plan import Schedule
from recut.ir.sizes import evaluate
from recut.ops import tensors_in
from recut.options import TILE_LOSS, Compiler, Options
from recut.partitioner.planner import make_plan
from recut.passes.emit.graphs import emit
from recut.passes.lower import lower
from recut.passes.origins import Origins
from recut.passes.rewrites.offers import offer_rewrites
from recut.passes.rewrites.tile_loss import LOSS_OPS
from recut.runtime.deferred.calls import RecordedCall

# No plan exists yet when a step is first recorded, and that step must have the lowest peak. So a tile's temporaries
# may take as much as this many copies of the head's input, or as its weight, whatever the budget is.
_INPUT_COPIES = 8
_MOST_TILES = 32
_REMEMBERED = 512  # signatures
_OPTIONS = Options(compiler=Compiler.EAGER, rewrites=(TILE_LOSS,))


@dataclass(frozen=True)
class TiledChain:
    """The two passes of a chain, with loops over tiles."""

    forward: fx.GraphModule  # gives the results, and then the saves
    backward: fx.GraphModule  # takes the saves, and then the tangents of the results that need a gradient
    result_count: int
    description: str
    whole_bytes: int  # the most that the chain could take with no tiles
    backward_scratch_bytes: int  # the most that its backward allocates, besides the gradients that it gives


_CHAINS: OrderedDict[str, TiledChain | str] = OrderedDict()


def tile_chain(call: RecordedCall) -> TiledChain | str:
    """The tiled form of the chain that ends in a call, or the reason why it has none."""
    if (key := call.signature()) not in _CHAINS:
        hidden, weight = tensors_in(call.chain()[0].arguments)[:2]
        rewrite = functools.partial(_rewrite, tile_limit_bytes(hidden.nbytes, weight.nbytes))
        leaves = [it.detach().requires_grad_(it.requires_grad) for it in call.leaves()]
        _CHAINS[key] = with_joint_graph(
            lambda *some: tree_leaves(call.run(some)), leaves, decompositions_of(LOSS_OPS), rewrite
        )
        if len(_CHAINS) > _REMEMBERED:
            _CHAINS.popitem(last=False)
    return _CHAINS[key]


def tile_limit_bytes(input_bytes: int, weight_bytes: int) -> int:
    """The most that the temporaries of one tile should take, given the sizes of a head's operands."""
    return max(_INPUT_COPIES * input_bytes, weight_bytes)


def choose_tiles(graph: Graph, tile_bytes: int, sizes: Mapping[str, int]) -> int:
    """The alternative with the fewest tiles that each fit in `tile_bytes`, or else the one with the most."""
    levels = [  # of the form that is offered first, which is the cheaper
        at
        for at, it in enumerate(graph.alternatives)
        if it.form == graph.alternatives[0].form and it.tiles <= _MOST_TILES
    ]

    def scratch_bytes(index: int) -> int:
        return max(evaluate(op.scratch_bytes, sizes) for _, ops in graph.alternatives[index].replacements for op in ops)

    return next((index for index in levels if scratch_bytes(index) <= tile_bytes), levels[-1])


def _rewrite(tile_bytes: int, joint: fx.GraphModule, count: int) -> TiledChain | str:
    origins = Origins((), (), frozenset())
    offered = offer_rewrites(joint.graph, lower(joint, count, (), origins, _OPTIONS, False), origins, _OPTIONS)
    graph = offered.graph
    if not graph.alternatives:
        return graph.declined[-1][2]
    chosen = choose_tiles(graph, tile_bytes, {})
    lowered = offered.take([chosen])
    schedule = make_plan(lowered.graph, _OPTIONS).schedule
    whole_bytes = sum(evaluate(it.bytes, {}) for it in graph.values if it.owner is Owner.STEP)
    halves = emit(joint, lowered, schedule, count, _OPTIONS)
    scratch_bytes = _backward_scratch_bytes(lowered.graph, schedule)
    return TiledChain(*halves, count, graph.alternatives[chosen].description, whole_bytes, scratch_bytes)


def _backward_scratch_bytes(graph: Graph, schedule: Schedule) -> int:
    """The temporaries of a tile, and every value on the way to the gradients."""
    ops = [graph.ops[index] for index in schedule.steps]
    between = {value for op in ops for value in op.outputs}.difference(graph.gradients)
    tile_bytes = max((evaluate(op.scratch_bytes, {}) for op in ops), default=0)
    return tile_bytes + sum(evaluate(graph.values[value].bytes, {}) for value in between)


def run_tiled(call: RecordedCall, tiled: TiledChain, differentiable: Sequence[bool]) -> tuple[Tensor, ...]:
    """The results of a chain's last call. `differentiable` says which of them need a gradient."""
    hidden, *head = tensors_in(call.chain()[0].arguments)

    def own(leaf: Tensor) -> Tensor:
        """Autograd would not have saved a constant such as a prior, so the model may update it after the loss."""
        is_small = leaf.dim() == 1 or leaf.numel() <= hidden.numel()
        is_constant = not leaf.requires_grad and all(leaf is not it for it in (hidden, *head))
        return leaf.clone() if is_small and is_constant else leaf

    made: tuple[Tensor, ...] = _TiledLoss.apply(call, tiled, differentiable, *map(own, call.leaves()))
    if (recorder := scope.forward_recorder()) is not None:
        recorder.note_backward_scratch(made, tiled.backward_scratch_bytes)
    return made


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: RecordedCall, tiled: TiledChain, differentiable: Sequence[bool], *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        with torch.autocast(leaves[0].device.type, enabled=False):  # the graph has its own casts
            made = tiled.forward(*leaves)
        ctx.call, ctx.tiled, ctx.differentiable, ctx.leaf_count = call, tiled, differentiable, len(leaves)
        ctx.save_for_backward(*leaves, *made[tiled.result_count :])
        results = tuple(it.detach() for it in made[: tiled.result_count])  # a view could not be written in place
        ctx.mark_non_differentiable(*(it for it, needs in zip(results, differentiable, strict=True) if not needs))
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled() or ctx.call.is_watched:  # tiles have no graph, and no whole gradient of the logits
            return None, None, None, *ctx.call.gradients(saved[: ctx.leaf_count], tangents)
        given = [it.contiguous() for it in itertools.compress(tangents, ctx.differentiable)]
        with torch.autocast(saved[0].device.type, enabled=False):
            return None, None, None, *ctx.tiled.backward(*saved[ctx.leaf_count :], *given)
