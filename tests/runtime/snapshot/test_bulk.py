"""A large object within a block's reach is named once."""

import warnings

import pytest
import torch
from torch import nn

from tests.runtime.paths import Around, around, one_step, set_up

LOGS = {
    "records": lambda: [{"step": step} for step in range(2000)],
    "numbers": lambda: list(range(20_000)),
    "nested": lambda: {"history": {str(step): [step] for step in range(2000)}},
    "tensors": lambda: [torch.zeros(()) for _ in range(600)],
}


def warnings_of(model):
    set_up(model, "eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one_step(model)
        one_step(model)
    return [str(it.message) for it in caught]


@pytest.mark.parametrize("make", LOGS.values(), ids=LOGS)
def test_a_log_that_blocks_share(make):
    model, log = around(lambda _, hidden, x: hidden), make()
    for block in model.blocks:
        block.up.log = log
    (message,) = warnings_of(model)
    assert "Linear.log is large" in message


def test_a_log_in_a_class(monkeypatch):
    monkeypatch.setattr(Around, "log", LOGS["records"](), raising=False)
    (message,) = warnings_of(around(lambda block, hidden, x: hidden * len(block.log)))
    assert "Around.log is large" in message


def test_many_experts_are_no_cause():
    model = around(lambda _, hidden, x: hidden)
    model.blocks[0].experts = nn.ModuleList(nn.Sequential(nn.Linear(1, 1), nn.LayerNorm(1)) for _ in range(256))
    assert warnings_of(model) == []
