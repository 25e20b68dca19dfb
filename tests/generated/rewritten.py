"""Generates heads and expert layers, with near misses among them, and holds each against plain autograd.

`python -m tests.generated.rewritten FIRST LAST [COMPILER]` runs those seeds, and counts the rewrites that were taken.
"""

import collections
import copy
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import recut
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.passes.rewrites.heads import LOSSES, VOCAB, WIDTH, Clip
from tests.passes.rewrites.test_tile_rows import ACTIVATIONS, Mlp
from tests.support import compiled

# What may happen to the logits and the labels before a loss. Each gives the same ranks and the same vocabulary.
ROW_WISE = {
    "scale": lambda x, y: (x * 0.5, y),
    "cap": lambda x, y: (3 * (x / 3).tanh(), y),
    "clamp": lambda x, y: (x.clamp(-0.5, 0.5), y),
    "shift": lambda x, y: (x[:, :-1], y[:, 1:]),
    "drop a sequence": lambda x, y: (x[2:], y[:-2]),
    "normalise": lambda x, y: (x - x.mean(-1, keepdim=True), y),
    "largest": lambda x, y: (x - x.max(-1, keepdim=True).values.detach(), y),
    "temperature for each token": lambda x, y: (x / (1 + y[..., None] % 3), y),
    "temperature for each sequence": lambda x, y: (x / (1 + y[:, :1, None] % 3), y),
    "prior": lambda x, y: (x + torch.linspace(0, 1, VOCAB, device=x.device), y),
    "banned tokens": lambda x, y: (x.masked_fill(torch.arange(VOCAB, device=x.device) % 9 == 1, -20), y),
    "halves swapped": lambda x, y: (torch.cat(x.chunk(2, -1)[::-1], -1), y),
    "regrouped": lambda x, y: (x.reshape(2, -1, VOCAB), y.reshape(2, -1)),
    "there and back": lambda x, y: (x.transpose(1, 2).sin().transpose(1, 2), y),
    "detached factor": lambda x, y: (x * x.detach().sigmoid(), y),
    "clipped gradient": lambda x, y: (Clip.apply(x), y),
}
ACROSS_ROWS = {
    "centre": lambda x, y: (x - x.mean(1, keepdim=True), y),
    "first token": lambda x, y: (x + x[:, :1], y),
    "flip": lambda x, y: (x + x.flip(1), y),
    "total": lambda x, y: (x / (1 + x.square().mean()), y),
    "reinterpret": lambda x, y: (x.transpose(1, 2).reshape(x.shape), y),
    "swap": lambda x, y: (x.transpose(0, 1).reshape(x.shape), y),
}
STEPS = ROW_WISE | ACROSS_ROWS
OPTIONS = [
    {"rewrites": ["tile_loss", "expert_gradient"]},
    {"rewrites": ["tile_loss", "tile_rows"], "policy": "per_block"},
    {"rewrites": ["tile_loss", "expert_gradient"], "policy": "per_block", "accumulate": True},
    {"budget": "min"},
    {"budget": "min", "accumulate": True, "in_flight": 2},
]


class Generated(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.steps = draw.choices(list(ROW_WISE), k=draw.randint(0, 3))
        if draw.random() < 0.25:
            self.steps.insert(draw.randint(0, len(self.steps)), draw.choice(list(ACROSS_ROWS)))
        self.losses = draw.choices(list(LOSSES), k=draw.randint(1, 2))
        self.layers = draw.choices([*COMBINES, *ACTIVATIONS], k=2)
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=draw.random() < 0.5)
        self.blocks = nn.ModuleList(
            Routed(COMBINES[it][0], draw.random() < 0.3) if it in COMBINES else Mlp(ACTIVATIONS[it][0])
            for it in self.layers
        )
        if draw.random() < 0.3:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        x = self.embed(tokens).flatten(0, 1)
        for block in self.blocks:
            x = block(x)
        logits = self.head(F.rms_norm(x, (WIDTH,)).unflatten(0, tokens.shape) / 4)
        for name in self.steps:
            logits, labels = STEPS[name](logits, labels)
        return sum(LOSSES[name][0](logits, labels) for name in self.losses) + 0.01 * x.square().mean()


def check(seed, compiler="eager", device="cpu"):
    """Raises unless a seed's model matches plain autograd. Returns the rewrites of its last plan."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    reference = copy.deepcopy(model := Generated(draw).to(device))
    options, way = draw.choice(OPTIONS), draw.choice(["static", "static", "dynamic", "apply"])
    call = (
        recut.apply(model, **options)
        if way == "apply"
        else compiled(model, options, compiler, dynamic=way == "dynamic")
    )
    for length in (24, 24 if way == "static" else 40):
        tokens, labels = torch.randint(VOCAB, (2, 10, length)).to(device).unbind()
        inputs, scale = (tokens.clone(), labels.masked_fill(tokens % 7 == 0, -100)), draw.choice([1, -0.3])
        got, expected = call(*inputs), reference(*inputs)
        if not expected.isfinite():
            return {"no finite loss"}
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        torch.autograd.backward([scale * got, scale * expected])
    largest = max(it.grad.norm() for it in reference.parameters() if it.grad is not None)
    for (name, weight), other in zip(model.named_parameters(), reference.parameters(), strict=True):
        got, expected = (torch.zeros_like(it) if it.grad is None else it.grad for it in (weight, other))
        close = (got - expected).norm() <= 1e-4 * expected.norm() + 1e-6 * largest
        assert close, (name, way, options, model.layers, model.steps, model.losses)
    return {name for plan in recut.plans(model)[-1:] for name, _, _ in plan.rewrites}


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            counts.update(["matched", *check(seed, *sys.argv[3:])])
        except Exception as error:
            counts["failed"] += 1
            print(seed, type(error).__name__, str(error)[:400], flush=True)
    print(dict(counts))
