"""Captured blocks and wrappers on two gloo ranks: transport, budgets against the allocator's count, DDP and FSDP2."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks import meter
from examples import rowwise
from tests.backend.test_faults import Counting, Stashing, batch
from tests.distributed.ranks import assert_passes
from tests.runtime.capture.support import assert_captured
from tests.runtime.paths import assert_same, breaks, compile_blocks, held_bytes, set_up
from tests.support import POLICIES, TINY, Count, Residual, Stack, compiled, routed

SMALL = dataclasses.replace(TINY, blocks=2)
WAYS = "wrappers", "captured"


def expert_parallel(policy, way):
    reference, inputs = routed(SMALL, dist.group.WORLD, seed=dist.get_rank())
    model = recut.apply(routed(SMALL, dist.group.WORLD)[0], **POLICIES[policy], capture=way != "wrappers")
    if way == "compiled":
        compile_blocks(model, broken=False)
    counts = []
    for module in (reference, model):
        with Count() as count:
            module(*inputs).backward()
        counts.append(count.ops["all_to_all_single"])
    assert_same(model, reference, 1e-4)
    assert counts == [5, 7 if policy == "per_block" else 5]  # the exchange of counts is a route
    if way != "wrappers":
        assert_captured(model)


def an_asynchronous_collective_is_awaited_as_often_as_launched(ends, way):
    class Block(Residual):
        def forward(self, x):
            rows = collectives.all_to_all_single_autograd(x.tanh(), None, None, dist.group.WORLD)
            hidden = super().forward(x)
            return rows if ends == "outside" else hidden + rows

    model, x = Stack(Block), batch(seed=dist.get_rank()).requires_grad_()
    reference = copy.deepcopy(model)
    reference(x).backward()
    expected, x.grad = x.grad, None
    recut.apply(model, policy="per_block", capture=way == "captured")(x).backward()
    assert torch._C._distributed_c10d._get_work_registry_size() == 0
    torch.testing.assert_close(x.grad, expected)


def a_rank_that_saves_less_still_replays_every_collective(way):
    class Block(Residual):
        def forward(self, x):
            total = self.up(x).tanh().sum().detach()
            dist.all_reduce(total)
            return self.down(self.up(x)) * total if dist.get_rank() else x + self.up.bias.tanh().sum() * 0

    model = Stack(Block, count=1)
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model, policy="per_block", capture=way == "captured")):
        module(batch()).backward()
    assert_same(model, reference)


def the_pool_in_a_real_transport():
    leased, expected = rowwise.step()
    assert leased == rowwise.BLOCKS
    for options in ({"policy": "per_block"}, {"policy": "per_block", "reentrant": True}, {"budget": "min"}):
        leased, gradients = rowwise.step(**options)
        assert leased == 0
        torch.testing.assert_close(gradients, expected)


def holds(model, call, budget):
    """Runs three steps, the first included, and holds each against the budget."""
    for _ in range(3):
        model.zero_grad()
        peak_bytes = meter.peak_of(lambda: call().backward())
        assert peak_bytes <= budget, (peak_bytes, budget)


def floor_of(model, call, **options):
    recut.apply(model, budget=1, **options)
    with pytest.raises(recut.BudgetError) as failure:
        call()
    return failure.value.minimum_bytes


def every_accepted_budget_holds(kind):
    class Twice(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return super().forward(x)

    model = (Twice if kind == "twice" else Stack)(Residual, count=6 if kind == "twice" else 16)
    call = functools.partial(model, batch(1024))
    if kind in ("recut", "aot_eager"):
        compile_blocks(model, kind)
    call().backward()
    model.zero_grad()
    capture = kind != "wrappers"
    ceiling, floor, replayed = meter.peak_of(lambda: call().backward()), floor_of(model, call, capture=capture), []
    assert floor < ceiling / 2
    for budget in (floor, (floor + ceiling) // 2, 2 * ceiling):
        recut.apply(model, budget=budget, capture=capture)
        holds(model, call, budget)
        replayed.append(recut.plans(model)[-1].replay_flops)
    assert replayed[0] > replayed[1] > replayed[2] == 0, (replayed, floor, ceiling)


def wrappers_with_different_inputs_agree(replay_transport):
    options = {"replay_transport": replay_transport, "capture": False}
    shape = dataclasses.replace(TINY, blocks=4, batch=2 + 6 * dist.get_rank(), seq=64)
    reference, inputs = routed(shape, dist.group.WORLD, seed=dist.get_rank())
    model = routed(shape, dist.group.WORLD)[0]
    reference(*inputs).backward()
    floor = floor_of(model, lambda: model(*inputs), **options)  # on both, though one may fit
    assert len(set(meter.across_ranks(floor))) == 1
    recut.apply(model, budget=int(1.2 * floor), **options)
    holds(model, lambda: model(*inputs), 1.2 * floor)
    for module in (model, reference):
        module.zero_grad()
        for buffer in module.buffers():
            buffer.zero_()
        module(*(part.repeat(1 + (dist.get_rank() == 0), 1) for part in inputs)).backward()  # one rank learns again
        with Count() as count:
            module(*inputs).backward()
        assert replay_transport != "never" or count.ops["all_to_all_single"] == 15
    assert_same(model, reference, 1e-4)


def train(model, call, width=16):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        for part in range(2):
            x = batch(width, seed=10 * step + 2 * part + dist.get_rank()).T
            with call.no_sync() if hasattr(call, "no_sync") and part == 0 else torch.enable_grad():
                call(x).backward()
        optimizer.step()


def under_ddp(way):
    shared = Counting()
    shared.unused = nn.Linear(2, 2)
    model = Stack(lambda: shared)
    reference = copy.deepcopy(model)
    for module in (reference, set_up(model, way)):
        train(module, DistributedDataParallel(module, find_unused_parameters=True, broadcast_buffers=False))
    assert_same(model, reference, 1e-4)


def under_ddps_optimizer(option):
    """Each weight fills a bucket, so the optimizer splits the graphs of a block that is not captured."""
    model = Stack(lambda: Residual(256), count=2)
    reference = copy.deepcopy(model)
    train(reference, DistributedDataParallel(reference), 256)
    model.blocks[0].up.register_forward_hook(breaks)
    recut.apply(model, **{option: {"policy": "per_block", "budget": "min"}[option]})
    call = compiled(DistributedDataParallel(model, bucket_cap_mb=1), fullgraph=False)
    train(model, call, 256)
    assert_same(model, reference, 1e-4)
    assert len(recut.plans(model)) > 2
    x = torch.randn(16, 256)
    assert held_bytes(lambda: call(x))[0] < 4 * x.nbytes


def under_fsdp(options, order):
    class Block(Stashing):
        def __init__(self):
            super().__init__()
            self.experts = Residual()

        def forward(self, x):
            return self.experts(super().forward(x))

    def shard(model):
        settings = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.float64)}
        for block in model.blocks:
            fully_shard(block.experts, **settings)
            fully_shard(block, **settings)
        return fully_shard(model, **settings)

    options = {"reentrant": {"policy": "per_block", "reentrant": True}, "budget": {"budget": "min"}}.get(
        options
    ) or POLICIES[options]
    model = Stack(Block, count=2)
    reference = shard(copy.deepcopy(model))
    shard(recut.apply(model, **options)) if order == "apply_first" else recut.apply(shard(model), **options)
    if order == "compiled":
        compile_blocks(model, broken=False)
    for module in (reference, model):
        train(module, module)
    for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.to_local(), expected.grad.to_local())


def a_budget_holds_on_every_rank(stack):
    model = Stack(lambda: Residual(64), count=8)
    for module in (*model.blocks, model) if stack == "fsdp" else ():
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    call = functools.partial(model if stack == "fsdp" else DistributedDataParallel(model), torch.randn(512, 64))
    for _ in range(2):  # DDP builds its buckets anew in the second step
        call().backward()
    recut.apply(model, budget="min")
    call().backward()
    lowest = recut.plans(model)[-1]
    for budget in (lowest.peak_bytes, 2 * lowest.peak_bytes):
        recut.apply(model, budget=budget)
        holds(model, call, budget)
    assert_captured(model)
    assert recut.plans(model)[-1].replay_flops < lowest.replay_flops


def blocks_that_inductor_compiles_are_planned_by_tensor_under_fsdp():
    model = Stack(lambda: Residual(64), count=2)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    recut.apply(compile_blocks(model, compiler="inductor", broken=False), budget="1GiB")(
        torch.randn(512, 64)
    ).backward()
    assert any("tanh" in tensor.op for tensor in recut.plans(model)[-1].saved)


def under_tensor_parallelism():
    models = []
    for options in ({}, {"policy": "per_block"}, {"budget": "min"}, {"budget": "min", "capture": False}):
        torch.manual_seed(0)
        models.append(Stack(Residual, count=2))
        for block in models[-1].blocks:
            parallelize_module(
                block, init_device_mesh("cpu", (2,)), {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
        recut.apply(models[-1], **options)(batch()).backward()
    for expected, *got in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close([weight.grad.to_local() for weight in got], [expected.grad.to_local()] * 3)
    assert_captured(models[1])
    assert_captured(models[2])


CASES = [
    *(("expert_parallel", policy, "wrappers") for policy in ("per_block", "attention", "moe_expert", "unpermute")),
    ("expert_parallel", "per_block", "compiled"),
    *(
        ("an_asynchronous_collective_is_awaited_as_often_as_launched", ends, way)
        for ends in ("inside", "outside")
        for way in WAYS
    ),
    *(("a_rank_that_saves_less_still_replays_every_collective", way) for way in WAYS),
    ("the_pool_in_a_real_transport",),
    *(("every_accepted_budget_holds", kind) for kind in ("wrappers", "twice", "recut", "aot_eager")),
    *(("wrappers_with_different_inputs_agree", transport) for transport in ("if_needed", "never")),
    *(("under_ddp", way) for way in ("eager", "reentrant", "budget")),
    *(("under_ddps_optimizer", option) for option in ("policy", "budget")),
    *(
        ("under_fsdp", options, "apply_first")
        for options in ("per_block", "reentrant", "chunk", "moe_expert", "budget")
    ),
    *(("under_fsdp", "per_block", order) for order in ("shard_first", "compiled")),
    *(("a_budget_holds_on_every_rank", stack) for stack in ("ddp", "fsdp")),
    ("blocks_that_inductor_compiles_are_planned_by_tensor_under_fsdp",),
    ("under_tensor_parallelism",),
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
