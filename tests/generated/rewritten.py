"""Generates heads and expert layers, with near misses among them, and holds each against plain autograd.

`python -m tests.generated.rewritten FIRST LAST` runs those seeds, and takes the same flags as `cases`.
"""

import dataclasses
import functools
import math
import random
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import recut
from benchmarks.model import MoE, Shape
from recut.save_methods.mxfp8 import Mxfp8
from tests.generated import crossing
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.passes.rewrites.heads import LOSSES, VOCAB, WIDTH, Clip
from tests.passes.rewrites.test_tile_rows import ACTIVATIONS, Mlp
from tests.runtime.paths import held_bytes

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

# The way in, and what is compiled. "dynamic" is the whole model, with symbolic shapes.
WAYS = [("backend", "model"), ("backend", "model"), ("backend", "dynamic"), ("apply", "nothing")]
MORE_WAYS = [(entry, compiled) for entry in ("apply", "decorator") for compiled in ("nothing", "model", "blocks")]
PARALLEL = "expert parallel"
# Each edge makes a call's tokens, its labels and the scale of its loss from ordinary tokens and labels.
EDGES = {
    "no labels": lambda x, y: (x, torch.full_like(y, -100), 1),
    "no labels and an infinite scale": lambda x, y: (x, torch.full_like(y, -100), math.inf),
    "zero scale": lambda x, y: (x, y, 0),
    "infinite scale": lambda x, y: (x, y, math.inf),
    "NaN scale": lambda x, y: (x, y, math.nan),
    "empty batch": lambda x, y: (x[:0], y[:0], 1),
    "label out of range": lambda x, y: (x, y.masked_fill(x % 50 == 1, VOCAB), 1),
}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int  # of the weights and the tokens
    layers: tuple  # each one's name, and whether its experts have a bias
    steps: tuple
    losses: tuple
    head: tuple  # whether it has a bias, and whether it is tied
    options: dict
    way: tuple
    calls: tuple  # each one's sequence length, and the scale of its loss
    compiler: str = "eager"
    device: str = "cpu"
    returns_logits: bool = False
    edges: tuple = ()  # one more call for each, after the others
    keeps_results: bool = False  # the caller holds on to every call's result

    @property
    def summary(self):
        return f"{', '.join(self.way)}; {self.options}"


class Parallel(nn.Module):
    """The reference model's routed layer, whose rows go through all-to-alls with sizes that depend on data."""

    def __init__(self):
        super().__init__()
        self.moe = MoE(Shape(width=WIDTH, experts=4, top_k=2), dist.group.WORLD)

    def forward(self, x):
        return x + self.moe(x[None])[0]


def _layer(name, has_bias):
    if name in COMBINES:
        return Routed(COMBINES[name][0], has_bias)
    return Parallel() if name == PARALLEL else Mlp(ACTIVATIONS[name][0])


class Generated(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.steps, self.losses, self.returns_logits = case.steps, case.losses, case.returns_logits
        has_bias, is_tied = case.head
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=has_bias)
        self.blocks = nn.ModuleList(_layer(*layer) for layer in case.layers)
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        x = self.embed(tokens).flatten(0, 1)
        for block in self.blocks:
            x = block(x)
        logits = self.head(F.rms_norm(x, (WIDTH,)).unflatten(0, tokens.shape) / 4)
        for name in self.steps:
            logits, labels = STEPS[name](logits, labels)
        loss = sum(LOSSES[name][0](logits, labels) for name in self.losses) + 0.01 * x.square().mean()
        return {"loss": loss, "logits": logits} if self.returns_logits else loss


def _suiting(ways, compiler):
    return [way for way in ways if compiler is None or (way[1] == "nothing") == (compiler == "none")]


