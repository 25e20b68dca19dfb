"""Offloaded saves on CUDA code: gradients under the latest copies that the events allow, peaks, and the pool."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch

import recut
from benchmarks import cuda
from recut.ops.host.pool import pool_for
from recut.passes.emit import graphs
from tests import rig
from tests.cuda.test_peaks import SIZES
from tests.ops.copy_double import late_copies
from tests.rig import observe
from tests.support import TINY, Residual, Stack, compiled, routed, worst_error

HOST = 1 << 30
WAYS = {
    "inductor": lambda model, options: compiled(model, options, "inductor"),
    "eager": compiled,
    "apply": lambda model, options: recut.apply(model, **options),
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
    plain, row = (cuda.measure("reference", {"budget": budget, "offload": it}, **sizes) for it in (None, "64GiB"))
    assert row.measured.peak_bytes <= row.plan.peak_bytes <= budget
    assert row.plan.host_bytes and row.plan.replay_flops <= 0.9 * plain.plan.replay_flops


def test_wrappers_fit_below_their_floor_by_offloading():
    def measure(**options):
        with rig.without_arithmetic(), torch.device("cuda"):
            model, x = Stack(lambda: Residual(256), 24), torch.empty(16384, 256)
            recut.apply(model, **options)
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


@pytest.mark.parametrize("way", ["eager", "apply"])
def test_microbatches_before_the_plan_and_longer_inputs_stay_within_the_host(way):
    model, x = Stack(lambda: Residual(16), 6).cuda(), torch.randn(256, 16).cuda()
    reference, options = copy.deepcopy(model), {"budget": "min", "offload": 20_000, "in_flight": 2}
    call = compiled(model, options, dynamic=True) if way == "eager" else recut.apply(model, **options)
    for each in (call, reference):
        for rows in (64, 64, 256) if way == "eager" else (64, 64):
            (each(x[:rows].clone()) + each(x[-rows:].clone())).backward()
    assert worst_error(model, reference) <= 1e-4
