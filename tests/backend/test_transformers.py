"""Unedited transformers models, against the same compiler with no recompute."""

import copy

import pytest
import torch
import transformers

from tests.support import POLICIES, compiled, saved_bytes, worst_error

COMMON = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "use_cache": False}
ROUTED = COMMON | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
ROUTED |= {"experts_implementation": "grouped_mm", "output_router_logits": True}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "kv_lora_rank": 16}
DEEPSEEK |= {"q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
CHOICES = POLICIES | {"budget": {"budget": "min"}}
CONFIGS = {
    "mixtral": lambda: transformers.MixtralConfig(**ROUTED, num_local_experts=4),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**ROUTED, num_experts=4, moe_intermediate_size=32, head_dim=16),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(**ROUTED, **DEEPSEEK, moe_intermediate_size=32),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, use_cache=False),
}


def check_model(name, compiler, choices):
    """Trains with no recompute, then under each choice. Returns their saved bytes, as shares of the former's."""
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
    # Stock aot_eager replays pointwise ops, so with no code generation the baseline is recut's own plain plan.
    plain = step(reference, torch.compile(reference, fullgraph=True) if compiler == "inductor" else compiled(reference))
    shares = {}
    for choice in choices:
        torch.compiler.reset()
        model.zero_grad()
        shares[choice] = step(model, compiled(model, CHOICES[choice], compiler)) / plain
        assert worst_error(model, reference) < 1e-4, choice
    return shares


# Tracing is slow, so the policies that need only blocks are dealt out among the models.
@pytest.mark.parametrize(
    ("name", "compiler", "choices"),
    [
        ("mixtral", "eager", ["attention", "selected_blocks"]),
        ("mixtral", "inductor", ["moe_expert"]),
        ("qwen3_moe", "eager", ["attention", "moe_expert", "chunk"]),
        ("deepseek_v3", "eager", ["attention", "moe_expert", "budget"]),
        ("gpt2", "eager", ["attention", "per_block", "budget"]),
    ],
    ids=str,
)
def test_gradients_match_and_less_is_saved(name, compiler, choices):
    shares = check_model(name, compiler, choices)
    assert max(shares.values()) < 1, shares
