"""Builds a model from a recipe: blocks, each a list of named moves over a pool of values of one shape.

A move is `function(block, a, b) -> value`, where `a` and `b` are earlier values, which gives residuals and skips.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

import recut
from tests.generated.crossing import exchange

WIDTH, EXPERTS, VOCAB = 8, 4, 80
calls = {"noisy": 0, "logged": 0}


@torch.library.custom_op("generated::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    """A test double for a kernel whose last bits vary from call to call."""
    calls["noisy"] += 1
    noise = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(calls["noisy"]))
    return x + 1e-13 * noise.to(x.device)


@torch.library.custom_op("generated::pair", mutates_args=())
def pair(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sin(), x.cos()


@torch.library.custom_op("generated::tally", mutates_args=("total",))
def tally(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x.abs().mean()


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda ctx, grad: grad)
register_flop_formula(torch.ops.generated.noisy)(lambda shape, **_: 1)
pair.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
pair.register_autograd(
    lambda ctx, sin, cos: sin * ctx.saved_tensors[1] - cos * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output),
)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(square := x * x)
        return square * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] * grad


@torch.compiler.nested_compile_region
def nested(x, weight):
    return (x @ weight).sin()


@recut.effect
def log(x):
    calls["logged"] += 1


MOVES = {
    "linear": lambda m, a, b: m.linear(a),
    "shared": lambda m, a, b: m.shared(a).tanh(),
    "wide": lambda m, a, b: m.down(F.gelu(m.up(a))),
    "add": lambda m, a, b: a + b,
    "gate": lambda m, a, b: a * b.sigmoid(),
    "relu": lambda m, a, b: a.relu(),
    "where": lambda m, a, b: torch.where(a > b + 0.01, a, 0.5 * b),
    "detach": lambda m, a, b: a * b.detach().tanh(),
    "softmax": lambda m, a, b: a.softmax(-1),
    "cumsum": lambda m, a, b: a.cumsum(-1) / 4,
    "layer_norm": lambda m, a, b: m.norm(a),
    "batch_norm": lambda m, a, b: m.batch_norm(a),
    "attention": lambda m, a, b: m.attention(a),
    "transposed": lambda m, a, b: m.linear(a.T.contiguous().T),
    "halves": lambda m, a, b: torch.cat([a.chunk(2, -1)[1], b[:, ::2]], -1),
    "expand": lambda m, a, b: a[:1].expand_as(a) * b,
    "same_view": lambda m, a, b: a.view(a.shape),
    "var_mean": lambda m, a, b: sum(torch.var_mean(a, -1, keepdim=True)) * b.tanh(),
    "max": lambda m, a, b: a.max(-1, keepdim=True).values * b.tanh(),
    "peak": lambda m, a, b: noisy(m.linear(a)).amax(-1, keepdim=True).expand_as(b),
    "spectrum": lambda m, a, b: torch.fft.irfft(torch.fft.rfft(a).square()).tanh(),
    "pool": lambda m, a, b: F.max_pool1d(F.conv1d(a.T[None], m.linear.weight[..., None]), 3, 1, 1)[0].T,
    "nested": lambda m, a, b: nested(a, m.linear.weight),
    "sort": lambda m, a, b: a.sort(dim=-1, stable=True).values,
    "pair": lambda m, a, b: pair(a)[0] * pair(b)[1],
    "function": lambda m, a, b: Cube.apply(a.tanh()),
    "in_place": lambda m, a, b: m.linear(a).add_(b).tanh_(),
    "dropout": lambda m, a, b: F.dropout(a, 0.3),
    "noise": lambda m, a, b: a * torch.randn_like(b),
    "shuffle": lambda m, a, b: a[torch.rand(a.shape[0], device=a.device).argsort()],
    "rrelu": lambda m, a, b: F.rrelu(m.linear(a), training=True),
    "sample": lambda m, a, b: a.gather(1, torch.multinomial(b.detach().softmax(-1), WIDTH, replacement=True)),
    "cond": lambda m, a, b: torch.cond(b.sum() > 0.01, torch.sin, lambda x: x.tanh() * 2, (a.contiguous(),)),
    "checkpoint": lambda m, a, b: checkpoint(lambda x: m.shared(x.sin()), a, use_reentrant=False),
    "region": lambda m, a, b: m.region(lambda x: F.dropout(m.linear(x), 0.2).sin(), a),
    "route": lambda m, a, b: m.moe(a),
}
# These end a graph, unless it is compiled with fullgraph=True, which only the first of them allows.
DYNAMIC = {"rows": lambda m, a, b: a.index_add(0, at := (b[:, 0] > 0).nonzero()[:, 0], m.linear(a[at]).tanh())}
BREAKING = {
    "break": lambda m, a, b: torch._dynamo.graph_break() or a.sin(),
    "branch": lambda m, a, b: m.linear(a) if b.sum().item() > 0.01 else a.cos(),  # a norm's sum is about 0
    "effect": lambda m, a, b: log(b) or a.sin(),
    "through_effect": lambda m, a, b: recut.effect(lambda x: x)(a) * recut.effect(torch.ones_like)(b).add_(1),
}


def _move(function):
    MOVES[function.__name__] = function


@_move
def write_view(m, a, b):
    value = m.linear(a)
    value[:, :3] *= b[:, 3:6].detach()
    value.T[5].zero_()
    return value.sin()


@_move
def read_then_write(m, a, b):
    value = (a + m.level).sin()
    m.level.add_(b.detach().mean(0))
    return value


@_move
def write_then_read(m, a, b):
    m.level.mul_(0.5).add_(b.detach().mean(0))
    return (a - m.level).cos()


@_move
def rebind(m, a, b):
    m.level = m.level * 0.9 + b.detach().std()
    return (a + m.level).sin()


@_move
def count(m, a, b):
    m.history.append(a.detach().mean())
    tally(m.total, b.detach())
    return a.tanh()


@_move
def stash(m, a, b):
    m.auxiliary = m.shared(b).softmax(-1).square().mean()
    return a.sin()


COLLECTIVE = {"exchange": lambda m, a, b: exchange(m.linear(exchange(a.sin()))).tanh()}
ALL = MOVES | DYNAMIC | BREAKING | COLLECTIVE
# With fullgraph=True and backend="eager", PyTorch refuses these in a region, since they set an attribute.
BEYOND_A_SUBGRAPH = ("rebind", "count", "stash", "route")
DRAWS = ("dropout", "noise", "shuffle", "rrelu", "sample", "region")
# A compiler drops what nothing reads. That would leave a generator or `noisy` in another state, or a policy unmatched.
_KEPT = (*DRAWS, "attention", "route", "peak")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, -1, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)

    def forward(self, rows, routes):
        return torch.bmm(rows[:, None], self.weight[routes])[:, 0].tanh()


class Routed(nn.Module):
    """Its router's scores tie but for their last bits, so a replay that decided again would route otherwise."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 1), Experts()
        self.register_buffer("load", torch.zeros(EXPERTS, dtype=torch.long))

    def forward(self, x):
        weights, routes = noisy(self.router(x).tanh().repeat(1, EXPERTS)).topk(2)
        routes, order = routes.flatten().sort(stable=True)
        self.load += F.one_hot(routes, EXPERTS).sum(0)
        rows = self.experts(x[order // 2], routes)[order.argsort()]
        return (rows.view(-1, 2, WIDTH) * weights[..., None]).sum(1)


class Block(nn.Module):
    has_regions = True

    def __init__(self, moves, shared):
        super().__init__()
        self.moves, self.shared, self.history, self.auxiliary = moves, shared, [], None
        self.linear, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.attention, self.moe = Attention(), Routed()
        self.register_buffer("level", torch.full((WIDTH,), 0.5))
        self.register_buffer("total", torch.zeros(()))

    def region(self, function, x):
        return recut.checkpoint(function, x) if self.has_regions else function(x)

    def forward(self, x, skip):
        values = [skip, x]
        for name, a, b in self.moves:
            values.append(ALL[name](self, values[-1 - a % len(values)], values[-1 - b % len(values)]))
        kept = (value for value, move in zip(values[2:], self.moves, strict=True) if move[0] in _KEPT)
        return sum(kept, x) + self.linear(values[-1]), values[len(values) // 2]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`blocks` holds each block's moves: a name, and how far back its two operands are. `again` repeats the first."""

    blocks: tuple
    again: bool = False
    frozen: bool = False
    has_logits: bool = False  # the head is wide enough to be tiled
    result: str = "tensor"  # or a "tuple" or a "dict", of the loss and the head's result

    def uses(self, names):
        return any(name in names for moves in self.blocks for name, _, _ in moves)


class Model(nn.Module):
    def __init__(self, recipe, kind=Block):
        super().__init__()
        shared, self.again, self.result = nn.Linear(WIDTH, WIDTH), recipe.again, recipe.result
        self.blocks = nn.ModuleList(kind(moves, shared) for moves in recipe.blocks)
        self.blocks[0].linear.requires_grad_(not recipe.frozen)
        self.head = nn.Linear(WIDTH, VOCAB if recipe.has_logits else WIDTH)

    def forward(self, x):
        skip = x
        for block in self.blocks:
            x, skip = block(x, skip=skip)
        if self.again:
            x, skip = self.blocks[0](x, skip=skip)
        logits = self.head(x)
        loss = (logits.logsumexp(-1) if logits.shape[-1] == VOCAB else logits.sin()).mean() + skip.cos().mean()
        return {"tensor": loss, "tuple": (loss, logits), "dict": {"logits": logits, "loss": loss}}[self.result]
