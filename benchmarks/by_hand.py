"""A model as a specialist would rewrite it: the same weights and gradients, with less to keep.

The loss is tiled, with its gradient made in forward. In the reference model, the routing weights scale the experts'
hidden rows, so that combine's output is never read again. That changes forward's rounding, which recut does not.
"""

from __future__ import annotations

import types

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor, nn

from benchmarks.model import MoE, grouped_mm, swiglu

TILES = 8


@torch.library.custom_op("by_hand::tiled_loss", mutates_args=())
def _tiled_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mean cross-entropy and its gradients. It is one op, so that no compiler fuses the tiles back together."""
    count = len(targets)
    loss, to_hidden, to_weight = hidden.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(weight)
    for rows, wanted, out in zip(hidden.chunk(TILES), targets.chunk(TILES), to_hidden.chunk(TILES), strict=True):
        scores, at = rows @ weight.T, (torch.arange(len(rows), device=rows.device), wanted)
        scores -= scores.amax(-1, keepdim=True)
        loss -= scores[at].sum()
        total = scores.exp_().sum(-1, keepdim=True)
        loss += total.log().sum()
        scores /= total * count
        scores[at] -= 1 / count
        torch.mm(scores, weight, out=out)
        to_weight.addmm_(scores.T, rows)
        del scores
    return loss / count, to_hidden, to_weight


_tiled_loss.register_fake(lambda hidden, weight, _: (hidden.new_empty(()), *map(torch.empty_like, (hidden, weight))))


class TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        loss, *gradients = _tiled_loss(hidden, weight, targets)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        to_hidden, to_weight = ctx.saved_tensors
        return to_hidden * grad, to_weight * grad, None


def _experts(moe: MoE, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    offsets = counts.cumsum(0).int()
    hidden = swiglu(grouped_mm(rows, moe.experts.up, offsets)) * weights.unsqueeze(-1)
    return grouped_mm(hidden, moe.experts.down, offsets)


def _across_ranks(moe: MoE, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    arriving = collectives.all_to_all_single(counts, None, None, moe.group).view(moe.ranks, -1)
    sent, received = counts.view(moe.ranks, -1).sum(1).tolist(), arriving.sum(1).tolist()
    rows, weights = (collectives.all_to_all_single_autograd(x, received, sent, moe.group) for x in (rows, weights))
    experts = torch.arange(moe.local, device=rows.device).repeat(moe.ranks)
    order = experts.repeat_interleave(arriving.flatten(), output_size=rows.shape[0]).argsort(stable=True)
    rows = _experts(moe, rows[order], weights[order], arriving.sum(0))[order.argsort()]
    return collectives.all_to_all_single_autograd(rows, sent, received, moe.group)


def _moe_forward(moe: MoE, x: Tensor) -> Tensor:
    tokens = x.flatten(0, 1)
    weights, routes, counts = moe.router(tokens)
    order = routes.argsort(stable=True)
    run = _experts if moe.group is None else _across_ranks
    rows = run(moe, tokens[order // moe.router.top_k], weights.flatten()[order], counts)
    return (rows[order.argsort()].unflatten(0, weights.shape).sum(1) + moe.shared(tokens)).view_as(x)


def scale_hidden_rows(model: nn.Module) -> None:
    """Rewrites each routed layer of the reference model."""
    for module in model.modules():
        if isinstance(module, MoE):
            module.forward = types.MethodType(_moe_forward, module)
