"""Runs a chain of recorded calls as the `tile_loss` rewrite would in a graph."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import saved_data_of
from recut.compat.deferring import with_joint_graph
from recut.compat.tensors import storage_key
from recut.ir.graph import Graph, Op
from recut.ir.plan import Schedule
from recut.ir.sizes import evaluate
from recut.options import TILE_LOSS, Compiler, Options
from recut.partitioner.planner import make_plan
from recut.passes.emit.graphs import emit
from recut.passes.lower import lower
from recut.passes.origins import Origins
from recut.passes.rewrites.offers import offer_rewrites
from recut.passes.rewrites.tile_loss import REPLAYED, loss_decompositions
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import CopyOnWrite, check_in_backward

# No plan exists yet when a step is first recorded, and that step must have the lowest peak. So a tile's temporaries
# may take as much as this many copies of the head's input, or as its weight, whatever the budget is.
_INPUT_COPIES = 3
_LEAST_TILE_BYTES = 128 << 10  # even a CPU takes longer to launch a smaller tile's kernels than to run them
_REMEMBERED = 512  # signatures
_OPTIONS = Options(compiler=Compiler.EAGER, rewrites=(TILE_LOSS,))


@dataclass(frozen=True)
class TiledChain:
    """The two passes of a chain, with loops over tiles."""

    forward: fx.GraphModule  # gives the results, and then the saves
    backward: fx.GraphModule  # takes the saves, and then the tangents of the results that need a gradient
    result_count: int
    description: str
    replays: bool  # its backward computes the logits again
    whole_bytes: int  # the most that the chain could take with no tiles
    whole_forward_bytes: int  # the part of that which forward would make
    scratch_bytes: int  # the temporaries of one tile in forward
    backward_scratch_bytes: int  # the most that its backward allocates, besides the gradients that it gives


_CHAINS: OrderedDict[str, TiledChain | str] = OrderedDict()


def tile_chain(call: RecordedCall) -> TiledChain | str:
    """The tiled form of the chain that ends in a call, or the reason why it has none."""
    if (key := call.signature()) not in _CHAINS:
        tensors = [operand.tensor for operand in call.operands]
        hidden, weight = tensors[:2]
        rewrite = functools.partial(_rewrite, tile_limit_bytes(hidden.nbytes, weight.nbytes))
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        _CHAINS[key] = with_joint_graph(
            lambda *some: tree_leaves(call.run(some)), leaves, loss_decompositions(), rewrite
        )
        if len(_CHAINS) > _REMEMBERED:
            _CHAINS.popitem(last=False)
    return _CHAINS[key]


def tile_limit_bytes(input_bytes: int, weight_bytes: int) -> int:
    """The most that the temporaries of one tile should take, given the sizes of a head's operands."""
    return max(_INPUT_COPIES * input_bytes, weight_bytes, _LEAST_TILE_BYTES)


def choose_tiles(graph: Graph, tile_bytes: int, sizes: Mapping[str, int]) -> int:
    """The alternative with the fewest tiles that each fit in `tile_bytes`, or else are as small as a tile gets."""
    form = graph.alternatives[0].form  # the one that is offered first is the cheaper
    scratch_bytes = {
        index: max(evaluate(op.scratch_bytes, sizes) for _, ops in alternative.replacements for op in ops)
        for index, alternative in enumerate(graph.alternatives)
        if alternative.form == form
    }
    limit_bytes = max(tile_bytes, min(scratch_bytes.values()))
    return next(index for index, size in scratch_bytes.items() if size <= limit_bytes)


