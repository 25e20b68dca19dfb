"""What a budget counts of the weights that FSDP2 gathers and DDP reduces: each once, and none that they ignore."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.support import Residual, Stack

WIDTH = 256
DEVICE_BYTES = 96 * meter.MIB
SHARE = {"budget": "100%", "device_memory": DEVICE_BYTES}


class WithHead(Stack):
    def __init__(self):
        super().__init__(lambda: Residual(WIDTH), count=16)
        self.head = nn.Linear(WIDTH, 16 * WIDTH)

    def forward(self, x):
        return super().forward(x) + self.head(x[:4]).mean()


class WithLoss(WithHead):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x), torch.arange(len(x)))


def sharded(options, ignores_down=False, kind=WithHead, rows=64):
    model = recut.apply(kind(), **options)
    ignored = {block.down.weight for block in model.blocks if ignores_down}
    for module in (*model.blocks, model):
        fully_shard(module, ignored_params=ignored)
    return model, torch.randn(rows, WIDTH)


def step(model, x):
    model(x).backward()
    model.zero_grad()


def a_share_leaves_the_roots_gather_to_the_plan():
    gc.collect()
    model, x = sharded(SHARE)
    for _ in range(2):
        step(model, x)
    shard_bytes = sum(weight.nbytes for weight in model.parameters()) // dist.get_world_size()
    assert 0 <= DEVICE_BYTES - shard_bytes - recut.plans(model)[-1].budget_bytes < meter.MIB


def a_share_counts_a_bucket_only_for_what_ddp_reduces():
    gc.collect()
    model = recut.apply(WithHead(), **SHARE)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.weight"])
    call = DistributedDataParallel(model)
    for _ in range(2):
        step(call, torch.randn(64, WIDTH))
    resident_bytes = 2 * sum(weight.nbytes for weight in model.parameters()) - model.head.weight.nbytes
    assert 0 <= DEVICE_BYTES - resident_bytes - recut.plans(model)[-1].budget_bytes < meter.MIB


def a_tiled_head_reads_the_gathered_weight_and_makes_no_other():
    model, x = sharded({"budget": "min"}, kind=WithLoss, rows=1024)
    step(model, x)
    plan, peak_bytes = recut.plans(model)[-1], meter.peak_of(lambda: step(model, x))
    assert "tile_loss" in {name for name, _, _ in plan.rewrites} and peak_bytes <= plan.peak_bytes
    assert not [saved for saved in plan.saved if saved.name.startswith("unseen") and saved.bytes > meter.MIB]
    assert dict(plan.held_at_peak)["gathered weights"] > model.head.weight.nbytes


def a_plan_holds_with_ignored_weights(ignores_down):
    model, x = sharded({"budget": "1GiB"}, ignores_down)
    step(model, x)
    peak_bytes = meter.peak_of(lambda: step(model, x))
    assert peak_bytes <= recut.plans(model)[-1].peak_bytes <= 1.3 * peak_bytes


CASES = [("a_share_leaves_the_roots_gather_to_the_plan",), ("a_share_counts_a_bucket_only_for_what_ddp_reduces",)]
CASES += [("a_tiled_head_reads_the_gathered_weight_and_makes_no_other",)]
CASES += [("a_plan_holds_with_ignored_weights", ignores_down) for ignores_down in (False, True)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
