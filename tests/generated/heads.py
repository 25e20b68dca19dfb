"""Generates heads with adapters, teachers, writes in place and masks, with near misses, against plain autograd.

`python -m tests.generated.heads FIRST LAST` runs those seeds, and takes the same flags as `cases`.
"""

import contextlib
import copy
import dataclasses
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import recut
from tests.generated import crossing
from tests.passes.rewrites.heads import VOCAB, WIDTH, Clip, log_probabilities
from tests.support import Residual, worst_error


def _taught(model, hidden):
    with torch.no_grad():
        return (3 * torch.tanh(F.linear(hidden.flip(-1), model.teacher) / 3)).log_softmax(-1)


def _own_guess(model, hidden):
    with torch.no_grad():
        return model.head(hidden).softmax(-1)


def _added_in_place(model, hidden):
    logits = model.head(hidden)
    logits += 2 * model.up(model.down(hidden))
    return logits


HEADS = {
    "plain": lambda model, hidden: model.head(hidden),
    "adapter": lambda model, hidden: model.head(hidden) + model.up(model.down(hidden)) * 2,
    "adapter in place": _added_in_place,
    "teacher": lambda model, hidden: _taught(model, hidden).mul_(0.5).add_(model.head(hidden)),
    "two heads of one weight": lambda model, hidden: model.head(hidden) - 0.5 * model.head(hidden.tanh()),
    "its own teacher": lambda model, hidden: model.head(hidden) + _own_guess(model, hidden),
    "other rows": lambda model, hidden: model.head(hidden) + model.head(hidden.transpose(0, 1)).transpose(0, 1),
}


def _written(write):
    def step(logits, labels):
        write(logits, labels)
        return logits

    return step


def _with_an_older_view(logits, labels):
    flat, doubled = logits.flatten(0, 1), logits * 2
    logits.div_(3)
    return flat.unflatten(0, labels.shape) + doubled


def _written_with_no_gradient(logits, labels):
    with torch.no_grad():
        logits.mul_(0.5)
    return logits


# Each gives logits of the same shape, which autograd has not saved.
ON_LOGITS = {
    "divided": lambda x, y: x.div_(1 + y[..., None] % 3),
    "scaled": _written(lambda x, y: x.__imul__(0.7)),
    "capped": lambda x, y: x.div_(2).tanh_() * 2,
    "clamped": lambda x, y: x.clamp_(max=0.4),
    "through a view": _written(lambda x, y: x.view(-1, VOCAB).sub_(torch.linspace(0, 1, VOCAB, device=x.device))),
    "an older view": _with_an_older_view,
    "one column set": _written(lambda x, y: x.__setitem__((..., 7), -9.0)),
    "some columns set": _written(lambda x, y: x.__setitem__((slice(None), slice(None), [1, -2]), -9)),
    "some rows set": _written(lambda x, y: x.__setitem__(y % 5 == 0, 0.0)),
    "normalised": lambda x, y: x - x.logsumexp(-1, keepdim=True),
    # Near misses.
    "some columns scaled": _written(lambda x, y: x[..., :200].mul_(2)),
    "some tokens scaled": _written(lambda x, y: x[:, 1:].mul_(2)),
    "a token set": _written(lambda x, y: x.__setitem__((slice(None), 3), 1.0)),
    "through detach": _written(lambda x, y: x.detach().mul_(0.5)),
    "with no gradient": _written_with_no_gradient,
    "added to a real tensor": lambda x, y: torch.ones(x.shape, device=x.device, dtype=x.dtype).add_(x),
}
ROWS = {
    "ignored": lambda x, y: F.cross_entropy(x.flatten(0, 1).float(), y.flatten(), reduction="none").view(y.shape),
    "gathered": log_probabilities,
    "less the partition": lambda x, y: x.gather(-1, y.clamp(min=0)[..., None])[..., 0] - x.logsumexp(-1),
    "divergence": lambda x, y: F.kl_div(x.log_softmax(-1), x.detach().mul(2).softmax(-1), reduction="none").sum(-1),
}


def _hooked_afterwards(rows, mask):
    loss = (rows * mask).sum()
    rows.register_hook(lambda gradient: gradient * 2)
    return loss


def _zeroed_through_a_view(rows, mask):
    rows = rows * 1
    rows.view(-1).masked_fill_(~mask.flatten(), 0)
    return rows.sum()


def _mask_changed_afterwards(rows, mask):
    rows = rows + (offsets := mask.float())
    offsets.neg_()
    return (rows * mask).sum()


