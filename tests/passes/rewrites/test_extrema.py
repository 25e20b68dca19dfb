"""A derivative that looks for a maximum among its inputs finds it, though the inputs were replayed and it was saved."""

import copy

import pytest
import torch
from torch import nn

import recut
from tests.generated.models import noisy
from tests.support import Stack, assert_matches, one_step, worst_error

EXTREMA = {
    "amax": lambda x: x.amax(-1, keepdim=True),
    "min": lambda x: x.min(),
    "median": lambda x: x.median(),
    "norm": lambda x: x.norm(float("inf"), dim=-1, keepdim=True),
    "scatter_reduce": lambda x: x[:1].scatter_reduce(0, torch.zeros_like(x, dtype=torch.long), x, "amax"),
    "segment_reduce": lambda x: torch.segment_reduce(x, "max", lengths=torch.tensor([3, len(x) - 3]), unsafe=True),
}


class Peak(nn.Linear):
    def __init__(self, extremum, kernel, width=16):
        super().__init__(width, width)
        self.extremum, self.kernel = extremum, kernel

    def forward(self, x):
        return self.extremum(self.kernel(super().forward(x) * x))


class Model(Stack):
    def forward(self, x):
        return sum(block(x).sin().sum() for block in self.blocks)


@pytest.mark.parametrize(("name", "compiler"), [*((name, "eager") for name in EXTREMA), ("amax", "inductor")])
def test_its_gradient_survives_a_kernel_whose_last_bits_vary(name, compiler):
    model = Model(lambda: Peak(EXTREMA[name], lambda x: noisy(x)), count=2).double()
    assert_matches(model, one_step(torch.randn(8, 16).double()), {"policy": "per_block"}, compiler)


@pytest.mark.parametrize("name", ["amax", "norm"])
def test_its_gradient_survives_the_skipped_rounding_of_inductor(name):
    """Each row's largest value leads by far, so rounding cannot move it."""
    model = Model(lambda: Peak(EXTREMA[name], lambda x: x * 1.37), count=2).bfloat16()
    x = (torch.eye(16) + 0.01).bfloat16()
    for block in model.blocks:
        nn.init.ones_(block.bias)
    assert_matches(model, one_step(x), {"policy": "per_block"}, "inductor", tolerance=0.05)


@pytest.mark.parametrize("name", EXTREMA)
def test_its_gradient_survives_packing_in_uncompiled_code(name):
    reference = copy.deepcopy(model := Model(lambda: Peak(EXTREMA[name], torch.clone, width=32), count=2))
    x = torch.randn(8, 32)
    for call in (reference, recut.apply(model, save_format="mxfp8")):
        call(x).backward()
    assert worst_error(model, reference) < 0.1
