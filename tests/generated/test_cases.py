"""A seeded slice of the generated cases, and each failure that a longer run has found, shrunk."""

import pytest
import torch

import recut
from tests.generated.cases import Case, check, generate
from tests.generated.models import Recipe
from tests.support import compiled

EAGER, BLOCKS, WHOLE, BACKEND = ("apply", "nothing"), ("apply", "blocks"), ("apply", "model"), ("backend", "model")
PER_BLOCK = {"policy": "per_block"}


def recipe(*blocks, **more):
    """Each block is a line of moves, and each move takes the latest value twice."""
    return Recipe(tuple(tuple((name, 0, 0) for name in block.split()) for block in blocks), **more)


FOUND = {
    "a guard reads a scalar": Case(recipe("count"), PER_BLOCK, BLOCKS),
    "an uncompiled cond traces its branches": Case(recipe("cond"), {"policy": "chunk"}, EAGER),
    "a projection follows a routed layer": Case(recipe("route shared"), {"policy": "unpermute"}, BACKEND),
}


@pytest.mark.parametrize("seed", range(36))
def test_a_generated_case(seed):
    assert check(generate(seed)) == "matched"


@pytest.mark.parametrize("case", FOUND.values(), ids=FOUND)
def test_a_case_that_once_failed(case):
    assert check(case) == "matched"


def test_a_replay_that_dynamo_no_longer_compiles_is_refused_and_the_advice_works():
    from tests.generated.models import WIDTH, Model

    model, x = Model(recipe("wide", "break")), torch.randn(8, WIDTH)
    call = compiled(recut.apply(model, policy="selected_blocks", blocks=[0]), fullgraph=False)
    with pytest.raises(recut.ReplayError, match="Call the model once before training"):
        call(x).backward()
    call(x).backward()
    assert model.blocks[0].up.weight.grad is not None
