"""Unedited transformers models, against the same compiler with no recompute."""

import copy

import pytest
import torch
import transformers

import recut
from tests.support import POLICIES, compiled, saved_bytes, worst_error

COMMON = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "use_cache": False}
ROUTED = COMMON | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
ROUTED |= {"experts_implementation": "grouped_mm", "output_router_logits": True}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "kv_lora_rank": 16}
DEEPSEEK |= {"q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
CONFIGS = {
    "mixtral": lambda: transformers.MixtralConfig(**ROUTED, num_local_experts=4),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**ROUTED, num_experts=4, moe_intermediate_size=32, head_dim=16),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(**ROUTED, **DEEPSEEK, moe_intermediate_size=32),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, use_cache=False),
}
STOCK = {"eager": "aot_eager", "inductor": "inductor"}


def check_model(name, compiler, choices):
    """Trains under each choice of options, and returns the saved bytes of each as a share of no recompute's."""
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).train()
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(64, (2, 48))
    model(input_ids=tokens, labels=tokens)  # transformers installs its recording hooks on the first call

    def step(twin, call):
        torch.manual_seed(1)
        held, result = saved_bytes(call, input_ids=tokens, labels=tokens, skip=[*twin.parameters(), *twin.buffers()])
        result.loss.backward()
        return held

    reference = copy.deepcopy(model)
    plain = step(reference, torch.compile(reference, backend=STOCK[compiler], fullgraph=True))
    shares = {}
    for choice, options in choices.items():
        torch.compiler.reset()
        model.zero_grad()
        shares[choice] = step(model, compiled(model, options, compiler)) / plain
        assert worst_error(model, reference) < 1e-4, choice
        assert recut.plans(model)[-1].replayed, choice
    return shares


def choices_for(name):
    routed = ("moe_expert", "unpermute")
    return {"budget": {"budget": "min"}} | {
        policy: options for policy, options in POLICIES.items() if name != "gpt2" or policy not in routed
    }


@pytest.mark.parametrize("name", CONFIGS)
def test_every_policy_and_a_budget(name):
    shares = check_model(name, "eager", choices_for(name))
    assert max(shares.values()) < 1, shares
    assert shares["chunk"] < shares["per_block"] < shares["selected_blocks"]


@pytest.mark.parametrize(("name", "choice"), [("mixtral", "moe_expert"), ("gpt2", "budget")])
def test_on_inductor(name, choice):
    assert check_model(name, "inductor", {choice: choices_for(name)[choice]})[choice] < 1
