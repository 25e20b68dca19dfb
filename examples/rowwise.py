"""Expert parallelism over gloo, with the dispatched rows in a recut.BufferPool.

Run: torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.rowwise

A block that keeps its activations leases a slot from forward to backward. A block that is recomputed takes scratch.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn

import recut

BLOCKS, TOKENS, WIDTH = 4, 64, 32


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    out = rows.new_empty(sum(received), WIDTH)
    dist.all_to_all_single(out, rows.contiguous(), received, sent)
    return out


class RemoteExpert(torch.autograd.Function):
    """Sends rows to their expert's rank, applies the expert, and brings the results home."""

    @staticmethod
    def forward(ctx, rows: Tensor, weight: Tensor, sent: list[int], received: list[int], pool) -> Tensor:
        ctx.lease, ctx.splits = pool.acquire(), (sent, received)
        arrived = ctx.lease.tensor[: sum(received)]
        dist.all_to_all_single(arrived, rows, received, sent)
        ctx.save_for_backward(arrived, weight)
        return exchange(arrived @ weight, received, sent)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        arrived, weight = ctx.saved_tensors
        sent, received = ctx.splits
        grad = exchange(grad, sent, received)
        weight_grad = arrived.T @ grad
        ctx.lease.release()
        return exchange(grad @ weight.T, received, sent), weight_grad, None, None, None


class Block(nn.Module):
    """One expert on each rank, and one route for each token."""

    def __init__(self, pool: recut.BufferPool) -> None:
        super().__init__()
        self.pool = pool
        self.router = nn.Linear(WIDTH, dist.get_world_size())
        self.expert = nn.Parameter(torch.randn(WIDTH, WIDTH) * WIDTH**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        weights, routes = self.router(x).softmax(-1).max(-1)
        order, sent = routes.argsort(stable=True), routes.bincount(minlength=dist.get_world_size())
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        rows = RemoteExpert.apply(x[order], self.expert, sent.tolist(), received.tolist(), self.pool)
        return x + rows[order.argsort()].tanh() * weights[:, None]


def step(**options: object) -> tuple[int, Tensor]:
    """The slots that are leased between forward and backward, and the gradients."""
    torch.manual_seed(0)
    pool = recut.BufferPool(BLOCKS, (dist.get_world_size() * TOKENS, WIDTH))
    model = recut.apply(nn.Sequential(*(Block(pool) for _ in range(BLOCKS))), **options)
    torch.manual_seed(1 + dist.get_rank())
    loss = model(torch.randn(TOKENS, WIDTH)).square().mean()
    leased = pool.leased
    loss.backward()
    assert pool.leased == 0
    return leased, torch.cat([weight.grad.flatten() for weight in model.parameters()])


def main() -> None:
    dist.init_process_group("gloo")
    expected = step()[1]
    for options in ({"policy": "none"}, {"policy": "selected_blocks", "blocks": [0, 1]}, {"policy": "per_block"}):
        leased, gradients = step(**options)
        if dist.get_rank() == 0:
            error = (gradients - expected).abs().max().item()
            print(f"{options['policy']:16} {leased} of {BLOCKS} slots leased; largest gradient error {error:g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
