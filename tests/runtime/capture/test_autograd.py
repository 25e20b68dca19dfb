"""What autograd does for an eager block, it does for a captured one."""

import pytest
import torch
from torch import nn

import recut
from tests.runtime.capture.support import assert_captured, assert_matches, notes_of, rows, step
from tests.runtime.paths import around, assert_same
from tests.support import Residual, Stack


def penalised(module):
    x = rows()
    (slope,) = torch.autograd.grad(loss := module(x), x, create_graph=True)
    (loss + 100 * slope.square().sum()).backward()


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=["policy", "budget"])
def test_a_second_derivative(options):
    model = around(lambda block, hidden, x: nn.functional.dropout(hidden, 0.2))
    model.blocks[1].up.weight = model.blocks[0].up.weight
    assert_matches(model, lambda module: [penalised(module) for _ in range(3)], **options)
    assert "creates a graph" in notes_of(model)


class Towers(Residual):
    def __init__(self, is_joined):
        super().__init__()
        self.other, self.is_joined = Residual(), is_joined

    def forward(self, x):
        x = x + 1 if self.is_joined else x
        return super().forward(x), self.other(x)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_backward_for_each_result(is_joined):
    def train(module):
        for result in module(rows()):
            result.sum().backward()

    model, reference = recut.recompute(Towers(is_joined)), Towers(is_joined)
    reference.load_state_dict(model.state_dict())
    if is_joined:  # by an operator that saves nothing
        with pytest.raises(recut.ReplayError, match="a backward each"):
            train(model)
        model.zero_grad()
    train(model)
    train(reference)
    assert_same(model, reference)


def test_a_second_derivative_after_state_has_moved_is_refused():
    def drifting(block, hidden, x):
        block.level.add_(1)
        return hidden * block.level

    model = recut.apply(around(drifting, level=torch.zeros(())), policy="per_block")
    with pytest.raises(recut.ReplayError, match="capture=False"):
        penalised(model)
    penalised(model)


class WithMetric(Residual):
    """The derivative of its metric is infinite, and only the metric depends on `probe`."""

    def __init__(self):
        super().__init__()
        self.probe = nn.Parameter(torch.ones(16))

    def forward(self, x):
        hidden = self.up(x).tanh()
        self.metric = (0 * hidden[:, :16] * self.probe).sum().sqrt()
        return x + self.down(hidden)


def test_a_result_that_gets_no_gradient_adds_none():
    model = Stack(WithMetric, 2)
    assert_matches(model)
    assert_captured(model)
    assert model.blocks[0].probe.grad is None


def keeping(block, hidden, x):
    block.kept = hidden
    return hidden


def test_a_loss_on_a_tensor_that_the_block_keeps():
    model = around(keeping)
    assert_matches(model, lambda module: (module(rows()) + module.blocks[0].kept.square().mean()).backward())
    assert_captured(model)


WATCHES = {
    "retain_grad": lambda loss, kept: kept.retain_grad(),
    "a hook": lambda loss, kept: kept.register_hook(lambda gradient: 2 * gradient),
    "autograd.grad": lambda loss, kept: torch.autograd.grad(loss + kept.sum(), kept, retain_graph=True),
}


@pytest.mark.parametrize("watch", WATCHES)
def test_watching_the_gradient_of_a_tensor_that_the_block_keeps(watch):
    def train(module):
        module.zero_grad()
        loss = module(rows())
        WATCHES[watch](loss, module.blocks[0].kept)
        loss.backward()

    def retrying(module):
        if recut.plans(module) == [] and "forward" in vars(module):
            with pytest.raises(recut.ReplayError, match="Run the step again"):
                train(module)
        train(module)

    assert_matches(around(keeping), retrying)


def test_a_retained_graph_and_a_freed_one():
    def train(module):
        loss = module(rows())
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    assert_matches(Stack(Residual, 2), train)


def test_saved_tensor_hooks_see_the_saves():
    model, x, packed = Stack(Residual, 2), rows(), []

    def train(module):
        packed.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: packed.append(tensor) or tensor.clone(), lambda t: t
        ):
            loss = module(x)
        loss.backward()

    assert_matches(model, train)
    assert_captured(model)
    assert any(tensor.data_ptr() == x.data_ptr() for tensor in packed)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_to_a_large_tensor_that_a_replay_reads_is_refused(through_data):
    model = around(lambda block, hidden, x: hidden + block.table.sum(0), table=torch.zeros(2048, 64))
    loss, table = recut.apply(model, policy="per_block")(rows()), model.blocks[0].table
    (table.data if through_data else table).add_(1)
    with pytest.raises(RuntimeError, match=r"has changed since forward|inplace operation"):
        loss.backward()


@pytest.mark.parametrize("through_data", [False, True])
def test_a_replay_reads_a_small_tensor_as_forward_did(through_data):
    shared = {"offset": None}

    def train(module):
        shared["offset"] = torch.ones(64)
        loss = module(rows())
        with torch.no_grad():
            for tensor in (shared["offset"], module.blocks[0].up.bias):
                (tensor.data if through_data else tensor).add_(1)
        loss.backward()

    model = around(lambda block, hidden, x: hidden + shared["offset"])
    assert_matches(model, train)
    assert_captured(model)


def test_torch_func_is_no_worse_off_than_with_wrappers():
    def train(module):
        step(module)
        with torch.no_grad():
            return torch.func.vmap(module)(torch.ones(2, 4, 16))

    _, results = assert_matches(Stack(Residual, 2), train)
    torch.testing.assert_close(*results)
