"""Context-parallel attention: torchrun --nproc-per-node 2 -m examples.stacks.context_parallel"""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor

import recut
from benchmarks.model import Attention, LanguageModel
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit


class GatheringAttention(Attention):
    """Each rank has a slice of the sequence, and gathers every slice's keys and values."""

    def forward(self, x: Tensor) -> Tensor:
        q, kv = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(1, 2, 0, 3, 4).split([1, 2], 1)
        gathered = collectives.all_gather_tensor_autograd(kv.contiguous(), 0, dist.group.WORLD)
        k, v = (part.permute(1, 2, 0, 3) for part in gathered.unbind(1))  # so that the gradient is contiguous
        causal = torch.ones(len(q), k.shape[2], dtype=torch.bool).tril(dist.get_rank() * len(q))
        mixed = F.scaled_dot_product_attention(q[:, 0].permute(1, 2, 0, 3), k, v, causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class ExchangingAttention(Attention):
    """Ranks trade their slices of the sequence for slices of the heads, and trade back afterwards."""

    def forward(self, x: Tensor) -> Tensor:
        def exchange(parts: Tensor) -> Tensor:
            return collectives.all_to_all_single_autograd(parts.contiguous(), None, None, dist.group.WORLD)

        ranks = dist.get_world_size()
        qkv = exchange(self.qkv(x).unflatten(-1, (3, ranks, self.heads // ranks, -1)).permute(3, 1, 2, 0, 4, 5))
        q, k, v = qkv.flatten(0, 1).permute(1, 2, 3, 0, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(exchange(mixed.unflatten(2, (ranks, -1)).movedim(2, 0)).permute(1, 3, 0, 2, 4).flatten(2))


def train(prepare: Prepare, attention: type[Attention] = GatheringAttention) -> History:
    torch.manual_seed(0)
    model = LanguageModel(SHAPE)
    for block in model.blocks:
        block.attention = attention(SHAPE)
    call = prepare(model)

    def step(index: int) -> None:
        call(*(part.chunk(dist.get_world_size(), 1)[dist.get_rank()].clone() for part in batch(index))).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)

    return fit(model, step)


if __name__ == "__main__":
    compare(train, lambda model: torch.compile(model, backend="recut", options={"policy": "attention"}, fullgraph=True))
    print(*recut.plans())
