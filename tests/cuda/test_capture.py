"""Captured blocks on CUDA tensors: peaks from the first step, the host, packing, dropout and autocast."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.autograd import set_multithreading_enabled

import recut
from benchmarks import meter
from recut.runtime.replay import value_check
from tests import rig
from tests.ops.copy_double import late_copies
from tests.runtime.capture.support import assert_captured
from tests.support import Residual, Stack, worst_error

HOST = 1 << 30


class Dropping(Residual):
    def forward(self, x):
        return x + nn.functional.dropout(self.down(self.up(x).tanh()), 0.1)


@pytest.mark.parametrize(
    ("options", "is_used"),
    [
        ({}, lambda plan: plan.replayed),
        ({"offload": 4 * HOST}, lambda plan: plan.host_bytes),
    ],
    ids=["replay", "offload"],
)
def test_every_step_is_within_the_budget_and_later_ones_within_the_plan(options, is_used):
    def peak_bytes():
        model.zero_grad()
        return meter.peak_of(lambda: model(x).backward(), on_gpu=True)

    with rig.without_arithmetic():
        with torch.device("cuda"):
            model, x = Stack(lambda: Dropping(1024), 8), torch.empty(32768, 1024)
        peak_bytes()  # cuBLAS takes its workspaces once
        budget = int(0.75 * peak_bytes())
        recut.apply(model, budget=budget, **options)
        first, *later = (peak_bytes() for _ in range(3))
    assert_captured(model)
    plan = recut.plans(model)[-1]
    assert first <= budget and 0.9 * plan.peak_bytes <= max(later) <= plan.peak_bytes <= budget, (first, later, plan)
    assert is_used(plan), plan


def test_packed_saves_are_within_the_plan():
    model, x = Stack(lambda: Residual(128), 12).cuda(), torch.randn(1024, 128).cuda()
    reference = copy.deepcopy(model)
    budget = meter.peak_of(lambda: reference(x).backward(), on_gpu=True) * 4 // 5
    recut.apply(model, budget=budget, save_format="mxfp8", hardware="cpu", rewrites="none")
    for _ in range(2):
        model.zero_grad()
        peak_bytes = meter.peak_of(lambda: model(x).backward(), on_gpu=True)
        assert peak_bytes <= budget
    plan = recut.plans(model)[-1]
    assert any(save.packed for save in plan.saved) and peak_bytes <= plan.peak_bytes, plan
    assert 0 < worst_error(model, reference) < 0.1


def test_offloaded_saves_come_back_in_time():
    """At a CPU's prices, a copy to the host is cheaper than a replay."""
    model, x = Stack(Dropping, 6).cuda(), torch.randn(4096, 16).cuda()
    reference = copy.deepcopy(model)
    budget = meter.peak_of(lambda: reference(x).backward(), on_gpu=True) * 3 // 4
    recut.apply(model, budget=budget, offload=HOST, hardware="cpu")(x).backward()
    with late_copies() as stream:
        for module in (reference, model):
            module.zero_grad()
            torch.manual_seed(1)
            module(x).backward()
    assert_captured(model)
    assert worst_error(model, reference) <= 1e-5
    assert stream.started and max(stream.sizes) > x.nbytes  # a hidden tensor, and not only the blocks' inputs


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min", "rewrites": "none"}], ids=str)
def test_autocast_and_dropout_give_eager_results_and_one_wait_at_most(options):
    model, x = Stack(Dropping).cuda(), torch.randn(64, 16).cuda()
    reference, losses, waits = copy.deepcopy(model), [], []

    def step(module):
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.bfloat16):
            losses.append(module(x))
        losses[-1].backward()

    def note_wait(frame, event, function):
        if event == "c_call" and function.__name__ in ("synchronize", "_cuda_synchronize", "item", "tolist"):
            waits.append(f"{function.__name__} in {frame.f_code.co_filename}")

    recut.apply(model, **options)
    for module in (reference, model, reference):
        step(module)
    with set_multithreading_enabled(False):  # the profile function sees one thread
        sys.setprofile(note_wait)
        try:
            step(model)
        finally:
            sys.setprofile(None)
    assert_captured(model)
    assert len({loss.item() for loss in losses}) == 1 and worst_error(model, reference) <= 1e-2
    # The check of what replays read, as backward ends. The rig's own kernels read values too.
    assert [wait for wait in waits if "tests/rig" not in wait] == [f"synchronize in {value_check.__file__}"]
