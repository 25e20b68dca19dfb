"""Offloaded saves on CUDA code: gradients under the latest copies that the events allow, peaks, and the pool."""

import copy
import dataclasses
import gc
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS

import recut
from benchmarks import cuda
from recut.ops.host.pool import pool_for
from recut.passes.emit import graphs
from tests import rig
from tests.cuda.test_peaks import SIZES
from tests.generated.crossing import one_rank
from tests.ops.copy_double import late_copies
from tests.rig import observe
from tests.support import TINY, Residual, Stack, compiled, routed, worst_error

HOST = 1 << 30
WAYS = {
    "inductor": lambda model, options: compiled(model, options, "inductor"),
    "eager": compiled,
    "captured": lambda model, options: recut.apply(model, **options),
    "wrappers": lambda model, options: recut.apply(model, **options, capture=False),
}


def pair(shape=TINY):
    model, inputs = routed(shape)
    return model.cuda(), copy.deepcopy(model), [tensor.cuda() for tensor in inputs]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{"budget": "min"}, {"policy": "per_block"}], ids=str)
def test_gradients_match_with_late_copies_and_two_microbatches_in_flight(way, options):
    model, reference, inputs = pair(dataclasses.replace(TINY, blocks=4))
    call = WAYS[way](model, options | {"offload": HOST, "in_flight": 2, "rewrites": "none"})
    with late_copies() as stream:
        for each in (call, reference):
            for _ in range(2):
                first, second = each(*inputs), each(*inputs[::-1])
                first.backward(retain_graph=True)
                (first + second).backward()
    assert worst_error(model, reference) <= 1e-4 and stream.started
    del first, second
    assert pool_for(HOST, inputs[0].device).free_bytes() == HOST


def test_a_removed_wait_is_caught_by_the_checker_and_shows_under_late_copies():
    def without_reload_waits(tensor, ticket):
        is_reload = tensor.target is torch.ops.recut.reload.default
        return tensor if is_reload else wait_for_copy(tensor, ticket)

    model, inputs = Stack(lambda: Residual(16), 4).cuda(), [torch.randn(64, 16).cuda()]
    reference, wait_for_copy = copy.deepcopy(model), graphs.wait_for_copy
    options = {"policy": "per_block", "offload": HOST}
    with mock.patch.object(graphs, "wait_for_copy", without_reload_waits), late_copies():
        with pytest.raises(Exception, match="before the wait for reload"):
            compiled(model, options)(*inputs)
        torch.compiler.reset()
        with mock.patch.object(graphs, "check_transfers"):
            for call in (reference, compiled(model, options)):
                call(*inputs).backward(retain_graph=True)  # a ticket that is dropped would wait by itself
    assert not worst_error(model, reference) <= 1e-2


def test_offload_cuts_the_replay_and_holds_its_plan():
    sizes = SIZES | {"blocks": 4, "vocab": 4096}
    budget = int(1.3 * cuda.measure("reference", {"budget": "min"}, **sizes).plan.peak_bytes)
    plain, row = (cuda.measure("reference", {"budget": budget, "offload": host}, **sizes) for host in (None, "64GiB"))
    assert row.measured.peak_bytes <= row.plan.peak_bytes <= budget
    assert row.plan.host_bytes and row.plan.replay_flops <= 0.9 * plain.plan.replay_flops


@pytest.mark.parametrize("capture", [True, False])
def test_blocks_fit_below_their_floor_by_offloading(capture):
    def measure(**options):
        with rig.without_arithmetic(), torch.device("cuda"):
            model, x = Stack(lambda: Residual(256), 24), torch.empty(16384, 256)
            recut.apply(model, **options, capture=capture)
            return observe.measure(lambda: model(x).backward(), model, warm_ups=2).peak_bytes, recut.plans(model)[-1]

    budget = int(0.7 * measure(budget="min")[0])
    peak_bytes, plan = measure(budget=budget, offload=HOST)
    assert peak_bytes <= plan.peak_bytes <= budget and plan.host_bytes


def test_running_out_of_host_memory_is_an_error_and_the_next_step_works():
    model, reference, inputs = pair()
    call = compiled(model, {"policy": "per_block", "offload": 40_000})
    with pytest.raises(recut.PoolError, match="Raise offload, in_flight or imbalance"):
        _ = [call(*inputs) for _ in range(8)]
    for each in (reference, call):
        each(*inputs).backward()
    assert worst_error(model, reference) <= 1e-4


