"""Rows that an ignore index or a mask rules out never reach the head, in a graph and in uncompiled code."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import recut
from recut.dumps.load import load, survey
from recut.options import parse_options
from recut.passes.loops import needed_rows
from recut.passes.rewrites.skip_rows import refusal
from tests.passes.rewrites.heads import LOSSES, VOCAB, WIDTH, Language, cross_entropy, forms, log_probabilities
from tests.support import assert_same_step, compiled


def masked(values, labels):
    return (values * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


def with_masked_accuracy(logits, labels):
    return cross_entropy(logits, labels) + ((logits.argmax(-1) == labels % 3) & (labels >= 0)).sum()


def token_losses(logits, labels):
    return cross_entropy(logits, labels.clamp(min=0), reduction="none").view_as(labels)


# Each loss, and the head's products that a graph spends on a row with a label, and on one without.
SKIPPING = {
    "ignored": (cross_entropy, 3, 0),
    "smoothed": (LOSSES["smoothed"][0], 3, 0),
    "classes second": (LOSSES["classes second"][0], 3, 0),
    "multiplied": (lambda x, y: masked(token_losses(x, y), y), 3, 0),
    "gathered": (lambda x, y: -masked(log_probabilities(x, y), y), 3, 0),
    "filled": (lambda x, y: token_losses(x, y).masked_fill(y < 0, 0).mean(), 3, 0),
    "masked z-loss": (lambda x, y: cross_entropy(x, y) + masked(x.logsumexp(-1).square(), y), 3, 0),
    "a logarithm before the mask": (lambda x, y: masked(x.softmax(-1)[..., :99].sum(-1).log(), y), 3, 0),
    "masked accuracy": (with_masked_accuracy, 3, 0),
    "for each sequence": (lambda x, y: (log_probabilities(x, y) * (y >= 0)).sum(-1).softmax(0)[0], 4, 0),
    # Near misses: something reads every row.
    "z-loss": (LOSSES["z-loss"][0], 3, 3),
    "accuracy": (lambda x, y: cross_entropy(x, y) + (x.argmax(-1) == y % 3).sum(), 3, 3),
    "filled with one": (lambda x, y: (token_losses(x, y).masked_fill(y < 0, 1) * x.sum(-1)).mean(), 3, 3),
    "both branches": (lambda x, y: torch.where(y >= 0, token_losses(x, y), x.amax(-1)).mean(), 3, 3),
    "added to the mask": (lambda x, y: (token_losses(x, y) + (y >= 0)).square().mean(), 3, 3),
    "a mask of another row": (lambda x, y: (token_losses(x, y).flip(1) * (y >= 0)).mean(), 4, 1),
}
# Uncompiled, each sum is a loop of its own.
UNCOMPILED = ("ignored", "multiplied", "gathered", "filled", "for each sequence", "a mask of another row")


def sparse_batch(share=4):
    """The last of every few tokens has a label."""
    tokens, labels = torch.randint(VOCAB, (2, 4, 32), generator=torch.Generator().manual_seed(0))
    return tokens.clone(), labels.masked_fill(torch.arange(32) % share != share - 1, -100)


def head_products(call, inputs):
    """The rows that one step sends through a product with the head's weight or for its gradient."""
    with torch.profiler.profile(record_shapes=True) as profile:
        call(*inputs).backward()
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    shapes = [it.input_shapes[first[it.name] :] for it in profile.events() if it.name in first]
    return sum(math.prod([*left, right[1]]) for left, right, *_ in shapes if VOCAB in (*left, *right)) / VOCAB / WIDTH


def set_up(model, way):
    if way == "uncompiled":
        return recut.apply(model, policy="none", rewrites="skip_rows")
    return compiled(model, {"rewrites": "skip_rows"}, way)


