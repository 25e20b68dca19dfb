"""What cannot be rewound may send a replay another way. Every save has the right shape, and its values differ."""

import itertools
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, one_step, set_up

SETTINGS = {"scale": 1.0, "curved": False, "calls": 0}


def changed():
    return mock.patch.dict(SETTINGS, scale=3.0, curved=True)


# A block's function, and a context that holds for forward alone.
CHANGES = {
    "number": (lambda _, hidden, x: hidden * SETTINGS["scale"], changed),
    "branch": (lambda _, hidden, x: hidden.sin() if SETTINGS["curved"] else hidden.cos(), changed),
    "skipped step": (lambda _, hidden, x: hidden + hidden if SETTINGS["curved"] else hidden, changed),
    "added step": (lambda _, hidden, x: hidden if SETTINGS["curved"] else hidden + hidden, changed),
}


@pytest.mark.parametrize(
    ("path", "change"),
    [*itertools.product(["eager", "reentrant", "chunk"], CHANGES), ("breaks", "number"), ("breaks", "branch")],
)
def test_a_global_that_changes_before_backward_is_refused(path, change):
    function, context = CHANGES[change]
    model = set_up(around(function), path)
    with context():
        loss = model(batch())
    with pytest.raises(recut.ReplayError, match=r"blocks\.\d differs from its forward"):
        loss.backward()


def test_a_last_step_that_a_reentrant_replay_skips_is_refused():
    region = recut.recompute(lambda x: x.sin() * 2 if SETTINGS["curved"] else x.sin(), reentrant=True)
    with changed():
        loss = region(batch().requires_grad_()).sum()
    with pytest.raises(recut.ReplayError, match=r"float32 tensor of shape \(256, 16\) is off by 50\.0%"):
        loss.backward()


def test_a_cached_parametrization_is_refused():
    model = set_up(around(lambda block, hidden, x: hidden * block.up(x)), "eager")
    parametrize.register_parametrization(model.blocks[0].up, "weight", nn.Tanh())
    with parametrize.cached():
        loss = model(batch())
    with pytest.raises(recut.ReplayError, match="differs from its forward"):
        loss.backward()


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_an_iterator_is_refused_and_the_advice_works(path):
    def with_iterators(module):
        for block in module.blocks:
            block.scales = iter([1.0, 2.0, 3.0])
        one_step(module)

    with pytest.raises(recut.ReplayError, match=r"blocks\.1 differs from its forward.*an iterator.*recut\.effect"):
        with_iterators(set_up(around(lambda block, hidden, x: hidden * next(block.scales)), path))
    assert_matches(around(lambda block, hidden, x: hidden * recut.effect(next)(block.scales)), with_iterators, path)


@pytest.mark.parametrize("path", ["eager", "reentrant", "breaks"])
def test_harmless_differences_are_let_through(path):
    def sloppy(block, hidden, x):
        SETTINGS["calls"] += 1
        if SETTINGS["calls"] <= 2 and not torch.compiler.is_compiling():
            assert hidden.mean() < 9 and not hidden.isnan().any() and hidden.new_zeros(1) == 0
        return hidden * (1 + 1e-8 * SETTINGS["calls"] if path != "breaks" else 1)

    def train(module):
        SETTINGS["calls"] = 0
        one_step(module)

    assert_matches(around(sloppy), train, path)


TABLES = {}
READS = {
    "by a differentiable op": lambda _, hidden, x: hidden * TABLES["scale"],
    "by another op first": lambda _, hidden, x: hidden[:, TABLES["scale"].argsort()] * (TABLES["scale"] + 1),
    "through a view": lambda _, hidden, x: hidden + TABLES["scale"][None],
}
REPLACEMENTS = {
    "new": lambda: [torch.rand(64), torch.rand(64)],
    "rows of one tensor": lambda: torch.rand(2, 64).unbind(),
    "large": lambda: [torch.rand(1 << 17)[:64] for _ in range(2)],
    "with a graph": lambda: [torch.rand(64, requires_grad=True) * 2 for _ in range(2)],
}


@pytest.mark.parametrize(
    ("path", "read", "replacement"),
    [
        *itertools.product(["eager", "reentrant", "chunk", "breaks"], READS, ["new"]),
        *itertools.product(["eager"], ["through a view"], REPLACEMENTS),
    ],
)
def test_a_tensor_that_is_replaced_inside_a_global_is_refused(path, read, replacement):
    model, tables = set_up(around(READS[read]), path), list(REPLACEMENTS[replacement]())
    TABLES["scale"] = tables.pop()
    loss = model(batch())
    TABLES["scale"] = tables.pop()
    with pytest.raises(recut.ReplayError, match=r"blocks\.\d differs from its forward: a torch\.float32 tensor"):
        loss.backward()


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
def test_an_equal_tensor_may_take_its_place_and_a_region_may_make_its_own(path):
    def function(block, hidden, x):
        block.made = torch.from_numpy(numpy.full(1 << 16, 2.0))
        return hidden * TABLES["scale"] * torch.tensor(3.0) * block.made[:64].float()

    def train(module):
        losses = []
        for seed in (1, 2):
            TABLES["scale"] = torch.linspace(0, 1, 64)
            losses.append(module(batch(seed=seed)))
        sum(losses).backward()

    assert_matches(around(function), train, path)