def test_changing_sizes_grow_neither_the_host_nor_the_device():
    model, x = Stack(lambda: Residual(16), 4).cuda(), torch.randn(400, 16).cuda()
    call, pool = (
        compiled(model, {"policy": "per_block", "offload": HOST + 512}, dynamic=True),
        pool_for(HOST + 512, x.device),
    )
    seen = set()
    for rows in [400, *torch.randint(50, 400, (199,)).tolist()]:
        call(x[:rows].clone()).backward()
        seen.add((pool.pinned_bytes, pool.free_bytes(), torch.cuda.memory_allocated()))
    assert len(seen) == 1 and pool.pinned_bytes


@pytest.mark.parametrize("way", ["eager", "captured", "wrappers"])
def test_microbatches_before_the_plan_and_longer_inputs_stay_within_the_host(way):
    model, x = Stack(lambda: Residual(16), 6).cuda(), torch.randn(256, 16).cuda()
    reference, options = copy.deepcopy(model), {"budget": "min", "offload": 20_000, "in_flight": 2}
    call = compiled(model, options, dynamic=True) if way == "eager" else WAYS[way](model, options)
    for each in (call, reference):
        for rows in (64, 64, 256) if way == "eager" else (64, 64):
            (each(x[:rows].clone()) + each(x[-rows:].clone())).backward()
    assert worst_error(model, reference) <= 1e-4


class Mixture(nn.Module):
    """Each token goes to one expert, which is given just its own rows."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 3, bias=False), nn.ModuleList(Residual(16) for _ in range(3))

    def forward(self, x):
        weights, routes = self.router(x).softmax(-1).max(-1, keepdim=True)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens = (routes[:, 0] == number).nonzero()[:, 0]
            mixed = mixed.index_add(0, tokens, expert(x[tokens]))
        return x + weights * mixed


@pytest.mark.parametrize("way", ["eager", "wrappers"])
def test_200_steps_with_changing_routes_grow_neither_the_host_nor_the_device(way):
    model, limit = Stack(Mixture, 2).cuda(), HOST + 1024
    reference, pool = copy.deepcopy(model), pool_for(limit, torch.device("cuda", 0))
    regions = {"policy": "modules", "modules": Residual} if way == "wrappers" else {}
    call, held = WAYS[way](model, regions | {"offload": limit}), []
    gc.collect()  # or the tensors of earlier tests would be freed partway
    with late_copies() as stream:
        for _ in range(200):
            x = (torch.randn(256, 16) + 2 * torch.randn(16)).cuda()  # the shift can leave an expert with no rows
            model.zero_grad()
            call(x).backward()
            held.append((pool.pinned_bytes, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
            assert pool.free_bytes() == limit
    assert len(stream.sizes) > 100
    # The pool reaches its size once it has seen a few steps' routes.
    assert len(set(held[10:])) == 1 and pool.pinned_bytes
    reference(x).backward()
    assert worst_error(model, reference) <= 1e-4


def test_a_call_of_the_backbone_offloads_as_its_plan_says():
    model, x = nn.Sequential(OrderedDict(backbone=Stack(Residual, 6))).cuda(), torch.randn(256, 16).cuda()
    reference = copy.deepcopy(model)
    recut.apply(model, budget="min", offload=HOST, structure={"blocks": Residual})
    for _ in range(2):
        with late_copies() as stream:
            for each in (model, reference):
                each.backbone(x).backward()
    assert recut.plans(model)[-1].host_bytes and stream.started
    assert worst_error(model, reference) <= 1e-4


def test_a_ranks_pipeline_stages_each_get_their_share_of_the_host():
    x, models = torch.randn(64, 16).cuda(), [Stack(Residual, 6).cuda() for _ in range(2)]
    with one_rank():
        stages = [PipelineStage(model, index, 2, x.device) for index, model in enumerate(models)]
        recut.apply(ScheduleLoopedBFS(stages, 2), policy="per_block", offload=9 * x.nbytes)
    losses, started = [], []
    with late_copies() as stream:
        for model in models:
            losses += [model(x), model(x)]
            started.append(stream.started)
        sum(losses).backward()
    assert started == [4, 8]


class Rewriting(nn.Module):
    """It writes to a block's input, and differentiates the block, while that input's copy is under way."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Residual(), Residual()])

    def forward(self, x):
        result = self.blocks[0](hidden := x.sin())
        hidden.mul_(2)
        return torch.autograd.grad(result.sum(), x)


@pytest.mark.parametrize("offload", [None, HOST])
def test_a_write_to_an_input_is_noticed_by_a_backward_inside_forward(offload):
    model = recut.apply(Rewriting().cuda(), policy="per_block", offload=offload)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        model(torch.randn(64, 16).cuda().requires_grad_())