@pytest.mark.parametrize(
    ("way", "name"),
    [*(("eager", name) for name in SKIPPING), *(("uncompiled", name) for name in UNCOMPILED), ("inductor", "ignored")],
)
def test_only_the_rows_that_count_reach_the_head(way, name):
    loss, labelled, unlabelled = SKIPPING[name]
    reference = copy.deepcopy(model := Language(loss, "biased"))
    call, (tokens, labels) = set_up(model, way), sparse_batch()
    for given in (labels, sparse_batch(1)[1], torch.full_like(labels, -100)):
        for scale in (-3, math.inf):
            assert_same_step(call, model, reference, (tokens, given), scale)
    assert head_products(call, (tokens, labels)) == 32 * labelled + 96 * unlabelled


@pytest.mark.parametrize("way", ["eager", "uncompiled"])
def test_rows_that_a_slice_leaves_out_are_skipped(way):
    reference = copy.deepcopy(model := Language(LOSSES["last rows"][0]))
    assert_same_step(call := set_up(model, way), model, reference, sparse_batch())
    assert head_products(call, sparse_batch()) == 3 * 4 * 20 // 4


@pytest.mark.parametrize("way", ["eager", "uncompiled"])
def test_backward_skips_the_rows_that_the_caller_gives_no_gradient(way):
    reference = copy.deepcopy(model := Language(log_probabilities))
    call = set_up(model, way)
    steps = [lambda x, y, run=run: masked(run(x, y), y) for run in (call, reference)]
    for step in steps:
        step(*sparse_batch()).backward()
    torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (model, reference)))
    assert head_products(steps[0], sparse_batch()) == 128 + 3 * 32


def test_a_mask_that_trains_needs_every_row():
    class Weighted(Language):
        def forward(self, tokens, labels):
            hidden = self.blocks[0](self.embed(tokens))
            gate = hidden[..., 0] * (labels >= 0) + (hidden[..., 1] - hidden[..., 1].detach())
            return (token_losses(self.head(hidden), labels) * gate).mean()

    reference = copy.deepcopy(model := Weighted())
    for call in (set_up(model, "eager"), reference):
        call(*sparse_batch()).backward()
    torch.testing.assert_close(model.embed.weight.grad, reference.embed.weight.grad)


def test_a_cuda_graph_that_is_being_captured_runs_every_row(monkeypatch):
    reference = copy.deepcopy(model := Language())
    monkeypatch.setattr(needed_rows, "is_capturing", lambda device: True)
    assert_same_step(call := set_up(model, "uncompiled"), model, reference, sparse_batch())
    assert head_products(call, sparse_batch()) == 3 * 128


@pytest.mark.parametrize("setting", [{"mode": "reduce-overhead"}, {"inductor": {"triton.cudagraphs": True}}], ids=str)
def test_a_compile_that_makes_cuda_graphs_skips_nothing(setting):
    assert refusal(parse_options({"budget": "min"}), 10**15, "bfloat16", "cuda") is None
    assert "CUDA graph" in refusal(parse_options({"budget": "min", **setting}), 10**15, "bfloat16", "cuda")


@pytest.mark.parametrize(
    ("loss", "options", "reason"),
    [
        (cross_entropy, {"budget": "min"}, "too small"),
        (LOSSES["penalty"][0], {"rewrites": "skip_rows"}, "no ignore index"),
    ],
)
def test_the_dump_says_why_no_row_is_skipped(loss, options, reason, tmp_path):
    compiled(model := Language(loss), options | {"dump": tmp_path})(*sparse_batch()).backward()
    declined = load(survey(tmp_path)[0].path).graph.declined
    assert not forms(model, "skip_rows") and any(name == "skip_rows" and reason in why for name, _, why in declined)


@pytest.mark.parametrize(("share", "products"), [(4, 3 * 1024), (1, 3 * 4096)])
def test_a_budget_with_room_keeps_the_tiles_only_if_they_skip_enough(share, products):
    model = recut.apply(Language(lambda x, y: F.cross_entropy(x.transpose(1, 2), y)), budget="1GiB", capture=False)
    inputs = [tensor.repeat(1, 32) for tensor in sparse_batch(share)]
    model(*inputs).backward()
    assert head_products(model, inputs) == products
    assert bool(forms(model, "skip_rows")) == bool(forms(model, "tile_loss")) == (share > 1)
