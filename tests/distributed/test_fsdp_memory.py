"""What a budget counts of FSDP2's weights: each gathered one once, and none that it ignores."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.support import Residual, Stack

WIDTH = 256


class WithHead(Stack):
    def __init__(self):
        super().__init__(lambda: Residual(WIDTH), count=16)
        self.head = nn.Linear(WIDTH, 16 * WIDTH)

    def forward(self, x):
        return super().forward(x) + self.head(x[:4]).mean()


def sharded(options, ignores_down=False):
    model = recut.apply(WithHead(), **options)
    ignored = {block.down.weight for block in model.blocks if ignores_down}
    for module in (*model.blocks, model):
        fully_shard(module, ignored_params=ignored)
    return model, torch.randn(64, WIDTH)


def step(model, x):
    model(x).backward()
    model.zero_grad()


def a_share_leaves_the_roots_gather_to_the_plan():
    device_bytes = 96 * meter.MIB
    gc.collect()
    model, x = sharded({"budget": "100%", "device_memory": device_bytes})
    for _ in range(2):
        step(model, x)
    shard_bytes = sum(weight.nbytes for weight in model.parameters()) // dist.get_world_size()
    lost_bytes = device_bytes - shard_bytes - recut.plans(model)[-1].budget_bytes
    assert 0 <= lost_bytes < model.head.weight.nbytes  # a CPU's trace does not see the gather's buffer freed


def a_plan_holds_with_ignored_weights(ignores_down):
    model, x = sharded({"budget": "1GiB"}, ignores_down)
    step(model, x)
    peak_bytes = meter.peak_of(lambda: step(model, x))
    assert peak_bytes <= recut.plans(model)[-1].peak_bytes <= 1.3 * peak_bytes


CASES = [("a_share_leaves_the_roots_gather_to_the_plan",)]
CASES += [("a_plan_holds_with_ignored_weights", ignores_down) for ignores_down in (False, True)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
