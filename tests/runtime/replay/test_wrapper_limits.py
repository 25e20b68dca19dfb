"""Unusual use of a wrapper is right, or is refused by name."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recut
from tests.backend import test_faults as faults
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_matches, one_step, set_up
from tests.runtime.replay.test_wrapper import LOSSES, seen, uncompiled
from tests.support import Residual, Stack, worst_error


def test_a_gradient_inside_a_region_and_a_second_derivative():
    class Penalised(Residual):
        def forward(self, x):
            (slope,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
            return x + 0.01 * slope

    def train(module):
        x = batch(8).requires_grad_()
        torch.autograd.grad(module(x), x, create_graph=True)[0].square().sum().backward()

    assert_matches(Stack(Penalised, count=2), train, "eager", tolerance=1e-4)


def test_a_buffer_that_both_passes_write_is_right_or_refused():
    class Block(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total += 1
            return x + self.down(faults.WritesInBackward.apply(self.up(x), self.total).tanh())

    assert_matches(Stack(Block), one_step, "eager")
    with pytest.raises(recut.ReplayError, match="both its forward and its backward"):
        one_step(set_up(Stack(Block), "reentrant"))


def test_a_function_with_a_private_graph_makes_its_wrapper_reentrant():
    class Private(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                ctx.save_for_backward(leaf, out := leaf.tanh())
            return out.detach()

        @staticmethod
        def backward(ctx, grad):
            leaf, out = ctx.saved_tensors
            out.backward(grad)
            return leaf.grad

    class Block(Residual):
        def forward(self, x):
            return x + self.down(Private.apply(self.up(x)))

    assert_matches(Stack(Block), one_step, "eager")
    with pytest.raises(ValueError, match="graph of its own"):
        one_step(set_up(Stack(Block), "chunk"))


@uncompiled
def test_unusual_tensors_within_reach(path):
    class Block(Residual):
        def __init__(self):
            super().__init__()
            self.sparse, self.empty, self.broadcast = torch.eye(2).to_sparse(), torch.empty(0), torch.ones(1).expand(16)

        def forward(self, x, taught):
            return super().forward(x + taught + self.broadcast)

    class Model(Stack):
        def forward(self, x):
            with torch.inference_mode():
                taught = x * 2
            return self.blocks[0](x, taught).square().mean()

    assert_matches(Model(Block, count=1), one_step, path)


def test_what_a_reentrant_wrapper_cannot_do_is_refused():
    class Reads(Residual):
        def forward(self, x):
            return super().forward(x) * LOSSES[0]

    LOSSES[:] = [torch.ones((), requires_grad=True) * 2]
    with pytest.raises(recut.ReplayError, match="through a global"):
        set_up(Stack(Reads), "reentrant")(batch())
    with pytest.raises(recut.ReplayError, match="second derivative"):
        set_up(Stack(Residual), "reentrant")(batch()).backward(create_graph=True)


def test_the_replay_stops_once_backward_has_what_it_needs():
    class Tail(Residual):
        def forward(self, x):
            result = super().forward(x)
            seen["tail"] += 1
            return result

    for path, expected in (("eager", 3), ("reentrant", 6)):
        seen.clear()
        one_step(set_up(Stack(Tail), path))
        assert seen["tail"] == expected


@uncompiled
@pytest.mark.parametrize("what", ["input", "weight"])
def test_a_tensor_that_changes_before_backward_is_refused(path, what):
    model, x = set_up(Stack(Residual), path), batch()
    loss = model(x)
    with torch.no_grad():
        (x if what == "input" else model.blocks[0].up.bias).add_(1)
    with pytest.raises(recut.ReplayError, match=r"blocks\.0 read .* modified in place"):
        loss.backward()


@uncompiled
def test_a_replay_that_takes_another_path_is_refused(path):
    class Fickle(Residual):
        def forward(self, x):
            return super().forward(x)[: 8 + seen["rows"]].tanh()

    seen.clear()
    loss = set_up(Stack(Fickle, count=1), path)(batch())
    seen["rows"] = 1
    with pytest.raises(recut.ReplayError, match="differs from its forward"):
        loss.backward()


@uncompiled
def test_a_saved_value_that_the_region_overwrites_fails_as_it_would_without(path):
    class Spoils(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x).tanh().add_(1))

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        one_step(set_up(Stack(lambda: Spoils(16, 16)), path))


def test_stock_checkpointing_does_get_such_cases_wrong():
    model = Stack(lambda: faults.Stateful(write=True), count=1)
    reference = copy.deepcopy(model)
    one_step(reference)
    checkpoint(model, batch(), use_reentrant=False).backward()
    assert worst_error(model, reference) > 0.1
    assert not torch.allclose(model.blocks[0].seen, reference.blocks[0].seen)
