"""Attention, a group of heads at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import flop_registry

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.attentions import ATTENTIONS, Attention, repeated, scores
from tests.passes.rewrites.heads import forms
from tests.support import Stack, assert_matches, one_step, worst_error

TILED = {"rewrites": ["tile_attention"]}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_one_loop_holds_only_what_works_head_by_head(name):
    attend, applies = ATTENTIONS[name]
    model = Stack(lambda: Attention(attend), count=1)
    assert_matches(model, one_step(torch.randn(2, 24, 16, requires_grad=True)), TILED, tolerance=1e-4)
    assert (len(forms(model, "tile_attention")) == 1) == applies


@pytest.mark.parametrize("name", ["fused", "written out"])
@pytest.mark.parametrize(("heads", "key_heads", "tiles"), [(6, 1, 6), (9, 3, 3), (1, 1, None)])
def test_the_groups_follow_the_key_heads(name, heads, key_heads, tiles):
    model = Stack(lambda: Attention(ATTENTIONS[name][0], heads, key_heads), count=1)
    assert_matches(model, one_step(torch.randn(1, 24, 16)), TILED, tolerance=1e-4)
    taken = [description.rpartition(", in ")[2] for _, _, description in recut.plans(model)[-1].rewrites]
    assert taken == ([f"{tiles} tiles"] if tiles else [])


def test_it_does_not_need_pytorchs_formula_for_attention(monkeypatch):
    def formula_double(*args, **kwargs):
        raise AssertionError("as in PyTorch 2.11 on a GPU, where heads share keys")

    for suffix in ("", "_backward"):
        kernel = getattr(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{suffix}")
        monkeypatch.setitem(flop_registry, kernel, formula_double)
    model = Stack(lambda: Attention(ATTENTIONS["fused"][0], 9, 3), count=1)
    assert_matches(model, one_step(torch.randn(1, 24, 16)), TILED, tolerance=1e-4)
    assert forms(model, "tile_attention")


def test_dropout_draws_what_it_would_have():
    model = Stack(lambda: Attention(lambda q, k, v: F.dropout(scores(q, k).softmax(-1)) @ repeated(v, q)), count=1)
    assert_matches(model, one_step(torch.randn(2, 24, 16)), TILED, tolerance=1e-4)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_changing_sizes(compiler):
    def train(call, module):
        for batch, length in ((2, 24), (3, 37)):
            call(torch.randn(batch, length, 16)).backward()

    model = Stack(lambda: Attention(ATTENTIONS["rotated"][0]), count=1)
    assert_matches(model, train, TILED, compiler, tolerance=1e-4, dynamic=True)
    assert forms(model, "tile_attention")


def it_sets_the_floor_of_an_uncompiled_model(name):
    x, peaks = torch.randn(1, 768, 16), {}
    reference = Stack(lambda: Attention(ATTENTIONS[name][0], 8, 8), count=2)
    models = {rewrites: copy.deepcopy(reference) for rewrites in ("none", "auto")}
    reference(x).backward()
    for rewrites, model in models.items():
        recut.apply(model, budget="min", rewrites=rewrites)
        for _ in range(2):
            model.zero_grad()
            peak = meter.peak_of(lambda model=model: model(x).backward())
            peaks[rewrites] = max(peak, peaks.get(rewrites, 0))
        assert peak <= 1.01 * recut.plans(model)[-1].peak_bytes and worst_error(model, reference) < 1e-4
    assert peaks["auto"] < peaks["none"] / 2


class Convolved(nn.Module):
    """The short convolution before a linear attention."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 256), nn.Linear(256, 16)
        self.convolution = nn.Conv1d(256, 256, 4, padding=3, groups=256, bias=False).requires_grad_(False)

    def forward(self, x):
        return x + self.down(self.convolution(self.up(x).mT)[..., : x.shape[1]].mT)


def chunked(q, k, v):
    """It pads transposed heads to whole chunks, which here takes no padding."""
    padding = (0, 0, 0, -q.shape[2] % 64)
    q, k, v = (F.pad(it, padding).unflatten(2, (-1, 64)) for it in (q, k, v))
    return ((q @ k.mT).tanh() @ v).flatten(2, 3)


def a_plan_counts_what_kernels_really_allocate(name):
    make = {"convolution": Convolved, "attention": Attention, "padding": lambda: Attention(chunked, 8, 8)}[name]
    model, x = recut.apply(Stack(make, count=2), budget="min", rewrites="none"), torch.randn(2, 1024, 16)
    for _ in range(2):
        model.zero_grad()
        peak = meter.peak_of(lambda: model(x).backward())
    assert peak <= 1.01 * recut.plans(model)[-1].peak_bytes


PEAKS = [("it_sets_the_floor_of_an_uncompiled_model", name) for name in ("written out", "linear")]
PEAKS += [("a_plan_counts_what_kernels_really_allocate", name) for name in ("convolution", "attention", "padding")]


@pytest.mark.parametrize("case", PEAKS, ids=str)
def test_measured_peaks(case):
    assert_passes(__name__, PEAKS, case, ranks=1)