# Each takes a result for each row, and the mask of the labelled ones.
TOTALS = {
    "mean": lambda x, m: x.mean(),
    "multiplied": lambda x, m: (x * m).sum() / m.sum().clamp(min=1),
    "selected": lambda x, m: torch.where(m, -x, 0).mean(),
    "shifted": lambda x, m: (x[:, :-1] * m[:, 1:]).sum(),
    "for each sequence": lambda x, m: (m * x).sum(-1).div(9).sigmoid().sum(),
    "two masks": lambda x, m: (x * m).sum() + 0.3 * (x * m.roll(1, 1)).sum(),
    "zeroed through a view": _zeroed_through_a_view,
    # Near misses.
    "and unmasked": lambda x, m: (x * m).sum() + x.square().mean(),
    "both branches": lambda x, m: torch.where(m, x, x / 2).sum(),
    "offset": lambda x, m: (x * m + 1).square().mean(),
    "its own weight": lambda x, m: (x * x * m).mean(),
    "divided by it": lambda x, m: (m / (x - 50)).sum(),
    "another row's mask": lambda x, m: (x.flip(1) * m).sum(),
    "indexed": lambda x, m: x[m].sum(),
    "through a Function": lambda x, m: (Clip.apply(x) * m).sum(),
    "hooked afterwards": _hooked_afterwards,
    "mask changed afterwards": _mask_changed_afterwards,
}
HOOKS = {
    "none": contextlib.nullcontext,
    "copying": lambda: torch.autograd.graph.saved_tensors_hooks(lambda it: it.detach().clone(), lambda it: it),
    "on the host": torch.autograd.graph.save_on_cpu,
}
OPTIONS = [{"policy": "none"}, {"budget": "min", "capture": False}, {"budget": "1GiB", "capture": False}]


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    head: str
    steps: tuple
    rows: str
    total: str
    options: dict
    way: str  # "graph", or where uncompiled code has its loss: "inside" or "outside"
    hooks: str = "none"
    dtype: torch.dtype = torch.float32
    compiler: str = "eager"
    device: str = "cpu"

    @property
    def summary(self):
        return f"{self.way}; {self.options}"


class Generated(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCAB, WIDTH), nn.ModuleList(Residual(WIDTH) for _ in range(2))
        self.head, self.down, self.up = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, 2), nn.Linear(2, VOCAB, bias=False)
        self.register_buffer("teacher", torch.randn(VOCAB, WIDTH) / 4)
        self.case = case

    def forward(self, tokens, labels):
        logits = HEADS[self.case.head](self, self.blocks[1](self.blocks[0](self.embed(tokens))))
        return logits if self.case.way == "outside" else _loss(self.case, logits, labels)


def _loss(case, logits, labels):
    for name in case.steps:
        logits = ON_LOGITS[name](logits, labels)
    return TOTALS[case.total](ROWS[case.rows](logits, labels), labels >= 0)


def generate(seed, compiler=None, device="cpu"):
    """With a compiler, or "none", the case takes a way that uses just that."""
    draw = random.Random(seed)
    head, rows, total, hooks = (draw.choice(list(table)) for table in (HEADS, ROWS, TOTALS, HOOKS))
    steps = tuple(draw.choices(list(ON_LOGITS), k=draw.randint(0, 2)))
    way = draw.choice(
        {None: ["inside", "outside"] * 2 + ["graph"], "none": ["inside", "outside"]}.get(compiler, ["graph"])
    )
    options = {} if way == "graph" else draw.choice(OPTIONS)
    if way == "graph" and total == "hooked afterwards":  # a graph cannot have such a hook
        total = "multiplied"
    dtype, compiler = (
        draw.choice([torch.float32] * 4 + [torch.bfloat16]),
        "inductor" if compiler == "inductor" else "eager",
    )
    return Case(
        seed, head, steps, rows, total, options | {"rewrites": "skip_rows"}, way, hooks, dtype, compiler, device
    )


def cross(case, seed):
    return case


def _train(case, model, call):
    """The losses of a few steps, of which the second has no label. Their gradients add up."""
    losses, generator = [], torch.Generator().manual_seed(case.seed)
    for share in (0.3, 0, 1):
        tokens, labels = torch.randint(VOCAB, (2, 4, 24), generator=generator).to(case.device).unbind()
        labels = labels.masked_fill(tokens >= share * VOCAB, -100)
        with HOOKS[case.hooks]():
            result = call(tokens, labels)
            loss = _loss(case, result, labels) if case.way == "outside" else result
        del result
        (-0.3 * loss).backward()
        losses.append(loss.detach().float())
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return losses


def check(case):
    """Raises unless the case matches plain autograd. In BF16, so small a model's error varies by half."""
    torch.compiler.reset()
    torch.manual_seed(case.seed)
    exact = Generated(case).to(case.device, case.dtype).float()
    plain, model = (copy.deepcopy(exact).to(case.dtype) for _ in range(2))
    if case.way == "graph":
        call = torch.compile(model, backend="recut", options={"compiler": case.compiler, **case.options})
    else:
        call = recut.apply(model, **case.options)
    expected, got = _train(case, plain, plain), _train(case, model, call)
    crossing.note_plans(model)
    if case.dtype is torch.float32:
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        assert (error := worst_error(model, plain)) <= 1e-4, f"a wrong gradient: it is off by {error}"
    else:
        _train(case, exact, exact)
        error, allowed = worst_error(model, exact), worst_error(plain, exact)
        assert error <= 1.5 * allowed, f"a wrong gradient: it is off by {error}, and the plain step by {allowed}"
    return "matched"


def smaller(case):
    """The cases that lack one thing which this one has."""
    changes = [{"head": "plain"}, {"rows": "gathered"}, {"total": "multiplied"}, {"hooks": "none"}]
    changes += [{"dtype": torch.float32}, *({"steps": case.steps[:at] + case.steps[at + 1 :]} for at in range(2))]
    return [less for change in changes if (less := dataclasses.replace(case, **change)) != case]


if __name__ == "__main__":
    from tests.generated.runner import main

    main(sys.modules[__name__])
