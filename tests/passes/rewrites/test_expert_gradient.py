"""Without the experts' output, backward gives the same gradients, and forward is the same bit for bit."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist

import recut
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.passes.rewrites.heads import forms
from tests.support import TINY, Count, Stack, assert_matches, compiled, one_step, routed, worst_error

REWRITTEN = {"rewrites": ["expert_gradient"]}


@pytest.mark.parametrize("name", COMBINES)
def test_it_applies_only_where_rows_are_just_moved_and_weighted(name):
    combine, applies = COMBINES[name]
    model = Stack(lambda: Routed(combine), count=2)
    assert_matches(model, one_step(torch.randn(40, 16)), REWRITTEN)
    assert len(forms(model, "expert_gradient")) == (2 if applies else 0)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("name", ["gathered", "added", "batched product"])
def test_with_a_bias_and_changing_sizes(name, compiler):
    def train(call, module):
        for count in (40, 23):
            call(torch.randn(count, 16)).backward()

    model = Stack(lambda: Routed(COMBINES[name][0], bias=True), count=1)
    assert_matches(model, train, REWRITTEN, compiler, dynamic=True)
    assert len(forms(model, "expert_gradient")) == 1


@pytest.mark.parametrize("rewrite", ["expert_gradient", "tile_rows"])
def test_equal_blocks_with_symbolic_sizes_share_their_drafts(rewrite):
    def train(call, module):
        for count in (70, 93):
            call(torch.randn(count, 16)).backward()

    model = Stack(lambda: Routed(COMBINES["gathered"][0], bias=True), count=3)
    assert_matches(model, train, {"rewrites": rewrite}, dynamic=True)
    assert len(forms(model, rewrite)) == 3


def test_frozen_experts_need_no_weight_gradient():
    model = Stack(Routed, count=2)
    for block in model.blocks:
        block.down.requires_grad_(False)
    assert_matches(model, one_step(torch.randn(40, 16)), REWRITTEN)
    assert len(forms(model, "expert_gradient")) == 2


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_in_bf16_forward_is_unchanged_and_gradients_are_no_worse(compiler):
    exact = Stack(lambda: Routed(COMBINES["gathered"][0], width=32, hidden=32), count=1).bfloat16().float()
    exact.blocks[0].router.bias.data += torch.tensor([4.0, 3.0, -4.0, -4.0])  # so that both dtypes route alike
    stock, model, x = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).bfloat16(), torch.randn(512, 32).bfloat16()
    exact(x.float()).backward()
    losses = compiled(stock, {}, compiler)(x), compiled(model, REWRITTEN, compiler)(x)
    torch.autograd.backward(losses)
    assert torch.equal(*losses) and forms(model, "expert_gradient")
    assert worst_error(model, exact) <= 1.25 * worst_error(stock, exact)


def exchanges(model, inputs, options):
    """The widths of the tensors that backward sends."""

    class Widths(Count):
        def handle(self, op, args, kwargs):
            self.ops.update([args[0].shape[-1]] if "all_to_all" in str(op) else [])
            return op(*args, **kwargs)

    loss = compiled(model, options)(*inputs)
    with Widths() as widths:
        loss.backward()
    return widths.ops


def across_ranks(options):
    model, inputs = routed(group=dist.group.WORLD, seed=dist.get_rank())
    reference = copy.deepcopy(model, {id(dist.group.WORLD): dist.group.WORLD})
    reference(*inputs).backward()
    sent = exchanges(model, inputs, REWRITTEN | dict(options))
    assert worst_error(model, reference) < 1e-5
    # A replayed block repeats its dispatch, and no longer its combine.
    assert sent == {1: 4, TINY.width: 6 if options else 4}


def ranks_with_different_budgets_take_it_together():
    model, inputs = routed(dataclasses.replace(TINY, seq=128), dist.group.WORLD, seed=dist.get_rank())
    reference = copy.deepcopy(model, {id(dist.group.WORLD): dist.group.WORLD})
    reference(*inputs).backward()
    sent = exchanges(model, inputs, REWRITTEN | {"budget": "min" if dist.get_rank() else 1 << 40})
    assert worst_error(model, reference) < 1e-5 and sent[1] == 4
    assert bool(recut.plans(model)[0].rewrites) == bool(dist.get_rank())


CASES = [
    ("across_ranks", ()),
    ("across_ranks", (("policy", "per_block"),)),
    ("ranks_with_different_budgets_take_it_together",),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
