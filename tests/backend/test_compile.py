"""Policies and budgets through torch.compile, on one rank."""

import dataclasses
import functools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import recut
from tests.support import POLICIES, TINY, Residual, Stack, assert_matches, compiled, one_step, routed, saved_bytes


def replayed_kernels(model):
    """The modules whose matmuls and attention are replayed."""
    replayed = recut.plans(model)[-1].replayed
    return {tensor.module for tensor in replayed if "mm" in tensor.op or "attention" in tensor.op}


def in_blocks(blocks, *paths):
    return {f"blocks.{block}.{path}" for block in blocks for path in paths}


ATTENTION = ("attention", "attention.qkv")
ROUTED = (*ATTENTION, "attention.out", "ffn.router", "ffn.experts", "ffn.shared.up")
WHOLE = in_blocks([0], *ATTENTION, "attention.out", "ffn.up") | in_blocks([1, 2], *ROUTED)
# A region stops early: the product that ends it is replayed only where backward reads its result.
EXPECTED = {
    "per_block": WHOLE,
    "chunk": WHOLE | {"blocks.0.ffn.down", "blocks.1.ffn.shared.down"},
    "selected_blocks": in_blocks([1], *ROUTED),
    "attention": in_blocks([0, 1, 2], *ATTENTION),
    "moe_expert": in_blocks([1, 2], "ffn.experts"),
    "unpermute": set(),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_replays_its_regions_and_nothing_else(name):
    model, batch = routed()
    assert_matches(model, one_step(*batch), POLICIES[name])
    assert replayed_kernels(model) == EXPECTED[name]


def test_policies_combine():
    model, batch = routed()
    assert_matches(model, one_step(*batch), {"policy": ["attention", "moe_expert"]})
    assert replayed_kernels(model) == EXPECTED["attention"] | EXPECTED["moe_expert"]


def test_a_chunk_keeps_only_its_input_and_the_routes():
    model, batch = routed()
    compiled(model, {"policy": "chunk"})(*batch).backward()
    inside = [tensor for tensor in recut.plans(model)[-1].saved if tensor.module.startswith("blocks")]
    assert {tensor.op for tensor in inside if tensor.module != "blocks.2"} == {"aten::topk", "aten::sort"}
    assert sum(tensor.module == "blocks.2" for tensor in inside) <= 1  # the stack's output, which the last norm reads


@pytest.mark.parametrize("options", [{}, {"policy": "per_block"}, {"budget": "min"}], ids=str)
def test_the_plan_states_what_autograd_really_holds(options, caplog):
    model, batch = routed()
    with caplog.at_level(logging.INFO, "recut"):
        held, _ = saved_bytes(compiled(model, options), *batch, skip=[*model.parameters(), *model.buffers()])
    plan = recut.plans(model)[-1]
    assert held == pytest.approx(plan.saved_bytes, abs=16)
    assert str(plan) in caplog.messages
    computed = [tensor for tensor in plan.saved + plan.replayed if tensor.op != "input"]
    assert all(tensor.reason and "model.py:" in tensor.source for tensor in computed)


@pytest.mark.parametrize("options", [{}, {"policy": "attention"}, {"budget": "1GiB"}], ids=str)
def test_the_routers_fp32_cast_is_never_saved(options):
    model, batch = routed()
    assert_matches(model.bfloat16(), one_step(*batch), options, tolerance=0.03)
    plan = recut.plans(model)[-1]
    casts = [tensor for tensor in plan.replayed if "FP32 cast" in tensor.reason]
    assert {tensor.module for tensor in casts} == in_blocks([1, 2], "ffn.router")
    assert not {tensor.name for tensor in casts} & {tensor.name for tensor in plan.saved}


def test_dynamic_batch_and_sequence_share_one_plan():
    model, _ = routed(dataclasses.replace(TINY, blocks=2))
    batches = [routed(dataclasses.replace(TINY, batch=batch, seq=seq))[1] for batch, seq in ((3, 24), (5, 17))]

    def train(call, module):
        for batch in batches:
            call(*batch).backward()

    assert_matches(model, train, {"policy": "per_block"}, dynamic=True)
    assert len(recut.plans(model)) == 1


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_larger_inputs_get_a_new_plan_or_an_error(compiler):
    model = Stack(Residual, count=4)

    def train(call, module):
        for rows in (200, 100, 400):
            torch._dynamo.maybe_mark_dynamic(x := torch.randn(rows, 16), 0)
            call(x).backward()
        if module is model:
            with pytest.raises(recut.BudgetError):
                call(torch.ones(4000, 16))
            call(torch.ones(150, 16))

    assert_matches(model, train, {"budget": 500_000}, compiler)
    first, second = recut.plans(model)
    assert [size for plan in (first, second) for _, size in plan.sizes] == [200, 400]
    assert first.replay_flops < second.replay_flops
    assert second.peak_bytes <= 500_000


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": 1}], ids=str)
def test_inference_compiles_with_nothing_to_plan(options):
    model, batch = routed()
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, options)(*batch), model(*batch))
    assert recut.plans(model) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_users_checkpoint_is_a_region(reentrant):
    class Checkpointed(Residual):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    kinds = iter([Residual, Checkpointed, Residual])
    model = Stack(lambda: next(kinds)())
    assert_matches(model, one_step(torch.randn(8, 16)), {})
    assert replayed_kernels(model) == {"blocks.1.up"}


@pytest.mark.parametrize("options", [{}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("save", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE])
def test_a_users_selective_checkpoint_saves_what_it_says_and_replays_the_rest(options, save):
    def policy(context, op, *args, **kwargs):
        return save if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    class Selective(Residual):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False, context_fn=contexts)

    model = Stack(Selective)
    assert_matches(model, one_step(torch.randn(64, 16)), options)
    assert replayed_kernels(model) == set()
    assert "aten::tanh" in {tensor.op for tensor in recut.plans(model)[-1].replayed}


def test_two_models_keep_their_own_plans():
    first, second, x = Stack(Residual), Stack(lambda: nn.Sequential(Residual())), torch.randn(8, 16)
    losses = [compiled(first, {"policy": "per_block"})(x), compiled(second)(x)]
    sum(losses).backward()
    assert [len(recut.plans(model)[-1].regions) for model in (first, second)] == [3, 0]


def test_a_mask_that_every_block_makes_is_not_saved_for_each():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(16, 48)

        def forward(self, x):
            positions = torch.arange(x.shape[-2])
            return x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), positions[:, None] >= positions)

    model = Stack(Masked, count=2)
    assert_matches(model, one_step(torch.randn(1, 1, 256, 16)), {}, "inductor")
    assert recut.plans(model)[-1].saved_bytes < 256 * 256 * 4
