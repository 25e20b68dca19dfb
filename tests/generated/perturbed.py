"""Tests the check by value on generated programs in FP32 and BF16, some with kernels whose last bits vary.

Each program first runs with nothing changed, and must raise no error. Then some state that no wrapper restores is
changed between forward and backward. That must raise, if without the check it moves a weight's gradient by over 1%.

`python -m tests.generated.perturbed FIRST LAST` takes the flags of `cases`, and counts the outcomes.
"""

import contextlib
import dataclasses
import random
import sys
from unittest import mock

import numpy
import torch

import recut
from recut.runtime.replay.value_check import ValueCheck
from tests.generated import cases, models
from tests.generated.models import WIDTH
from tests.runtime.replay.doubles import in_any_order, last_bits, repeatable, scaled_out_of_sight

STATE = {}  # a global container, whose entries no wrapper restores
MOVED = 0.01


def _like(values, tensor):
    return torch.as_tensor(values).to(tensor.device, tensor.dtype)


NOISE = {
    "last bits": lambda m, a, b: last_bits(m.linear(a)),
    "atomic sums": lambda m, a, b: in_any_order(m.up(a).unflatten(1, (WIDTH, -1))),
}
# Each of these does the same in every pass while `size` is zero.
CHANGES = {
    "number": lambda m, a, b: a * (1 + STATE["size"]),
    "scalar": lambda m, a, b: a * torch.tensor(1 + STATE["size"]),
    "offset": lambda m, a, b: a + STATE["size"],
    "other function": lambda m, a, b: a.exp() / 3 if STATE["size"] else a.tanh(),
    "table": lambda m, a, b: a * _like(1 + STATE["size"] * STATE["table"], a),
    "one row": lambda m, a, b: a * _like(1 + STATE["size"] * (numpy.arange(len(a)) == STATE["row"])[:, None], a),
    "one column": lambda m, a, b: a * _like(1 + STATE["size"] * (numpy.arange(WIDTH) == STATE["row"] % WIDTH), a),
    "generator": lambda m, a, b: a * _like(1 + STATE["size"] * STATE["generator"].normal(size=a.shape), a),
    "mask": lambda m, a, b: a.masked_fill(_like(STATE["table"] > 2 - 3 * STATE["size"], a).bool(), 0),
    "order": lambda m, a, b: a[torch.arange(len(a), device=a.device).roll(int(STATE["size"] > 0))],
    "hidden kernel": lambda m, a, b: scaled_out_of_sight(a, STATE),
}
assert models.ALL.keys().isdisjoint(NOISE | CHANGES)  # other generators share that table
models.ALL.update(NOISE | CHANGES)
_NOT_IN_BF16 = {"spectrum", "rrelu"}  # PyTorch has no such kernels, or not on every device


@dataclasses.dataclass(frozen=True)
class Program:
    case: cases.Case
    dtype: torch.dtype
    rows: int
    change: str
    size: float

    @property
    def is_noisy(self):
        return self.case.recipe.uses(NOISE)

    @property
    def summary(self):
        noise = "noisy" if self.is_noisy else "exact"
        return f"{self.case.summary}; {self.rows} rows in {self.dtype}, {noise}; {self.change} by {self.size:.2g}"


def generate(seed, compiler=None, device="cpu"):
    """A program whose every block is a wrapper, of uncompiled code unless a compiler is named."""
    draw, compiler = random.Random(f"perturbed {seed}"), compiler or "none"
    dtype, rows = draw.choice([torch.float32, torch.bfloat16]), draw.choice([24, 96, 400, 1500])
    options = draw.choice([{"policy": "per_block"}, {"policy": "per_block"}, {"policy": "chunk"}, {"budget": "min"}])
    way = (draw.choice(["apply", "apply", "reentrant"]), "nothing" if compiler == "none" else "blocks")
    names = [name for name in models.MOVES if name not in _NOT_IN_BF16 | {"cond", "nested"}]  # those two would compile
    noise = list(NOISE) if draw.random() < 0.5 else []
    change = draw.choice(list(CHANGES) if compiler == "none" else ["number", "scalar", "offset"])

    def moves(more):
        chosen = [*draw.choices(names, k=draw.randint(2, 5)), *draw.sample(noise, len(noise) // 2), *more]
        draw.shuffle(chosen)
        return tuple((name, draw.choice([0, 0, 0, 1]), draw.randrange(5)) for name in chosen)

    blocks = [moves([change]), *(moves([]) for _ in range(draw.randint(1, 2)))]
    draw.shuffle(blocks)
    compiler = "inductor" if compiler == "inductor" else "eager"
    case = cases.Case(models.Recipe(tuple(blocks)), options | {"capture": False}, way, compiler=compiler, device=device)
    return Program(case, dtype, rows, change, 10 ** draw.uniform(-2, 0))


def cross(program, seed):
    return program


def smaller(program):
    return [dataclasses.replace(program, case=case) for case in cases.smaller(program.case)]


def _gradients(program, size):
    """Those of a step in which the state changes by `size` after forward. Its forward is the same each time."""
    model = cases.build(program.case, program.case.options, program.dtype)
    generator = numpy.random.default_rng(0)
    STATE.update(
        size=0.0, table=generator.normal(size=WIDTH), row=generator.integers(program.rows), generator=generator
    )
    torch.manual_seed(1)
    loss = model(torch.randn(program.rows, WIDTH).to(program.case.device, program.dtype).requires_grad_())
    STATE["size"] = size
    loss.backward()
    return [weight.grad.double() for weight in model.parameters() if weight.grad is not None]


def _unchecked_gradients(program, size):
    """The kernels repeat their last bits from run to run here, so only the change moves the gradients."""
    with mock.patch.object(ValueCheck, "conclude"), repeatable():
        return _gradients(program, size)


def _moves_a_gradient(program):
    """A gradient that is zero but for rounding, such as that of a bias before a norm, does not count."""
    expected, got = _unchecked_gradients(program, 0.0), _unchecked_gradients(program, program.size)
    floor = MOVED * max(gradient.norm() for gradient in expected)
    return any((new - old).norm() > MOVED * max(old.norm(), floor) for new, old in zip(got, expected, strict=True))


def check(program):
    """Raises at a false alarm. Otherwise it says what became of the change."""
    torch.compiler.reset()
    _gradients(program, 0.0)
    precision = "FP32" if program.dtype is torch.float32 else "BF16"
    with contextlib.suppress(recut.ReplayError):
        if not _moves_a_gradient(program):
            return "no false alarm, and the change is harmless"
        _gradients(program, program.size)
        return f"missed in {precision}"
    return f"caught in {precision}"


if __name__ == "__main__":
    from tests.generated.runner import main

    main(sys.modules[__name__])
