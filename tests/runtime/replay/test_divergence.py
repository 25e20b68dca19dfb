"""What cannot be rewound may send a replay another way. Every save has the right shape, and yet it is refused."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, one_step, set_up

SETTINGS = {"scale": 1.0, "curved": False, "calls": 0}


@contextlib.contextmanager
def hooking_every_module():
    with nn.modules.module.register_module_forward_hook(lambda it, _, out: out * 0.5 if type(it) is nn.Linear else out):
        yield


def changed():
    return mock.patch.dict(SETTINGS, scale=3.0, curved=True)


# A block's function, and a context that holds for forward alone.
CHANGES = {
    "number": (lambda _, hidden, x: hidden * SETTINGS["scale"], changed),
    "branch": (lambda _, hidden, x: hidden.sin() if SETTINGS["curved"] else hidden.cos(), changed),
    "skipped step": (lambda _, hidden, x: hidden + hidden if SETTINGS["curved"] else hidden, changed),
    "added step": (lambda _, hidden, x: hidden if SETTINGS["curved"] else hidden + hidden, changed),
    "hook on every module": (lambda _, hidden, x: hidden, hooking_every_module),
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
    with pytest.raises(recut.ReplayError, match=r"ended where forward ran aten\.mul\.Tensor with 2"):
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

    with pytest.raises(recut.ReplayError, match=r"test_divergence\.py:\d+ it ran aten\.mul\.Tensor with 2\.0"):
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
