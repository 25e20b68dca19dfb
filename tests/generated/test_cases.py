"""A seeded slice of the generated cases, and each failure that a longer run has found, shrunk."""

import copy

import pytest
import torch
from torch import nn

import recut
from tests.generated.cases import Case, check, cross, generate
from tests.generated.models import Recipe
from tests.runtime.paths import assert_same, compile_blocks
from tests.support import Stack

EAGER, BLOCKS, WHOLE, BACKEND = ("apply", "nothing"), ("apply", "blocks"), ("apply", "model"), ("backend", "model")
PER_BLOCK = {"policy": "per_block"}


def recipe(*blocks, **more):
    """Each block is a line of moves, and each move takes the latest value twice."""
    return Recipe(tuple(tuple((name, 0, 0) for name in block.split()) for block in blocks), **more)


SCATTERING = Recipe(((("relu", 0, 4),), (("relu", 0, 0), ("max", 2, 4), ("checkpoint", 1, 3), ("write_view", 0, 3))))
FOUND = {
    "a guard reads a scalar": Case(recipe("count"), PER_BLOCK, BLOCKS),
    "an uncompiled cond traces its branches": Case(recipe("cond"), {"policy": "chunk"}, EAGER),
    "a projection follows a routed layer": Case(recipe("route shared"), {"policy": "unpermute"}, BACKEND),
    "a result becomes state and is written": Case(
        recipe("write_then_read rebind linear"), PER_BLOCK, BACKEND, "two in flight"
    ),
    "inductor reads a scatter too early": Case(SCATTERING, {"budget": 24216}, BACKEND, compiler="inductor"),
}


@pytest.mark.parametrize("seed", range(36))
def test_a_generated_case(seed):
    assert check(generate(seed)) == "matched"


@pytest.mark.parametrize("seed", [1, 4, 8, 19, 25, 30])
def test_a_generated_case_with_more_options(seed):
    assert check(cross(generate(seed, "none"), seed)) == "matched"


@pytest.mark.parametrize("case", FOUND.values(), ids=FOUND)
def test_a_case_that_once_failed(case):
    assert check(case) == "matched"


class Looping(nn.Module):
    """Every save has one shape, so none gives away that another graph made it."""

    def __init__(self, breaks):
        super().__init__()
        self.layers, self.breaks = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(2)), breaks

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer, x)
            if self.breaks:
                torch._dynamo.graph_break()
        return x

    def step(self, layer, x):
        return layer(x.sin()).tanh() * x


@pytest.mark.parametrize("backend", ["recut", "aot_eager"])
def test_a_replay_that_dynamo_compiles_otherwise_is_refused_and_the_advice_works(backend):
    kinds = iter([False, True])
    model, x = Stack(lambda: Looping(next(kinds)), count=2), torch.randn(8, 8, requires_grad=True)
    reference = copy.deepcopy(model)
    compile_blocks(recut.apply(model, policy="selected_blocks", blocks=[0], capture=False), backend, broken=False)
    if backend != "recut":  # whose blocks are captured, and so replay no Python
        with pytest.raises(recut.ReplayError, match="call the model once before training"):
            model(x).backward()
    for module in (model, reference):
        module.zero_grad()
        module(x).backward()
    assert_same(model, reference)
