"""The work between two attention calls, a few tokens at a time."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.passes.rewrites.heads import forms
from tests.support import TINY, Stack, assert_matches, compiled, one_step, routed, worst_error

TILED, REPLAYS = {"rewrites": ["tile_rows"]}, "replays and differentiates"
# Each way from two products to the hidden rows, and whether it works row by row.
ACTIVATIONS = {
    "gelu": (lambda up, gate: F.gelu(up), True),
    "gated": (lambda up, gate: F.silu(gate) * up, True),
    "halves": (lambda up, gate: torch.cat([part.relu().square() for part in up.chunk(2, -1)[::-1]], -1), True),
    "interleaved": (lambda up, gate: torch.cat([up[..., ::2].clamp(max=1), gate[..., 1::2]], -1), True),
    "normalised": (lambda up, gate: up * up.square().mean(-1, keepdim=True).rsqrt(), True),
    "over tokens": (lambda up, gate: up * up.softmax(-2), False),
    "batch statistics": (lambda up, gate: up - up.mean(-2, keepdim=True) / 2, False),
    "rolled": (lambda up, gate: up.roll(1, -2) * gate, False),
}


class Mlp(nn.Module):
    def __init__(self, activation, width=16, hidden=64):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.activation = activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(x), self.gate(x)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_it_applies_only_to_row_wise_work(name):
    activation, applies = ACTIVATIONS[name]
    model = Stack(lambda: Mlp(activation), count=2)
    assert_matches(model, one_step(torch.randn(3, 50, 16, requires_grad=True)), TILED, tolerance=1e-4)
    assert (forms(model, "tile_rows") == [f"{REPLAYS} a dense MLP"] * 2) == applies


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: ((x.detach().int() + 127) * (1 << 23)).view(torch.float32),
        lambda x: (x.detach().view(torch.int32) & -(1 << 23)).view(torch.float32),
    ],
    ids=["made from bits", "truncated"],
)
@pytest.mark.parametrize("rewrite", ["tile_rows", "tile_loss"])
def test_a_view_as_another_dtype_is_no_reshape(scale, rewrite):
    class Scaled(Mlp):
        def forward(self, x):
            hidden = 3 * self.up(x)
            return (
                self.down(hidden * scale(hidden)) if rewrite == "tile_rows" else (hidden * scale(hidden)).logsumexp(-1)
            )

    assert_matches(
        Stack(lambda: Scaled(None), count=1), one_step(torch.randn(150, 16)), {"rewrites": [rewrite]}, tolerance=1e-4
    )


@pytest.mark.parametrize("rewrite", ["tile_rows", "tile_loss"])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_loop_reads_state_as_forward_did(rewrite, through_data):
    class Shifted(Mlp):
        def __init__(self):
            super().__init__(None)
            self.register_buffer("shift", torch.randn(64))

        def forward(self, x):
            hidden = (self.up(x) + self.shift).tanh()
            return self.down(hidden) if rewrite == "tile_rows" else hidden.logsumexp(-1).sin()

    def train(call, module):
        loss, shift = call(torch.randn(150, 16)), module.blocks[0].shift
        (shift.data if through_data else shift).add_(1)
        loss.backward()

    assert_matches(model := Stack(Shifted, count=1), train, {"rewrites": [rewrite]})
    assert forms(model, rewrite)


def test_dropout_is_not_drawn_again():
    model = Stack(lambda: Mlp(lambda up, gate: F.dropout(up.tanh(), 0.5)), count=2)
    assert_matches(model, one_step(torch.randn(150, 16)), TILED)
    assert forms(model, "tile_rows")


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_experts_with_empty_and_split_groups_at_changing_sizes(compiler):
    def train(call, module):
        for count in (150, 33):
            call(torch.randn(count, 16)).backward()

    model = Stack(Routed, count=1)
    model.blocks[0].router.bias.data[1] = -100
    assert_matches(model, train, TILED, compiler, dynamic=True)
    assert forms(model, "tile_rows") == [f"{REPLAYS} a routed layer"]


# These make a row depend on its place among all the sorted rows.
BY_POSITION = ("masked", "repeated rows", "filled with one", "read twice")


@pytest.mark.parametrize("name", COMBINES)
def test_a_routed_layer_is_tiled_by_tokens_unless_its_order_matters(name):
    model = Stack(lambda: Routed(COMBINES[name][0], bias=True), count=1)
    assert_matches(model, one_step(torch.randn(150, 16, requires_grad=True)), TILED)
    assert (f"{REPLAYS} a routed layer" in forms(model, "tile_rows")) == (name not in BY_POSITION)


def test_the_counts_of_a_tiled_routed_layer_are_whole():
    model, inputs = routed(dataclasses.replace(TINY, blocks=2, seq=64))
    assert_matches(model, one_step(*inputs), TILED | {"policy": "per_block"}, tolerance=1e-4)
    assert f"{REPLAYS} a routed layer" in forms(model, "tile_rows")
    assert model.blocks[1].ffn.router.load.sum() == inputs[0].numel() * TINY.top_k


def test_backward_takes_the_routes_of_forward():
    model = Stack(Routed, count=1)
    loss = compiled(model, TILED)(torch.randn(150, 16))
    with torch.profiler.profile() as profile:
        loss.backward()
    names = {event.name for event in profile.events()}
    assert "aten::_softmax" in names and "aten::topk" not in names


@pytest.mark.parametrize("make", [Routed, lambda: Mlp(ACTIVATIONS["gated"][0])], ids=["routed", "dense"])
def test_a_flop_counter_sees_the_products_in_a_loop(make):
    model, x, counts = Stack(make, count=1), torch.randn(150, 16), []
    (loss := compiled(model, TILED)(x)).backward(retain_graph=True)
    for each in (model(x), loss):
        with FlopCounterMode(display=False) as counter:
            each.backward()
        counts.append(counter.get_total_flops())
    assert counts[0] < counts[1] < 2 * counts[0]


class WithSideResult(Mlp):
    def __init__(self):
        super().__init__(ACTIVATIONS["gated"][0])
        self.side = nn.Linear(16, 64)

    def forward(self, x):
        x = x.tanh()
        return super().forward(x), self.side(x).relu().sqrt().sum(-1)


def test_a_result_that_gets_no_gradient_gives_none():
    reference = copy.deepcopy(model := nn.Sequential(WithSideResult()))
    x = torch.randn(150, 16, requires_grad=True)
    for each in (reference, recut.apply(model, policy="per_block", **TILED)):
        each(x)[0].sum().backward()
    assert worst_error(model, reference) < 1e-5 and model[0].side.weight.grad is None and forms(model, "tile_rows")


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_in_bf16_it_is_no_further_from_fp32_than_plain_autograd(compiler):
    exact, x = (
        Stack(lambda: Mlp(ACTIVATIONS["gated"][0]), count=2).bfloat16().float(),
        torch.randn(2, 512, 16).bfloat16(),
    )
    plain, model = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    recut.apply(model, policy="per_block", compiler=compiler, **TILED)
    for each, given in ((exact, x.float()), (plain, x), (model, x)):
        each(given).backward()
    errors = [
        sum(
            (own.grad - true.grad).square().sum()
            for own, true in zip(each.parameters(), exact.parameters(), strict=True)
        )
        for each in (model, plain)
    ]
    assert errors[0].sqrt() <= 1.02 * errors[1].sqrt() and forms(model, "tile_rows")


def experts_across_ranks():
    model, inputs = routed(group=dist.group.WORLD, seed=dist.get_rank())
    reference = copy.deepcopy(model, {id(dist.group.WORLD): dist.group.WORLD})
    reference(*inputs).backward()
    compiled(model, TILED)(*inputs).backward()
    assert worst_error(model, reference) < 1e-5
    assert forms(model, "tile_rows").count(f"{REPLAYS} the experts") == 2


def it_sets_the_floor_at_long_context(compiler):
    x, peaks = torch.randn(8192, 32), {}
    for rewrites in ("none", "auto"):
        model = Stack(lambda: Mlp(ACTIVATIONS["gated"][0], 32, 256), count=2)
        call = compiled(model, {"budget": "min", "rewrites": rewrites}, compiler)
        call(x).backward()
        model.zero_grad()
        peaks[rewrites] = meter.peak_of(lambda call=call: call(x).backward())
        assert peaks[rewrites] <= 1.01 * recut.plans(model)[-1].peak_bytes
    assert peaks["auto"] < peaks["none"] / 3


class PreNormMlp(Mlp):
    def __init__(self, width, hidden):
        super().__init__(ACTIVATIONS["gated"][0], width, hidden)
        self.norm = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return super().forward(x * self.norm)


def the_plan_holds_where_terms_and_rows_peak_together(rows, hidden):
    """A tile makes its widest rows first, and its last term at the end. Its peak may lie between the two."""
    model, x = Stack(lambda: PreNormMlp(128, hidden), count=1), torch.randn(rows, 128)
    call = compiled(model, {"budget": "min"} | TILED)
    call(x).backward()
    model.zero_grad()
    assert meter.peak_of(lambda: call(x).backward()) <= recut.plans(model)[-1].peak_bytes


class Normed(Stack):
    def __init__(self):
        super().__init__(lambda: Mlp(ACTIVATIONS["gated"][0], 32, 256), count=1)
        self.norm = WrittenOutNorm()

    def forward(self, x):
        return self.norm(self.blocks[0](x))[..., 0].sum()


class WrittenOutNorm(nn.Module):
    def forward(self, x):
        wide = x.double()
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).float()


def the_final_norm_does_not_set_the_floor():
    reference, x = copy.deepcopy(model := Normed()), torch.randn(16384, 32)
    reference(x).backward()
    recut.apply(model, budget="min")
    for rows in (len(x), len(x) // 3, len(x)):
        model.zero_grad()
        assert meter.peak_of(lambda rows=rows: model(x[:rows]).backward()) < 5 * x.nbytes
    assert worst_error(model, reference) < 1e-4


CASES = [("experts_across_ranks",)]
PEAKS = [("it_sets_the_floor_at_long_context", compiler) for compiler in ("eager", "inductor")]
PEAKS += [("the_plan_holds_where_terms_and_rows_peak_together", rows, 1024) for rows in (256, 512, 2048)]
PEAKS.append(("the_final_norm_does_not_set_the_floor",))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


@pytest.mark.parametrize("case", PEAKS, ids=str)
def test_measured_peaks(case):
    assert_passes(__name__, PEAKS, case, ranks=1)