def generate(seed, compiler=None, device="cpu"):
    """With a compiler, or "none", the case takes a way that uses just that."""
    draw = random.Random(seed)
    steps = draw.choices(list(ROW_WISE), k=draw.randint(0, 3))
    if draw.random() < 0.25:
        steps.insert(draw.randint(0, len(steps)), draw.choice(list(ACROSS_ROWS)))
    names = [name for name in LOSSES if device == "cpu" or name != "class weights"]  # which are on the CPU
    losses = draw.choices(names, k=draw.randint(1, 2))
    kinds, has_bias = draw.choices([*COMBINES, *ACTIVATIONS], k=2), draw.random() < 0.5
    layers = tuple((name, name in COMBINES and draw.random() < 0.3) for name in kinds)
    head, options, way = (has_bias, draw.random() < 0.3), draw.choice(OPTIONS), draw.choice(_suiting(WAYS, compiler))
    calls = tuple((length, draw.choice([1, -0.3])) for length in (24, 24 if way[1] == "model" else 40))
    compiler = "inductor" if compiler == "inductor" else "eager"
    edges, keeps_results = tuple(draw.sample(list(EDGES), 2)), draw.random() < 0.5
    case = Case(seed, layers, tuple(steps), tuple(losses), head, options, way, calls, compiler, device)
    return dataclasses.replace(case, edges=edges, keeps_results=keeps_results)


def cross(case, seed):
    """A case with more options and ways in. It draws apart from `generate`, whose seeds so keep their programs."""
    draw, layers, options = random.Random(f"cross {seed}"), case.layers, dict(case.options)
    ways = _suiting(MORE_WAYS, "none" if case.way[1] == "nothing" else case.compiler)
    way = draw.choice(ways) if draw.random() < 0.5 else case.way
    if draw.random() < 0.4:
        options["budget"] = draw.choice([0.1, 0.5, 2.0])
    if draw.random() < 0.5:
        options.pop("rewrites", None)
    if case.device == "cpu" and draw.random() < 0.3:
        layers = (layers[0], (PARALLEL, False))
    policies = [{"policy": "per_block"}, {"policy": "chunk"}, {"policy": "selected_blocks", "blocks": [1]}]
    policies += [{"policy": "modules", "modules": ["blocks.0"]}]
    policies += [{"policy": name} for name in ("moe_expert", "unpermute") if layers[1][0] == PARALLEL]
    options |= draw.choice(policies) if draw.random() < 0.3 else {}
    options = crossing.more_options(draw, options, case.device, largest={"seq": 48})
    if ("interleaved", False) in layers:  # its clamp's derivative is a step, which packing can round a value across
        options.pop("save_format", None)
    if returns_logits := draw.random() < 0.4:
        options |= {"outputs": ["loss"]} if draw.random() < 0.7 else {}
    # The first call gives the floor, so no later one is longer than was said. Wrappers follow a plan from the second.
    lengths = (24, 40) if "largest" in options else (40, 24) if way[1] in ("nothing", "dynamic") else (24, 24)
    calls = tuple((length, draw.choice([1, -0.3])) for length in (*lengths, lengths[0]))
    changes = {"layers": layers, "options": options, "way": way, "calls": calls, "returns_logits": returns_logits}
    return dataclasses.replace(case, **changes)


def _build(case, options):
    """With no options, the reference."""
    entry, compiled = case.way if options is not None else ("", "nothing")
    kind = recut.recompute(**options)(type("Decorated", (Generated,), {})) if entry == "decorator" else Generated
    torch.manual_seed(case.seed)
    model = kind(case).to(case.device)
    if entry == "apply":
        recut.apply(model, **options)
    for module in {"nothing": [], "blocks": model.blocks}.get(compiled, [model]):
        own = {"compiler": case.compiler, **(options if entry == "backend" else {})}
        is_dynamic = compiled == "dynamic" or "largest" in case.options
        module.compile(backend="recut", options=own, fullgraph=compiled != "blocks", dynamic=is_dynamic)
    return model


def _batch(case, length):
    tokens, labels = torch.randint(VOCAB, (2, 10, length)).to(case.device).unbind()
    return tokens.clone(), labels.masked_fill(tokens % 7 == 0, -100)


def _step(model, tokens, labels, scale):
    """The result's tensors, of which the first is the loss."""
    result = model(tokens, labels)
    results = list(result.values()) if isinstance(result, dict) else [result]
    (scale * results[0]).backward()
    return results


def _take_gradients(model):
    weights = dict(model.named_parameters())
    gradients = {name: torch.zeros_like(one) if one.grad is None else one.grad for name, one in weights.items()}
    model.zero_grad()
    return gradients


