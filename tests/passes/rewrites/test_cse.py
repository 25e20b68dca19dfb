"""Blocks share a value that each derives alike, unless one of them may be replayed."""

import pytest
import torch
from torch import nn

import recut
from tests.support import Residual, assert_matches, one_step

ROWS = 512
DERIVED = {
    "mask": lambda source: torch.where(source > 0, torch.full((), 0.5), torch.full((), -2.0)),
    "cast": lambda source: source.double(),
}


class Block(Residual):
    def __init__(self, derive, index):
        super().__init__()
        self.derive, self.index = derive, index

    def forward(self, x, source):
        mixer = self.derive(source, self.index)
        return super().forward((mixer @ x.to(mixer.dtype)).float() / ROWS)


class Model(nn.Module):
    def __init__(self, derive):
        super().__init__()
        self.blocks = nn.ModuleList(Block(derive, index) for index in range(3))

    def forward(self, x, source):
        for block in self.blocks:
            x = block(x, source)
        return x.square().mean()


def squares_saved(derive, options):
    model, x = Model(derive), torch.randn(ROWS, 16, requires_grad=True)
    assert_matches(model, one_step(x, torch.randn(ROWS, ROWS)), options, "eager")
    return sum(tensor.bytes >= 4 * ROWS**2 for tensor in recut.plans(model)[-1].saved)


@pytest.mark.parametrize("kind", DERIVED)
def test_with_no_options_it_is_saved_once(kind):
    assert squares_saved(lambda source, _: DERIVED[kind](source), {}) == 1


@pytest.mark.parametrize("kind", DERIVED)
def test_a_region_derives_its_own(kind):
    assert squares_saved(lambda source, _: DERIVED[kind](source), {"policy": "per_block"}) == 0


def test_other_constants_give_other_values():
    assert squares_saved(lambda source, index: torch.maximum(source, torch.full((), index / 4)), {}) == 3
