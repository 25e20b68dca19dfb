"""A region inside one graph of another backend, where no wrapper can stand around it."""

import copy

import pytest
import torch
import torch.nn.functional as F

import recut
from tests.backend import test_faults as faults
from tests.runtime.paths import around, assert_same, one_step
from tests.support import Stack

LEVEL = {"level": torch.zeros(64)}


def write_then_read(block, hidden, x):
    block.level.add_(1)
    return hidden * block.level.clone()


def read_then_write(block, hidden, x):
    hidden = hidden + block.level[:32].repeat(2)
    block.level.add_(1)
    return hidden


MODELS = {
    "draws": lambda: around(lambda block, hidden, x: F.dropout(hidden)),
    "routes": lambda: Stack(lambda: faults.TiedRouter(faults.DECISIONS["topk"])),
    "write then read": lambda: around(write_then_read, **LEVEL),
    "read then write": lambda: around(read_then_write, **LEVEL),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_it_matches_no_recompute(make, backend):
    reference = copy.deepcopy(model := make())
    for call in (reference, torch.compile(recut.apply(model, policy="per_block"), backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        faults.calls["jitter"] = 0
        one_step(call)
    assert_same(model, reference, 1e-4)
    torch.testing.assert_close(*(getattr(it.blocks[0], "level", None) for it in (model, reference)))