def _possible_edges(case):
    """A kernel that is generated, or on a GPU, ends the process at a bad label. An empty batch would be a new graph."""
    impossible = {
        "label out of range": case.compiler == "inductor" or case.device != "cpu",
        "empty batch": case.way[1] != "nothing",
    }
    return [name for name in case.edges if not impossible.get(name)]


def _at_edge(model, case, name):
    """The loss and the gradients, or None after an error."""
    try:
        loss, *_ = _step(model, *EDGES[name](*_batch(case, case.calls[0][0])))
    except (IndexError, RuntimeError) as error:
        if isinstance(error, recut.ReplayError | recut.BudgetError):
            raise
        return None
    return [loss.detach()], _take_gradients(model)


def _assert_holds_only_its_results(model, case):
    def step():
        results = _step(model, *inputs, 1)
        model.zero_grad()
        return [tensor for tensor in results if tensor is not None]

    inputs = _batch(case, case.calls[0][0])
    held, results = held_bytes(step)
    assert held <= sum(tensor.untyped_storage().nbytes() for tensor in results), f"{held} bytes outlive backward"


def _train(case, options):
    """The losses and the gradients of the ordinary calls together, and then of each edge."""
    torch.compiler.reset()
    model, losses, kept = _build(case, options), [], []
    for length, scale in case.calls:
        results = _step(model, *_batch(case, length), scale)
        if options is not None and "outputs" in options:
            assert results[1] is None
        losses.append(results[0].detach())
        kept += results if case.keeps_results else []
    crossing.note_plans(model)
    outcomes = [(losses, _take_gradients(model)), *(_at_edge(model, case, name) for name in _possible_edges(case))]
    if case.keeps_results and options is not None:
        _assert_holds_only_its_results(model, case)
    return outcomes


def _assert_same(outcome, reference, tolerance):
    (losses, got), (expected_losses, expected) = outcome, reference
    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=1e-4, equal_nan=True)
    finite = {name: gradient.isfinite() for name, gradient in expected.items()}
    largest = max(gradient[finite[name]].norm() for name, gradient in expected.items())
    for name, gradient in expected.items():
        assert torch.equal(got[name].isfinite(), finite[name]), f"a wrong gradient: {name} is finite in other places"
        error, size = (got[name] - gradient)[finite[name]].norm(), gradient[finite[name]].norm()
        assert error <= tolerance * (size + largest / 100), f"a wrong gradient: {name} is off by {error}"


def check(case):
    """Raises unless the case matches plain autograd. Packing may change a gradient by its tolerance, but no loss."""
    with crossing.surroundings((PARALLEL, False) in case.layers):
        expected = _train(case, None)
        if not torch.stack(expected[0][0]).isfinite().all():
            return "no finite loss"
        options = crossing.in_bytes(case.options, functools.partial(_train, case), Generated(case), case.device)
        got = _train(case, options)
    assert all(gradient.isfinite().all() for gradient in got[0][1].values()), "a wrong gradient: it is not finite"
    for name, outcome, reference in zip(["no edge", *_possible_edges(case)], got, expected, strict=True):
        assert (outcome is None) == (reference is None), f"only one of the two raises an error, with {name}"
        if reference is not None:
            _assert_same(outcome, reference, Mxfp8.tolerance if "save_format" in options else 1e-4)
    return "matched"


def smaller(case):
    """The cases that lack one thing which this one has."""
    changes = [{"compiler": "eager"}, {"head": (False, False)}, {"losses": ("plain",)}, {"calls": case.calls[:1]}]
    changes += [{"keeps_results": False}, {"edges": case.edges[1:]}, {"edges": case.edges[:-1]}]
    changes += [{"steps": case.steps[:at] + case.steps[at + 1 :]} for at in range(len(case.steps))]
    changes += [{"layers": (*case.layers[:at], ("gelu", False), *case.layers[at + 1 :])} for at in range(2)]
    changes += [{"options": options} for options in crossing.fewer_options(case.options)]
    return [less for change in changes if (less := dataclasses.replace(case, **change)) != case]


if __name__ == "__main__":
    from tests.generated.runner import main

    main(sys.modules[__name__])
