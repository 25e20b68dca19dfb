"""Tiny instances of the causal language models in transformers, each with its default config apart from its sizes."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, VOCABULARY = 4, 512
_MOST_ELEMENTS = 30_000_000  # a model with more has a size that the table below does not name

# Each size, with the names that configs give it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dim_ff dense_intermediate_size mamba_d_ssm",
    64: "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank o_lora_rank",
    16: "head_dim d_head kv_channels v_head_dim global_head_dim swa_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size "
    "hidden_size_per_layer_input qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
    "mamba_num_heads index_topk num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads linear_num_heads linear_num_key_heads linear_num_value_heads "
    "index_n_heads swa_num_attention_heads swa_num_key_value_heads num_decoder_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "num_blocks")
_HYBRID = ["linear_attention", "full_attention"] * 2
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# What an architecture needs besides: its default config does not train, or ties its sizes in a way of its own.
_OVERRIDES = {
    "bailing_hybrid": {"n_group": 1, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 1,
        "num_key_value_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local"] * LAYERS,
        # It seeds its dropout from the system in each forward, so two plain steps would differ from each other.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def _spread(kinds):
    """LAYERS entries of a list with one for each layer, among them each kind that it has."""
    distinct = [kind for index, kind in enumerate(kinds) if kind not in kinds[:index]]
    return [distinct[index % len(distinct)] for index in range(LAYERS)]


def _shrunk(default):
    """The settings that make a config tiny."""
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    depth = next((values[name] for name in _DEPTHS if values.get(name)), getattr(default, "num_hidden_layers", None))
    settings = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = value.to_dict() | _shrunk(value)
            settings[name].pop("per_layer_config", None)  # its default follows from the depth
        elif name in _DEPTHS:
            settings[name] = LAYERS
        elif name in _SIZE_OF and type(value) is int and value > 0:
            settings[name] = _SIZE_OF[name]
        elif name in _SIZE_OF and value is None and _SIZE_OF[name] in (2, 4, 8) and name != "rotary_dim":
            settings[name] = _SIZE_OF[name]  # a count that has no default
        elif isinstance(value, list | tuple) and len(value) == depth:
            settings[name] = [_SIZE_OF[name]] * LAYERS if name in _SIZE_OF else _spread(list(value))
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            settings[name] = value if value < VOCABULARY else 1
        elif name in ("first_k_dense_replace", "num_dense_layers") and value:
            settings[name] = 1
    return settings


def tiny_config(name, **changes):
    settings = _shrunk(transformers.AutoConfig.for_model(name))
    return transformers.AutoConfig.for_model(name, **settings | _OVERRIDES.get(name, {}) | changes)


def tiny_model(name, **changes):
    """A model in training mode, with the same weights at each call. Raises MemoryError before it makes a large one."""
    with torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(tiny_config(name, **changes))
    if (elements := sum(tensor.numel() for tensor in (*shell.parameters(), *shell.buffers()))) > _MOST_ELEMENTS:
        raise MemoryError(f"it would have {elements:,} elements")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(name, **changes), dtype=torch.float32).train()
