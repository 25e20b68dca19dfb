import copy
import itertools
import random
import threading

import pytest
import torch
from torch import nn

import recut
from benchmarks.model import Shape
from recut import verify
from tests.support import Residual, Stack, routed

SMALL = Shape(blocks=2, width=16, heads=2, experts=4, top_k=2, vocab=32, batch=2, seq=8)
PER_BLOCK = {"policy": "per_block", "compiler": "eager"}
FAULT = {}


@torch.library.custom_op("verify_test::impure", mutates_args=())
def impure(x: torch.Tensor) -> torch.Tensor:
    """Claims to be a pure function, and does whatever the test says, given how often it has run."""
    return FAULT["run"](x.clone(), next(FAULT["calls"]))


impure.register_fake(torch.empty_like)
impure.register_autograd(lambda ctx, grad: grad)


class Impure(Residual):
    def forward(self, x):
        return x + self.down(impure(self.up(x)).tanh())


class Counting(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.norm, self.calls = nn.BatchNorm1d(16), 0

    def forward(self, x):
        self.seen += len(x)
        self.calls += 1
        self.penalty = x.square().mean()
        return nn.functional.dropout(super().forward(self.norm(x)), 0.1)


class Routing(Residual):
    def forward(self, x):
        return super().forward(x).gather(1, impure(x.detach()).topk(16).indices)


class Tallying(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("tally", torch.zeros(()))

    def forward(self, x):
        self.tally += impure(x.detach()).sum()
        return super().forward(x)


def faulty(block, run):
    FAULT.update(run=run, calls=itertools.count())
    model = Stack(Residual)
    model.blocks[1] = block()
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_routed_model_passes_and_everything_is_counted(dtype):
    model, inputs = routed(SMALL)
    found = verify(model.to(dtype), inputs, **PER_BLOCK)
    assert (found.gradients, found.buffers) == (len(list(model.parameters())), 1)
    assert found.routes == 3  # top-k, the sort by expert, and its inverse


def test_inductor_is_held_against_inductor_whose_draws_differ_from_eager():
    model = Stack(lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)), 1)
    assert verify(model, torch.randn(8, 16), budget="min").gradients == 2


def test_the_model_its_inputs_and_the_random_state_stay_as_they_were():
    model, x = Stack(Counting, 2), torch.randn(8, 16, requires_grad=True)
    model(x).backward()  # leaves gradients, and a tensor with history on each block

    def state():
        gradients = [leaf.grad for leaf in (x, *model.parameters())]
        return [model.state_dict(), gradients, [block.calls for block in model.blocks], torch.get_rng_state()]

    before, python_state, penalty = copy.deepcopy(state()), random.getstate(), model.blocks[0].penalty
    found = verify(model, x, **PER_BLOCK)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state and model.blocks[0].penalty is penalty and not recut.plans(model)
    assert found.gradients == 1 + len(list(model.parameters()))


@pytest.mark.parametrize(
    ("block", "run", "message"),
    [
        (Impure, lambda x, n: x + (n == 1), r"^the gradient of blocks.1.down.weight differs .* relative error is"),
        (Impure, lambda x, n: x / (n != 1), r"^the gradient of blocks.1.down.weight differs"),
        (Impure, lambda x, n: x * (float("nan") if n == 1 else 1), r"^the gradient of blocks.1.down.weight .* nan"),
        (Impure, lambda x, n: x + torch.rand(1 + (n > 1))[0], r"^the CPU's random state differs"),
        (Routing, lambda x, n: -x if n else x, r"^route 0, in blocks.1 \(.*test_verify.py:\d+\), differs"),
        (Tallying, lambda x, n: x + n, r"^the buffer blocks.1.tally differs"),
    ],
    ids=["gradient", "infinite", "nan", "random", "route", "buffer"],
)
def test_the_first_difference_is_named(block, run, message):
    with pytest.raises(AssertionError, match=message):
        verify(faulty(block, run), torch.randn(8, 16), **PER_BLOCK)


class Breaking(Impure):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x) * x.gather(1, x.topk(2).indices).mean()


@pytest.mark.parametrize(
    ("way", "block"), [("options", Breaking), ("apply", Impure), ("decorator", Impure), ("decorator", Breaking)]
)
def test_every_way_in_is_held_against_a_step_with_no_recompute(block, way):
    def check(run):
        model = faulty(recut.recompute(type("Marked", (block,), {})) if way == "decorator" else block, run)
        model = recut.apply(model, policy="per_block") if way == "apply" else model
        return verify(model, torch.randn(8, 16), **(PER_BLOCK if way == "options" else {"compiler": "eager"}))

    found = check(lambda x, n: x)
    assert (found.one_graph, found.routes) == (block is Impure, block is Breaking)
    assert next(FAULT["calls"]) == 3  # forward and replay, then the reference's forward alone
    with pytest.raises(AssertionError, match=r"^the gradient of blocks.1.down.weight"):
        check(lambda x, n: x + (n == 1))


def test_asking_for_reentrant_verifies_wrappers():
    assert not verify(Stack(Residual, 1), torch.randn(8, 16), reentrant=True, **PER_BLOCK).one_graph


def test_marked_effects_run_once_in_each_step_and_pools_serve_both():
    log, pool = [], recut.BufferPool(1, (8, 16))
    note = recut.effect(log.append)

    class Logging(Residual):
        def forward(self, x):
            note("called")
            return super().forward(x) + pool.acquire().tensor.zero_()

    assert not verify(Stack(Logging, 1), torch.randn(8, 16), **PER_BLOCK).one_graph
    assert log == ["called"] * 2 and pool.leased == 0


def test_the_same_fault_passes_where_nothing_replays_it():
    assert verify(faulty(Impure, lambda x, n: x + (n == 2)), torch.randn(8, 16), compiler="eager").worst_error == 0


def test_keywords_and_outputs_that_are_no_loss():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0) for _ in range(2)])

        def forward(self, *, x, scale):
            return {"scores": self.layers[1](self.layers[0](x * scale)).softmax(-1), "size": 3}

    assert verify(Head(), {"x": torch.randn(4, 2, 16), "scale": 2.0}, **PER_BLOCK).gradients == 24


def test_verifying_often_does_not_use_up_the_models_recompiles():
    model, x = Stack(Residual, 1), torch.randn(8, 16)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert [verify(model, x, **PER_BLOCK).gradients for _ in range(2)] == [4, 4]
        torch.compile(model, backend="eager", fullgraph=True)(x)


def test_a_copy_that_reaches_the_original_is_refused_and_undone():
    model = Stack(Residual, 1)
    model.blocks[0].register_forward_hook(lambda _, args, out: out + model.blocks[0].down.bias)
    with pytest.raises(ValueError, match=r"still uses the original's blocks.0.down.bias"):
        verify(model, torch.randn(8, 16), **PER_BLOCK)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_what_cannot_be_verified_is_refused_by_name():
    model, x = Stack(Residual, 1), torch.randn(8, 16)
    with pytest.raises(ValueError, match="Did you mean 'policy'"):
        verify(model, x, polcy="per_block")
    with pytest.raises(recut.BudgetError):
        verify(model, x, budget=1, compiler="eager")
    with pytest.raises(TypeError, match=r"takes an nn\.Module, not a function"):
        verify(lambda x: x, x)
    with pytest.raises(ValueError, match="no step to verify"):
        verify(model.requires_grad_(False), x, compiler="eager")
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"copy\.deepcopy cannot make one"):
        verify(model, x)
