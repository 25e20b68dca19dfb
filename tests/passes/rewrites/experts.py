"""Routed layers as real models write them, and near misses."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.model import grouped_mm, swiglu
from tests.passes.rewrites.heads import Clip

EXPERTS, TOP_K = 4, 2


def inverse(order):
    return torch.empty_like(order).index_put((order,), torch.arange(len(order), device=order.device))


def weighted_sum(rows, weights):
    return (rows.unflatten(0, weights.shape) * weights.unsqueeze(-1)).sum(1)


def added(rows, weights, order):
    scaled = rows * weights.flatten()[order, None]
    return rows.new_zeros(len(weights), rows.shape[1]).index_add(0, order // TOP_K, scaled)


# Each way from the experts' rows to the layer's result, and whether `expert_gradient` applies to it.
COMBINES = {
    "gathered": (lambda rows, weights, order: weighted_sum(rows[order.argsort()], weights), True),
    "inverted": (lambda rows, weights, order: weighted_sum(rows.index_select(0, inverse(order)), weights), True),
    "scattered": (
        lambda rows, weights, order: weighted_sum(torch.zeros_like(rows).index_put((order,), rows), weights),
        True,
    ),
    "added": (added, True),
    "in FP32": (
        lambda rows, weights, order: weighted_sum(rows[order.argsort()].double(), weights).to(rows.dtype),
        True,
    ),
    "masked": (lambda rows, weights, order: added(rows.masked_fill(order[:, None] % 5 == 0, 0), weights, order), True),
    "batched product": (
        lambda rows, weights, order: (weights[:, None] @ rows[order.argsort()].unflatten(0, weights.shape))[:, 0],
        True,
    ),
    "squashed": (lambda rows, weights, order: weighted_sum(rows.tanh()[order.argsort()], weights), False),
    "normalised": (lambda rows, weights, order: weighted_sum(F.normalize(rows[order.argsort()]), weights), False),
    "repeated rows": (lambda rows, weights, order: weighted_sum(rows[order // 2], weights), False),
    "filled with one": (
        lambda rows, weights, order: added(rows.masked_fill(order[:, None] % 5 == 0, 1), weights, order),
        False,
    ),
    "clipped gradient": (lambda rows, weights, order: weighted_sum(Clip.apply(rows)[order.argsort()], weights), False),
    "read twice": (lambda rows, weights, order: added(rows, weights, order) + rows.square().mean(), False),
    "frozen router": (lambda rows, weights, order: added(rows, weights.detach(), order), False),
}


class Routed(nn.Module):
    def __init__(self, combine=added, bias=False, width=16, hidden=24):
        super().__init__()
        self.router, self.combine = nn.Linear(width, EXPERTS), combine
        self.up = nn.Parameter(torch.randn(EXPERTS, width, 2 * hidden) * width**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, hidden, width) * hidden**-0.5)
        self.bias = nn.Parameter(torch.randn(EXPERTS, width)) if bias else None

    def forward(self, x):
        weights, routes = self.router(x).softmax(-1).topk(TOP_K)
        experts, order = routes.flatten().sort(stable=True)
        offsets = (experts[:, None] == torch.arange(EXPERTS, device=x.device)).sum(0).cumsum(0).int()
        rows = grouped_mm(swiglu(grouped_mm(x[order // TOP_K], self.up, offsets)), self.down, offsets)
        return x + self.combine(rows if self.bias is None else rows + self.bias[experts], weights, order)
