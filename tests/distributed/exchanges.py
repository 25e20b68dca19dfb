"""Expert-parallel layers as real models write them, and near misses whose rows depend on the rest of the batch."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn

from benchmarks.model import grouped_mm, swiglu
from tests.passes.rewrites.experts import added, inverse, weighted_sum

LOCAL, TOP_K, WIDTH = 2, 2, 16  # the first is the count of one rank's experts


def expert_count():
    return LOCAL * dist.get_world_size()


def count(keys, groups):
    return keys.new_zeros(groups).scatter_add(0, keys, torch.ones_like(keys))


class Exchange:
    """The all-to-alls of rows that are sorted by groups with these counts."""

    def __init__(self, counts):
        self.ranks = dist.get_world_size()
        self.arriving = collectives.all_to_all_single(counts, None, None, dist.group.WORLD).view(self.ranks, -1)
        self.sent, self.received = counts.view(self.ranks, -1).sum(1).tolist(), self.arriving.sum(1).tolist()

    def out(self, rows):
        return collectives.all_to_all_single_autograd(rows, self.received, self.sent, dist.group.WORLD)

    def back(self, rows):
        return collectives.all_to_all_single_autograd(rows, self.sent, self.received, dist.group.WORLD)

    def experts_of(self, rows, table=None):
        """Each received row's expert, from the counts."""
        if table is None:
            table = torch.arange(self.arriving.shape[1], device=rows.device).repeat(self.ranks)
        return table.repeat_interleave(self.arriving.flatten(), output_size=rows.shape[0])


def by_counts(layer, x, weights, routes, between=lambda rows: rows, table=None, counts=lambda both: both.sum(0)):
    exchange, order = Exchange(count(routes, expert_count())), routes.argsort(stable=True)
    layer.load += exchange.arriving.sum(0)
    rows = exchange.out(x[order // TOP_K])
    inner = exchange.experts_of(rows, table).argsort(stable=True)
    rows = layer.experts(between(rows[inner]), counts(exchange.arriving))[inner.argsort()]
    return weighted_sum(exchange.back(rows)[order.argsort()], weights)


def weights_sent_along(layer, x, weights, routes):
    exchange, order = Exchange(count(routes, expert_count())), routes.argsort(stable=True)
    rows, scales = exchange.out(x[order // TOP_K]), exchange.out(weights.flatten()[order])
    inner = exchange.experts_of(rows, torch.arange(expert_count(), device=x.device) % len(layer.up)).argsort(
        stable=True
    )
    rows = layer.experts(rows[inner], exchange.arriving.sum(0)) * scales[inner, None]
    rows = exchange.back(torch.zeros_like(rows).index_put((inner,), rows))
    return rows[inverse(order)].unflatten(0, weights.shape).sum(1)


def routes_sent_along(layer, x, weights, routes):
    local = len(layer.up)
    ranks = routes // local
    exchange, order = Exchange(count(ranks, expert_count() // local)), ranks.argsort(stable=True)
    rows = exchange.out(x[order // TOP_K])
    own = collectives.all_to_all_single(routes[order] % local, exchange.received, exchange.sent, dist.group.WORLD)
    inner = own.argsort(stable=True)
    rows = layer.experts(rows[inner], count(own, local))[inverse(inner)]
    return weighted_sum(exchange.back(rows)[order.argsort()], weights)


def added_to_tokens(layer, x, weights, routes):
    exchange, order = Exchange(count(routes, expert_count())), routes.argsort(stable=True)
    rows = exchange.out(x[order // TOP_K])
    inner = exchange.experts_of(rows).argsort(stable=True)
    return added(exchange.back(layer.experts(rows[inner], exchange.arriving.sum(0))[inner.argsort()]), weights, order)


def one_mlp_for_each_rank(layer, x, weights, routes):
    exchange, order = Exchange(count(routes, expert_count())), routes.argsort(stable=True)
    rows = swiglu(exchange.out(x[order // TOP_K]) @ layer.up[0]) @ layer.down[0]
    return weighted_sum(exchange.back(rows)[order.argsort()], weights)


def never_put_back(layer, x, weights, routes):
    exchange, order = Exchange(count(routes, expert_count())), routes.argsort(stable=True)
    rows = exchange.out(x[order // TOP_K])
    rows = layer.experts(rows[exchange.experts_of(rows).argsort(stable=True)], exchange.arriving.sum(0))
    return weighted_sum(exchange.back(rows)[order.argsort()], weights)


def sorted_by_other_keys(layer, x, weights, routes):
    exchange, order = Exchange(count(routes, expert_count())), (routes % 2).argsort(stable=True)
    rows = swiglu(exchange.out(x[order // TOP_K]) @ layer.up[0]) @ layer.down[0]
    return weighted_sum(exchange.back(rows)[order.argsort()], weights)


def _with(**changes):
    return lambda *given: by_counts(*given, **changes)


def _another_table(layer, x, *given):
    return by_counts(layer, x, *given, table=torch.arange(expert_count(), device=x.device) // 2)


def _within_capacity(rows):
    return rows * (torch.arange(rows.shape[0], device=rows.device) < 100)[:, None]


# Each layer, and whether its tokens can be tiled with their exchanges.
LAYERS = {
    "by counts": (by_counts, True),
    "weights sent along": (weights_sent_along, True),
    "routes sent along": (routes_sent_along, True),
    "added to tokens": (added_to_tokens, True),
    "one MLP for each rank": (one_mlp_for_each_rank, True),
    "never put back": (never_put_back, False),
    "sorted by other keys": (sorted_by_other_keys, False),
    "keys that the counts do not count": (_another_table, False),
    "counts by rank": (_with(counts=lambda both: both.sum(1)), False),
    "a capacity": (_with(between=_within_capacity), False),
    "scaled by the rows received": (_with(between=lambda rows: rows * 100 / (rows.shape[0] + 1)), False),
    "centred among the rows received": (_with(between=lambda rows: rows - rows.sum(0) / 100), False),
}


class ExpertParallel(nn.Module):
    """A block for any number of ranks. `load` is a metric of what its experts received."""

    def __init__(self, layer):
        super().__init__()
        self.norm, self.router, self.layer = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, expert_count()), layer
        self.up = nn.Parameter(torch.randn(LOCAL, WIDTH, 64) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(LOCAL, 32, WIDTH) * 32**-0.5)
        self.register_buffer("load", torch.zeros(LOCAL, dtype=torch.long))

    def experts(self, rows, counts):
        offsets = counts.cumsum(0).int()
        return grouped_mm(swiglu(grouped_mm(rows, self.up, offsets)), self.down, offsets)

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        weights, routes = self.router(tokens).softmax(-1).topk(TOP_K)
        return x + self.layer(self, tokens, weights, routes.flatten()).view_as(x)
