"""A share of a GPU, where the allocator's own counters tell what a step takes."""

import gc
import types
from unittest import mock

import pytest
import torch

import recut
from recut.options import parse_options
from recut.runtime.controller import accelerator
from recut.runtime.controller.share import controller_for
from tests.support import Residual, Stack

MIB, GIB = 2**20, 2**30


class Backbone(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def train(model, optimizer, x, copies, steps):
    for _ in range(steps):
        hidden = model(x)
        with torch.no_grad():
            target = hidden.repeat(1, copies).view(len(x), copies, -1).mean(1).sin()
        (hidden - target).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def job():
    gc.collect()  # or the tensors of earlier tests would be freed partway
    torch.cuda.empty_cache()
    device_bytes = int((torch.cuda.memory_allocated() + 14 * MIB) / 0.9)
    model, x = Backbone(lambda: Residual(64), count=8).cuda(), torch.randn(1024, 64).cuda()
    recut.apply(model, budget="auto", device_memory=device_bytes, capture=False)
    torch.cuda.reset_peak_memory_stats()
    return model, torch.optim.AdamW(model.parameters()), x, 0.9 * device_bytes


def test_a_teacher_is_measured_and_room_is_given_back_when_it_grows():
    model, optimizer, x, share_bytes = job()
    train(model, optimizer, x, copies=8, steps=4)
    assert share_bytes - 2 * MIB < torch.cuda.max_memory_allocated() <= share_bytes
    with pytest.warns(recut.BudgetWarning, match="in a step"):
        train(model, optimizer, x, copies=20, steps=1)
    torch.cuda.reset_peak_memory_stats()
    train(model, optimizer, x, copies=20, steps=2)
    assert torch.cuda.max_memory_allocated() <= share_bytes


def test_the_users_peak_stays_as_it_was():
    model, optimizer, x, _ = job()
    torch.empty(64 * MIB, device="cuda")
    peak_bytes = torch.cuda.max_memory_allocated()
    train(model, optimizer, x, copies=1, steps=3)
    assert torch.cuda.max_memory_allocated() == peak_bytes


class CountersDouble:
    """A test double for what the driver and the allocator report of an 80 GiB card."""

    def __init__(self, monkeypatch, allocated, free):
        self.stats = dict(torch.accelerator.memory_stats(torch.ones(1).cuda().device))
        self.stats |= {f"{kind}_bytes.all.current": allocated for kind in ("allocated", "reserved")}
        monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: self.stats)
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (free, 80 * GIB))
        self.budget = controller_for(parse_options({"budget": "auto"}))

    def budget_gib(self):
        self.budget.begin_batch([torch.ones(1).cuda()])
        return pytest.approx(self.budget.options.budget / GIB, abs=0.41)


def test_the_allocators_own_limit_is_kept(monkeypatch):
    torch.cuda.set_per_process_memory_fraction(0.5)
    try:
        assert CountersDouble(monkeypatch, allocated=8 * GIB, free=71 * GIB).budget_gib() == 0.9 * 40 - 8
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_memory_that_has_been_unmapped_is_free(monkeypatch):
    assert CountersDouble(monkeypatch, allocated=68 * GIB, free=71 * GIB).budget_gib() == 72 - 9


def test_the_page_cache_of_unified_memory_is_free(monkeypatch, tmp_path):
    (tmp_path / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable:   {70 * MIB} kB\n")
    monkeypatch.setattr(accelerator, "_MEMINFO", tmp_path / "meminfo")
    with mock.patch("torch.cuda.get_device_properties", return_value=types.SimpleNamespace(is_integrated=1)):
        assert CountersDouble(monkeypatch, allocated=4 * GIB, free=20 * GIB).budget_gib() == 72 - 10


def test_fragments_lower_the_plan_and_the_setting_is_named(monkeypatch):
    counters = CountersDouble(monkeypatch, allocated=8 * GIB, free=72 * GIB)
    assert counters.budget_gib() == 64
    counters.stats |= {"num_alloc_retries": 99, "inactive_split_bytes.all.peak": 9 * GIB}
    with pytest.warns(recut.BudgetWarning, match="expandable_segments:True"):
        assert counters.budget_gib() == 62
    assert counters.budget_gib() == 62
