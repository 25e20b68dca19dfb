"""Generates blocks whose work may or may not split by tokens or by heads, and holds each against plain autograd.

`python -m tests.generated.spans FIRST LAST` runs those seeds, and takes the same flags as `cases`.
"""

import dataclasses
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import recut
from tests.generated import crossing
from tests.passes.rewrites.attentions import ATTENTIONS, Attention
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.passes.rewrites.heads import Clip
from tests.support import Stack, worst_error

WIDTH = 16


def _numbers(x, dim):
    return torch.arange(x.shape[dim], device=x.device).view([-1 if at == dim else 1 for at in range(x.dim())])


def _along_last(x, dim, function):
    """Flattened, since a fake kernel gets the strides of a transposed layer norm's gradient wrong."""
    moved = x.movedim(dim, -1)
    return function(moved.flatten(0, -2)).view(moved.shape).movedim(-1, dim)


# Each keeps a tensor's shape, and works along a dimension that may be the batch, the tokens, the heads or the features.
ALONG = {
    "softmax": lambda x, dim: x.softmax(dim) + x,
    "centre": lambda x, dim: x - x.mean(dim, keepdim=True),
    "sum": lambda x, dim: x + x.sum(dim).unsqueeze(dim) / 16,
    "deviation": lambda x, dim: x / (1 + x.var(dim, keepdim=True)),
    "largest": lambda x, dim: x - x.logsumexp(dim, keepdim=True),
    "running sum": lambda x, dim: x.cumsum(dim) / 4,
    "flip": lambda x, dim: x + x.flip(dim),
    "roll": lambda x, dim: x * x.roll(1, dim).sigmoid(),
    "first": lambda x, dim: x + x.select(dim, 0).unsqueeze(dim),
    "halves swapped": lambda x, dim: torch.cat(x.chunk(2, dim)[::-1], dim),
    "shifted": lambda x, dim: F.pad(x.movedim(dim, -1), (1, 0))[..., :-1].movedim(-1, dim) + x,
    "whole slice": lambda x, dim: x.narrow(dim, 0, x.shape[dim]).sin(),
    "numbered": lambda x, dim: x * (1 + _numbers(x, dim) % 3),
    "gathered": lambda x, dim: x.gather(dim, (_numbers(x, dim) // 2).expand_as(x)),
    "indexed": lambda x, dim: x.index_select(dim, _numbers(x, dim).flatten() // 2),
    "stacked": lambda x, dim: torch.stack([x, x.cos()], dim).sum(dim),
    "by its length": lambda x, dim: x * 16 / x.shape[dim],
    "layer norm": lambda x, dim: _along_last(x, dim, lambda it: F.layer_norm(it, it.shape[-1:])),
    "reinterpreted": lambda x, dim: x.movedim(dim, -1).reshape(x.shape).tanh(),
    "regrouped": lambda x, dim: x.flatten(dim).softmax(-1).reshape(x.shape) + x,
    "triangle": lambda x, dim: x.movedim(dim, -1).tril().movedim(-1, dim) + x,
    "written in place": lambda x, dim: x.clone().index_fill_(dim, _numbers(x, dim).flatten()[:1], 0),
    "total": lambda x, dim: x / (1 + x.square().mean()),
    "scaled by bits": lambda x, dim: x * ((_numbers(x, dim).int() % 2 + 127) * (1 << 23)).view(torch.float32),
    "clipped gradient": lambda x, dim: Clip.apply(x),
    "dropout": lambda x, dim: F.dropout(x, 0.25),
}
OPTIONS = [
    {"rewrites": ["tile_rows", "tile_attention"]},
    {"rewrites": ["tile_rows", "tile_attention"], "policy": "per_block"},
    {"rewrites": ["tile_rows"], "policy": "per_block"},
    {"rewrites": ["tile_rows", "tile_attention"], "budget": "min"},
]


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    attention: tuple  # its name, heads and key heads
    steps: tuple  # each one's place, name and dimension
    combine: str | None  # of a routed layer, if there is one
    options: dict
    way: str  # "static" and "dynamic" are one graph
    shapes: tuple  # each call's batch and length
    compiler: str = "eager"
    device: str = "cpu"

    @property
    def summary(self):
        return f"{self.way}; {self.options}"


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        name, *heads = case.attention
        self.steps, self.attend = case.steps, ATTENTIONS[name][0]
        self.attention = Attention(self.attended, *heads, width=WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.routed = Routed(COMBINES[case.combine][0], bias=case.seed % 2) if case.combine else None

    def changed(self, place, x):
        for name, dim in ((name, dim) for own, name, dim in self.steps if own == place):
            x = ALONG[name](x, dim % x.dim())
        return x

    def attended(self, q, k, v):
        return self.changed("heads", self.attend(self.changed("queries", q), self.changed("keys", k), v))

    def forward(self, x):
        x = self.changed("residual", self.attention(x))
        x = x + self.down(self.changed("hidden", F.gelu(self.up(x))))
        return x if self.routed is None else self.routed(x.flatten(0, 1)).view_as(x)


def generate(seed, compiler=None, device="cpu"):
    draw = random.Random(seed)
    names = [name for name in ALONG if name != "dropout" or compiler != "inductor"]  # which draws other numbers
    places = ["queries", "keys", "heads", "residual", "hidden", "hidden"]
    steps = tuple((draw.choice(places), draw.choice(names), draw.randrange(12)) for _ in range(draw.randint(1, 4)))
    attention = draw.choice(list(ATTENTIONS)), *draw.choice([(8, 4), (8, 8), (4, 2)])
    way = {None: draw.choice(["static", "static", "dynamic", "apply"]), "none": "apply"}.get(compiler, "static")
    first = draw.choice([2, 4, 8]), draw.choice([64, 72])  # sizes that often equal a width or a count of heads
    shapes = (first,) if way == "static" else (first, (3, 50))
    combine = draw.choice(list(COMBINES)) if draw.random() < 0.4 else None
    compiler = "inductor" if compiler == "inductor" else "eager"
    return Case(seed, attention, steps, combine, draw.choice(OPTIONS), way, shapes, compiler, device)


def cross(case, seed):
    accumulates = case.way != "apply" and random.Random(f"cross {seed}").random() < 0.3
    return dataclasses.replace(case, options=case.options | {"accumulate": accumulates})


def _trained(case, options):
    torch.compiler.reset()
    torch.manual_seed(case.seed)
    model = Stack(lambda: Block(case), count=1).to(case.device)
    if options is not None and case.way == "apply":
        recut.apply(model, **options)
    elif options is not None:
        own = {"compiler": case.compiler, **options}
        model.compile(backend="recut", options=own, fullgraph=True, dynamic=case.way == "dynamic")
    losses = []
    for shape in case.shapes:
        losses.append(model(torch.randn(*shape, WIDTH).to(case.device).requires_grad_()))
        losses[-1].backward()
    return model, losses


def check(case):
    reference, expected = _trained(case, None)
    model, losses = _trained(case, case.options)
    crossing.note_plans(model)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    largest = max(weight.grad.norm() for weight in reference.parameters() if weight.grad is not None)
    for weight, plain in zip(model.parameters(), reference.parameters(), strict=True):
        if plain.grad is not None and plain.grad.norm() < largest / 1000:  # it may be zero but for rounding
            assert (weight.grad - plain.grad).norm() < 1e-6 * largest, "a wrong gradient"
            weight.grad = plain.grad
    assert worst_error(model, reference) <= 1e-3, "a wrong gradient"
    return "matched"


def smaller(case):
    """The cases that lack one thing which this one has."""
    changes = [{"combine": None}, {"attention": ("fused", 8, 4)}, {"shapes": case.shapes[:1]}, {"compiler": "eager"}]
    changes += [{"steps": case.steps[:at] + case.steps[at + 1 :]} for at in range(len(case.steps))]
    return [less for change in changes if (less := dataclasses.replace(case, **change)) != case]


if __name__ == "__main__":
    from tests.generated.runner import main

    main(sys.modules[__name__])
