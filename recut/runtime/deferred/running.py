"""Runs a chain's tiled graphs as one node of autograd."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import scope
from recut.compat.autograd import retains_graph, saved_data_of
from recut.compat.deferring import unobserved, without_saved_tensor_hooks
from recut.compat.tensors import storage_key
from recut.ops import tensors_in
from recut.passes.loops.loop import counting_flops
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import CopyOnWrite, check_in_backward
from recut.runtime.deferred.tiled import TiledChain

# The ops of a recorded step in which a chain's tiles run.
LOOP_TARGETS = ("recut::tiled", "_TiledLossBackward", "_PendingLossBackward")


@dataclass(eq=False)
class TiledRun:
    """One run of a chain."""

    chain: TiledChain  # in its smallest tiles
    flops: int = 0  # those that its loops have spent so far
    is_late: bool = False  # it ran after the model had returned, so no recording saw it
    operand_bytes: int = 0  # what a late one holds: a copy of each operand, and the activations among them
    gradient_bytes: int = 0  # of the weights among those

    @property
    def has_history(self) -> bool:
        return bool(self.chain.graphs.untiled.gradients)


def run_tiled(
    call: RecordedCall, run: TiledRun, differentiable: Sequence[bool], copies: CopyOnWrite
) -> tuple[Tensor, ...]:
    """The results of a chain's last call. `differentiable` says which of them need a gradient."""
    with without_saved_tensor_hooks():  # backward begins with it, so another library could only waste a copy
        made: tuple[Tensor, ...] = _TiledLoss.apply(call, run, differentiable, copies, *call.edges(call.operands))
    _note(call, run, made)
    return made


def add_pending_placeholder(call: RecordedCall, run: TiledRun) -> None:
    """Gives a call that has yet to run the node that it would have, which `finish_pending` completes."""
    with unobserved(), torch.set_grad_enabled(call.layout.requires_grad):
        call.placeholder = _PendingLoss.apply(call, run, *call.edges(call.operands))


def finish_pending(call: RecordedCall, run: TiledRun, copies: CopyOnWrite) -> Tensor:
    """The values of such a call."""
    node: Any = call.placeholder.grad_fn or types.SimpleNamespace()
    (result,), node.late_saves = _forward(node, call, run, copies)
    _note(call, run, [call.placeholder])
    return result


def _note(call: RecordedCall, run: TiledRun, results: Sequence[Tensor]) -> None:
    check_in_backward(call.operands, results)
    run.operand_bytes = sum(one.held.nbytes * (1 if one.tensor.is_leaf else 2) for one in call.operands)
    run.gradient_bytes = sum(
        one.held.nbytes for one in call.operands if one.layout.requires_grad and one.tensor.is_leaf
    )
    if (budget := scope.current.budget) is not None:
        budget.note_tiles(results, *run.chain.scratch_bytes())


@contextlib.contextmanager
def _running(run: TiledRun, device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), counting_flops() as flops:  # the graphs have their own casts
        yield
    run.flops += sum(flops)


def _forward(ctx: Any, call: RecordedCall, run: TiledRun, copies: CopyOnWrite) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and the tensors that backward needs. All else that it needs is left on `ctx`."""
    graphs, held = run.chain.graphs, [operand.held for operand in call.operands]
    ctx.tiles = run.chain.grown(run.chain.settings.room_bytes or 0).alternative.tiles
    with copies.paused(), _running(run, held[0].device):  # the graph writes to no operand
        made = graphs.forward(ctx.tiles, *held, *run.chain.sizes.values())
    results, saves = made[: graphs.result_count], made[graphs.result_count :]
    ctx.numbers, storages = [save for save in saves if not isinstance(save, Tensor)], set(map(storage_key, held))
    shared = [save for save in tensors_in(saves) if storage_key(save) in storages]
    ctx.reads_operands = graphs.replays or bool(shared)
    copies.protect(shared if copies.is_watching else ())
    return [result.detach() for result in results], tensors_in(saves)  # a view could not be written in place


def _save(ctx: Any, call: RecordedCall, run: TiledRun, differentiable: Sequence[bool], saves: Sequence[Tensor]) -> None:
    own = call.to_save()
    ctx.call, ctx.run, ctx.differentiable, ctx.call_saves, ctx.late_saves = call, run, differentiable, len(own), []
    ctx.usual_edges = len(call.operands)  # tells a recording that the placeholders get no gradient
    ctx.save_for_backward(*own, *saves)


class _TiledLoss(torch.autograd.Function):
    """Its inputs are the chain's operands, and then the placeholders that its last call reads.

    Backward gives its gradients to the operands, in tiles, or else whole to what the last call reads.
    """

    @staticmethod
    def forward(
        ctx: Any, call: RecordedCall, run: TiledRun, differentiable: Sequence[bool], copies: CopyOnWrite, *edges: Tensor
    ) -> tuple[Tensor, ...]:
        results, saves = _forward(ctx, call, run, copies)
        _save(ctx, call, run, differentiable, saves)
        ctx.mark_non_differentiable(*(one for one, needs in zip(results, differentiable, strict=True) if not needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        call, graphs, count = ctx.call, ctx.run.chain.graphs, ctx.call_saves
        if tangents[0] is None:
            gradients = []
        # Tiles have no graph, and no whole gradient of the logits.
        elif torch.is_grad_enabled() or ctx.tiles is None or any(earlier.is_watched for earlier in call.chain[:-1]):
            gradients = call.gradients(ctx.saved_tensors[:count], tangents)
        else:
            # Unless backward reads an operand, a write to one since forward does no harm, and is not checked for.
            saved = ctx.saved_tensors if ctx.reads_operands else saved_data_of(ctx)
            if graphs.replays:
                call.check_saved(saved[:count])
            given = [tangent.contiguous() for tangent in itertools.compress(tangents, ctx.differentiable)]
            with _running(ctx.run, saved[0].device):
                made = graphs.backward(ctx.tiles, *ctx.numbers, *saved[count:], *ctx.late_saves, *given)
            gradients = [*made[: len(call.operands)], *[None] * len(call.sources)]
        ctx.late_saves = ctx.late_saves if retains_graph() else []
        return *[None] * (len(ctx.needs_input_grad) - len(gradients)), *gradients


class _PendingLoss(_TiledLoss):
    """The same node, made before its forward has run. If that never does, it can differentiate only whole."""

    @staticmethod
    def forward(ctx: Any, call: RecordedCall, run: TiledRun, *edges: Tensor) -> Tensor:  # type: ignore[override]
        _save(ctx, call, run, [True], ())
        ctx.tiles = None
        ctx.set_materialize_grads(False)
        return call.layout._replace(requires_grad=False).empty().zero_()
