"""The allocator's peak against the plan, at real widths. benchmarks/cuda.py has the whole table."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recut
from benchmarks import cuda
from tests import rig
from tests.rig import observe
from tests.support import Stack, compiled

SIZES = {"blocks": 2, "batch": 4}


def assert_close_to_the_plan(measured, plan):
    assert measured.peak_bytes <= plan.peak_bytes
    assert measured.tensor_peak_bytes >= 0.95 * cuda.tensor_peak_bytes(plan)


@pytest.mark.parametrize(
    ("name", "vocab", "options"),
    [
        ("reference", 50280, {}),  # the logits' gradient overwrites the saved logits, whose rows are padded
        ("reference", 4096, {"policy": "per_block"}),
        ("reference", 50280, {"budget": "min"}),
        ("mixtral", 4096, {"budget": "min"}),
        ("llama", 4096, {"policy": "per_block"}),
        ("llama", 50280, {"budget": "min"}),
    ],
    ids=str,
)
def test_the_peak_is_at_or_just_under_the_plan(name, vocab, options):
    row = cuda.measure(name, options, vocab=vocab, **SIZES)
    assert_close_to_the_plan(row.measured, row.plan)


@pytest.mark.parametrize("name", ["reference", "llama"])
def test_no_options_costs_about_what_stock_inductor_does(name):
    stock, ours = (cuda.measure(name, options, vocab=4096, **SIZES).measured for options in (None, {}))
    assert ours.kernels <= stock.kernels and ours.launches <= stock.launches
    assert ours.moved_bytes <= 1.01 * stock.moved_bytes
    assert ours.peak_bytes <= stock.peak_bytes


class Head(nn.Module):
    """A dense model whose hidden and logit rows are both padded, with a loss that may pass through three dimensions."""

    def __init__(self, loss):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*sizes, False) for sizes in ((512, 2056), (512, 2056), (2056, 512)))
        self.head, self.loss = nn.Linear(512, 50280, False), loss

    def forward(self, x, targets):
        return LOSSES[self.loss](self.head(x + self.down(F.silu(self.gate(x)) * self.up(x))), targets.flatten())


LOSSES = {
    "flat": lambda logits, targets: F.cross_entropy(logits.flatten(0, 1).float(), targets),
    "cast first": lambda logits, targets: F.cross_entropy(logits.float().flatten(0, 1), targets),
    "smoothed": lambda logits, targets: F.cross_entropy(logits.flatten(0, 1) / 3, targets, label_smoothing=0.1),
    "capped": lambda logits, targets: F.cross_entropy((logits.flatten(0, 1).float() / 30).tanh() * 30, targets),
}


@pytest.mark.parametrize("options", [{}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_planned_overwrite_happens(loss, options):
    with rig.without_arithmetic(), torch.device("cuda"):
        model, x = Head(loss).bfloat16(), torch.empty(4, 2048, 512, dtype=torch.bfloat16)
        call, targets = compiled(model, options, "inductor"), torch.zeros(4, 2048, dtype=torch.long)
        measured = observe.measure(lambda: call(x, targets).backward(), model)
    plan = recut.plans(model)[-1]
    assert_close_to_the_plan(measured, plan)


class LongAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(1024, 3072, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 8, 128)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def long_context(set_up):
    with rig.without_arithmetic(), torch.device("cuda"):
        model, x = Stack(LongAttention, 2).bfloat16(), torch.empty(1, 32768, 1024, dtype=torch.bfloat16)
        call = set_up(model)
        return model, observe.measure(lambda: call(x).backward(), model, warm_ups=2)


def test_a_peak_inside_attentions_backward_is_planned():
    model, measured = long_context(lambda model: compiled(model, {"budget": "min"}, "inductor"))
    plan = recut.plans(model)[-1]
    assert measured.tensor_peak_bytes < 0.95 * measured.peak_bytes  # the kernel's scratch sets the peak
    assert 0.95 * plan.peak_bytes <= measured.peak_bytes <= plan.peak_bytes


@pytest.mark.parametrize("capture", [True, False])
def test_blocks_hold_their_lowest_budget(capture):
    with pytest.raises(recut.BudgetError) as refusal:
        long_context(lambda model: recut.apply(model, budget=1, capture=capture))
    _, measured = long_context(lambda model: recut.apply(model, budget=refusal.value.minimum_bytes, capture=capture))
    assert measured.peak_bytes <= refusal.value.minimum_bytes
