"""Wrappers in transformers' unedited models, and discovery in other stacks' layouts."""

import copy
import functools

import pytest
import torch
from torch import nn

import recut
from recut.options import Names
from recut.runtime.setup.layout import find_layout
from tests.runtime.capture.support import assert_captured, assert_matches
from tests.runtime.paths import assert_same, held_bytes
from tests.support import POLICIES, Stack

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(32).view(2, 16)


def mixtral(experts="eager"):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=32, num_hidden_layers=2, num_local_experts=4, attention_dropout=0.1, router_jitter_noise=0.1, **sizes
    )
    config._experts_implementation = experts
    return transformers.MixtralForCausalLM(config).train()


@pytest.mark.parametrize(
    "options", [*POLICIES.values(), {"policy": "per_block", "reentrant": True}, {"budget": "min"}], ids=str
)
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_mixtral_with_its_cache_and_its_auxiliary_loss(options, experts):
    model, held = mixtral(experts), []
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model, **options, capture=False)):
        torch.manual_seed(1)
        size, out = held_bytes(
            functools.partial(module, TOKENS, labels=TOKENS, use_cache=True, output_router_logits=True)
        )
        out.loss.backward()
        assert (out.past_key_values.get_seq_length(), len(out.router_logits)) == (16, 2)
        held.append(size)
    assert_same(model, reference, 1e-4)
    assert held[1] < held[0] or options["policy"] == "unpermute"


def test_captured_mixtral_with_its_cache_its_auxiliary_loss_and_its_draws():
    def train(module):
        out = module(TOKENS, labels=TOKENS, use_cache=True, output_router_logits=True)
        out.loss.backward()
        return out.past_key_values.get_seq_length(), out.aux_loss.item(), out.loss.item()

    _, (expected, got) = assert_matches(model := mixtral("grouped_mm"), train, 1e-4)
    assert got == expected
    assert_captured(model)


def test_frozen_weights_with_a_few_trained():
    model = mixtral()
    for name, weight in model.named_parameters():
        weight.requires_grad_("q_proj" in name)
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model, policy="per_block", reentrant=True)):
        torch.manual_seed(1)
        module(TOKENS, labels=TOKENS).loss.backward()
    assert_same(model, reference, 1e-4)


def tree(**children):
    module = type("Part", (nn.Module,), {"forward": lambda self, x: x})()
    for name, child in children.items():
        module.add_module(name, child)
    return module


@pytest.mark.parametrize(
    ("make", "experts", "router", "layer"),
    [
        (
            lambda: tree(routed_experts_router=tree(), routed_experts=tree(), shared_experts=tree()),
            ["routed_experts"],
            "routed_experts_router",
            "",
        ),
        (
            lambda: tree(moe=tree(router=tree(), routed_experts=tree(inner_experts=tree()))),
            ["moe.routed_experts.inner_experts"],
            "moe.router",
            ".moe",
        ),
        (
            lambda: tree(mlp=tree(gate=tree(), experts=nn.ModuleList([tree(), tree()]), shared=tree(gate=tree()))),
            ["mlp.experts.0", "mlp.experts.1"],
            "mlp.gate",
            ".mlp",
        ),
    ],
)
def test_discovery_leaves_out_transport_and_shared_experts(make, experts, router, layer):
    layout = find_layout(Stack(make, count=1), Names())
    assert list(layout.experts) == [f"blocks.0.{path}" for path in experts]
    assert (list(layout.routers), list(layout.layers)) == ([f"blocks.0.{router}"], [f"blocks.0{layer}"])
