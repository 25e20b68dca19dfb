"""The classes that the released pickles name. They must keep their names and attributes."""

import torch
from torch import nn

import recut

WIDTH, HIDDEN, EXPERTS = 8, 32, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        return (query @ key.mT).softmax(-1) @ value


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / 3)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / 6)

    def forward(self, rows):
        return (rows @ self.up).tanh() @ self.down


class Routed(nn.Module):
    """Each expert picks half of the tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Experts()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        weights, tokens = self.router(x).sigmoid().T.topk(len(x) // 2)
        order = tokens.flatten().argsort()
        rows = self.experts(x[tokens]).flatten(0, 1)[order] * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, tokens.flatten()[order], rows)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.ffn = Attention(), Routed()

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.ffn(x)


@recut.recompute(policy="moe_expert")
class DecoratedBlock(Block):
    pass


class Model(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def batch():
    return torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(1))
