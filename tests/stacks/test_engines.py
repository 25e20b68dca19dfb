"""DDP, FSDP2, and tensor, context and expert parallelism, each against itself with no recompute."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks import meter
from examples.stacks import context_parallel, ddp, expert_parallel, fsdp, tensor_parallel
from examples.stacks.common import SHAPE, STEPS, fit
from tests.distributed.ranks import assert_passes
from tests.runtime.capture.support import assert_captured
from tests.stacks.support import applied, assert_same_training, both, by_block, whole, wrapped
from tests.support import Residual, Stack, routed

WAYS = {
    "captured": applied(policy="per_block"),
    "wrappers": wrapped(policy="per_block"),
    "wrappers with a budget": wrapped(budget="min"),
    "split graphs": both(applied(policy="per_block"), whole(fullgraph=False)),
    "compiled blocks": both(applied(policy="per_block"), by_block()),
    "regions in compiled blocks": by_block(policy="attention"),
    "backend": whole(budget="min"),
}


def under_ddp(way):
    assert_same_training(ddp.train, WAYS[way])


def the_bare_backend_under_ddp():
    with pytest.raises(recut.GraphBreakError, match=r"(?s)optimize_ddp = False.*recut\.apply"):
        ddp.train(whole(fullgraph=False, policy="per_block"))
    torch.compiler.reset()
    with torch._dynamo.config.patch(optimize_ddp=False):
        assert_same_training(ddp.train, whole(policy="per_block"))


def under_fsdp(way, order):
    plain = by_block() if "compiled" in way else None  # a graph may round BF16 elsewhere than eager code does
    assert_same_training(fsdp.train, WAYS[way], order == "shard first", plain=plain)


def under_tensor_parallelism(way):
    assert_same_training(tensor_parallel.train, WAYS[way], is_captured="captured" in way)


def a_plan_counts_local_shards():
    model, x = Stack(lambda: Residual(64), count=4), torch.randn(2048, 64)
    for block in model.blocks:
        parallelize_module(block, init_device_mesh("cpu", (2,)), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    run = meter.Run(whole(budget="1GiB")(model), functools.partial(model, x))
    run.step()
    plan = recut.plans(model)[-1]
    assert max(tensor.bytes for tensor in plan.saved) == 4 * x.nbytes // 2
    assert meter.peak_bytes(run) == pytest.approx(plan.peak_bytes, rel=0.1)


def under_context_parallelism(style, way):
    attention, collective, count = {
        "gather": (context_parallel.GatheringAttention, "all_gather_into_tensor", 1),
        "exchange": (context_parallel.ExchangingAttention, "all_to_all_single", 2),
    }[style]
    prepare = {"captured": applied, "wrappers": wrapped, "backend": whole}[way](policy="attention")
    added = assert_same_training(context_parallel.train, prepare, attention, is_captured=way == "captured")
    assert added[collective] == STEPS * SHAPE.blocks * count
    for plan in recut.plans()[-1:] if way == "backend" else ():
        assert plan.replayed_transport == SHAPE.blocks * count
        assert plan.replay_ns > plan.replayed_transport * 200_000  # the CPU profile's latency
        assert all(tensor.module.endswith("attention") for tensor in plan.replayed if collective in tensor.op)


def a_budget_holds(stack, way):
    """On the routed model, from the first step, at a budget between the floor and no recompute."""
    model, inputs = routed(dataclasses.replace(SHAPE, blocks=4, width=160, batch=8, seq=128), seed=dist.get_rank())
    for module in (*model.blocks, model) if stack == "fsdp" else ():
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    call = model if stack == "fsdp" else DistributedDataParallel(model, bucket_cap_mb=1, broadcast_buffers=False)
    run = meter.Run(model, functools.partial(call, *inputs))
    ceiling = meter.peak_bytes(run)
    recut.apply(model, budget=(budget := int(0.8 * ceiling)))
    {"compiled blocks": by_block(), "split graphs": whole(fullgraph=False)}[way](model)
    for _ in range(3):
        model.zero_grad()
        assert meter.peak_of(run.step) <= budget
    *graphs, plan = recut.plans(model)
    assert plan.replayed and (way == "compiled blocks" or len(plan.regions) < 4)
    assert not any(graph.budget_bytes for graph in graphs)
    if way == "compiled blocks":
        assert_captured(model)


def experts_under_fsdp():
    def train(prepare):
        model, inputs = routed(SHAPE, dist.group.WORLD, seed=dist.get_rank())
        own = {weight for name, weight in model.named_parameters() if ".experts." in name}
        for module in (*model.blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)), ignored_params=own)
        prepare(model)
        return fit(model, lambda _: model(*inputs).backward())

    assert_same_training(train, applied(budget="min", rewrites="expert_gradient"), is_captured=True)


def experts_under_ddp():
    def train(prepare):
        model, inputs = routed(SHAPE, dist.group.WORLD, seed=dist.get_rank())
        own = [name for name, _ in model.named_parameters() if ".experts." in name]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, own)
        call = DistributedDataParallel(prepare(model), broadcast_buffers=False)
        return fit(model, lambda _: call(*inputs).backward())

    assert_same_training(train, WAYS["captured"], is_captured=True)


def with_data_parallelism(way):
    ways = WAYS | {"sub-block": applied(policy=["attention", "moe_expert"])}
    added = assert_same_training(expert_parallel.train, ways[way], way != "backend")
    assert (added["all_to_all_single"] == 0) == (way == "sub-block") or way == "backend"


CASES = [
    *(("under_ddp", way) for way in ("wrappers with a budget", "split graphs")),
    ("the_bare_backend_under_ddp",),
    ("under_fsdp", "compiled blocks", "shard first"),
    ("under_fsdp", "regions in compiled blocks", "apply first"),
    ("under_fsdp", "wrappers with a budget", "shard first"),
    *(("under_tensor_parallelism", way) for way in ("captured", "wrappers", "backend")),
    ("experts_under_fsdp",),
    ("experts_under_ddp",),
    ("a_plan_counts_local_shards",),
    *(("under_context_parallelism", style, way) for style in ("gather", "exchange") for way in ("wrappers", "backend")),
    ("under_context_parallelism", "gather", "captured"),
    ("a_budget_holds", "ddp", "split graphs"),
    ("a_budget_holds", "fsdp", "compiled blocks"),
]
FOUR = [("with_data_parallelism", way) for way in ("sub-block", "wrappers with a budget", "backend")]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


@pytest.mark.parametrize("case", FOUR, ids="-".join)
def test_experts_on_four_ranks(case):
    assert_passes(__name__, FOUR, case, ranks=4)