def _rewrite(tile_bytes: int, joint: fx.GraphModule, count: int) -> TiledChain | str:
    origins = Origins((), (), frozenset())
    offered = offer_rewrites(joint.graph, lower(joint, count, (), origins, _OPTIONS, False), origins, _OPTIONS)
    graph = offered.graph
    if not graph.alternatives:
        return graph.declined[-1][2]
    chosen = choose_tiles(graph, tile_bytes, {})
    lowered = offered.take([chosen])
    schedule = make_plan(lowered.graph, _OPTIONS).schedule
    return TiledChain(
        *emit(joint, lowered, schedule, count, _OPTIONS),
        result_count=count,
        description=graph.alternatives[chosen].description,
        replays=graph.alternatives[chosen].form == REPLAYED,
        whole_bytes=_made_bytes(graph, graph.ops),
        whole_forward_bytes=_made_bytes(graph, (op for op in graph.ops if not op.backward)),
        scratch_bytes=max(evaluate(op.scratch_bytes, {}) for op in lowered.graph.ops if not op.backward),
        backward_scratch_bytes=_backward_scratch_bytes(lowered.graph, schedule),
    )


def _made_bytes(graph: Graph, ops: Iterable[Op]) -> int:
    return sum(evaluate(graph.values[value].bytes, {}) for op in ops for value in op.outputs)


def _backward_scratch_bytes(graph: Graph, schedule: Schedule) -> int:
    """The temporaries of a tile, and every value on the way to the gradients."""
    ops = [graph.ops[index] for index in schedule.steps]
    between = {value for op in ops for value in op.outputs}.difference(graph.gradients)
    tile_bytes = max((evaluate(op.scratch_bytes, {}) for op in ops), default=0)
    return tile_bytes + sum(evaluate(graph.values[value].bytes, {}) for value in between)


def run_tiled(
    call: RecordedCall, tiled: TiledChain, differentiable: Sequence[bool], copies: CopyOnWrite
) -> tuple[Tensor, ...]:
    """The results of a chain's last call. `differentiable` says which of them need a gradient."""
    operands = call.operands
    made: tuple[Tensor, ...] = _TiledLoss.apply(call, tiled, differentiable, copies, *call.edges(operands))
    check_in_backward(operands, made)
    if (budget := scope.current.budget) is not None:
        budget.note_tiles(made, tiled.scratch_bytes, tiled.backward_scratch_bytes)
    return made


class _TiledLoss(torch.autograd.Function):
    """Its inputs are the chain's operands, and then the placeholders that its last call reads.

    Backward gives its gradients to the operands, in tiles, or else whole to what the last call reads.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: RecordedCall,
        tiled: TiledChain,
        differentiable: Sequence[bool],
        copies: CopyOnWrite,
        *edges: Tensor,
    ) -> tuple[Tensor, ...]:
        held = [operand.held for operand in call.operands]
        with torch.autocast(held[0].device.type, enabled=False):  # the graph has its own casts
            made = tiled.forward(*held)
        results, saves = made[: tiled.result_count], made[tiled.result_count :]
        ctx.call, ctx.tiled, ctx.differentiable, ctx.usual_edges = call, tiled, differentiable, len(held)
        own, storages = call.to_save(), set(map(storage_key, held))
        ctx.save_for_backward(*own, *saves)
        shared = [save for save in saves if storage_key(save) in storages]
        ctx.call_saves, ctx.reads_operands = len(own), tiled.replays or bool(shared)
        copies.protect(shared)
        results = tuple(result.detach() for result in results)  # a view could not be written in place
        ctx.mark_non_differentiable(*(one for one, needs in zip(results, differentiable, strict=True) if not needs))
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        call, count = ctx.call, ctx.call_saves
        # Tiles have no graph, and no whole gradient of the logits.
        if torch.is_grad_enabled() or any(earlier.is_watched for earlier in call.chain):
            gradients = call.gradients(ctx.saved_tensors[:count], tangents)
        else:
            # Unless backward reads an operand, a write to one since forward does no harm, and is not checked for.
            saved = ctx.saved_tensors if ctx.reads_operands else saved_data_of(ctx)
            if ctx.tiled.replays:
                call.check_saved(saved[:count])
            given = [tangent.contiguous() for tangent in itertools.compress(tangents, ctx.differentiable)]
            with torch.autocast(saved[0].device.type, enabled=False):
                gradients = [*ctx.tiled.backward(*saved[count:], *given), *[None] * len(call.sources)]
        return *[None] * (len(ctx.needs_input_grad) - len(gradients)), *gradients
