"""A block that Dynamo would trace into another program gets a wrapper, and its plan says why."""

import numpy
import pytest
import torch

import recut
from tests.runtime.capture.support import assert_captured, assert_matches, notes_of, rows, step
from tests.runtime.paths import around
from tests.support import Residual, Stack

SCALE = 1.0
logged = []


class Settings:
    scale = 1.0


def scaled_in_backward(factor):
    """A Function whose backward multiplies by what `factor` gives for the block."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, block):
            ctx.block = block
            return hidden.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * factor(ctx.block), None

    return lambda block, hidden, x: Scaled.apply(hidden, block)


FACTORS = {"a global": lambda _: SCALE, "a class": lambda _: Settings.scale, "the block": lambda block: block.scale}


@pytest.mark.parametrize("factor", FACTORS)
def test_a_backward_that_reads_what_is_set_after_forward(factor, monkeypatch):
    def set_scale(module, scale):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setattr(Settings, "scale", scale)
        for block in module.blocks:
            block.scale = scale

    def train(module):
        set_scale(module, 1.0)
        loss = module(rows())
        set_scale(module, 3.0)
        loss.backward()

    assert_matches(around(scaled_in_backward(FACTORS[factor])), train)


def test_a_function_that_reads_only_its_context_is_captured():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, factor):
            ctx.factor = factor
            ctx.save_for_backward(hidden)
            return hidden.square()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.factor * gradient * torch.tanh(ctx.saved_tensors[0]), None

    model = around(lambda block, hidden, x: Doubled.apply(hidden, 2.0))
    assert_matches(model)
    assert_captured(model)


def test_code_that_asks_whether_it_is_compiled():
    model = around(lambda block, hidden, x: hidden * (2 if torch.compiler.is_compiling() else 1))
    assert_matches(model)
    assert "asks whether it is being compiled" in notes_of(model)


def test_numpy_draws_from_its_own_generator():
    def train(module):
        numpy.random.seed(0)
        step(module)

    assert_matches(around(lambda block, hidden, x: hidden * torch.from_numpy(numpy.random.rand(64)).float()), train)


@torch.library.custom_op("recut_tests::log_mean", mutates_args=())
def log_mean(x: torch.Tensor) -> None:
    logged.append(x.mean().item())


log_mean.register_fake(lambda x: None)


def test_an_operator_whose_result_nothing_reads():
    def train(module):
        logged.clear()
        step(module)
        return list(logged)

    _, (expected, got) = assert_matches(around(lambda block, hidden, x: log_mean(hidden.detach()) or hidden), train)
    assert got == expected != []


def test_a_small_write_to_a_large_tensor():
    def remembering(block, hidden, x):
        block.table[:16] = hidden.detach()
        return hidden

    model = around(remembering, table=torch.zeros(4096, 64))
    reference, _ = assert_matches(model)
    assert torch.equal(model.blocks[1].table, reference.blocks[1].table)
    assert "large tensor" in notes_of(model)


def test_a_hook_that_keeps_an_activation_gets_its_whole_gradient():
    def train(module):
        kept = []
        module.blocks[0].up.register_forward_hook(lambda inner, args, result: kept.append(result))
        return torch.autograd.grad(module(rows()), kept[0])

    _, gradients = assert_matches(Stack(Residual, 2), train)
    torch.testing.assert_close(*gradients)


def test_a_frozen_block_has_nothing_to_plan():
    model = Stack(Residual, 2)
    model.blocks[0].requires_grad_(False)
    assert_matches(model, lambda module: module(rows().detach()).backward())
    assert len(recut.plans(model)) == 1
    assert_captured(model)
