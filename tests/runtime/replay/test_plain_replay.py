"""A replay runs with no dispatch mode if its forward left nothing for one to do."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from recut.compat.modes import dispatch_mode_count
from tests.runtime.paths import assert_matches, one_step, set_up
from tests.support import Residual, Stack

MODES = []  # a global, which no replay rewinds


@pytest.fixture(autouse=True)
def forget_other_tests():
    MODES.clear()
    with mock.patch("recut.runtime.replay.region_call._NEEDING_MODE", set()):
        yield


def stack_with(change):
    class Block(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            MODES.append(dispatch_mode_count())
            return x + self.down(change(self, self.up(x)).tanh())

    return Stack(Block, count=1)


# What a block does, and whether its replay then has the mode.
CHANGES = {
    "arithmetic": (lambda block, x: x.mul_(2) + torch.ones(1), False),
    "attention": (lambda block, x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0], False),
    "route": (lambda block, x: x * (x > 0), True),
    "draw": (lambda block, x: F.dropout(x), True),
    "write": (lambda block, x: x + block.calls.add_(1), True),
    "singular values": (lambda block, x: x / torch.linalg.svdvals(x.detach())[0], True),
    "inner backward": (lambda block, x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0], True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_a_replay_that_needs_the_mode_has_it(name):
    change, needs_mode = CHANGES[name]
    assert_matches(stack_with(change), one_step, "eager")
    assert MODES[-1] == needs_mode


def test_an_operator_that_saves_other_tensors_with_no_mode_costs_one_more_replay_once():
    def broadcast(block, x):
        return (x[:, :, None] @ torch.ones(1, 1, 2)).sum(-1)

    assert_matches(stack_with(broadcast), one_step, "eager")
    one_step(set_up(stack_with(broadcast), "eager"))
    assert MODES == [0, 1, 0, 1, 1, 1]  # no recompute; forward and two replays; forward and one
