"""Builds the models and batches that are fine-tuned.

transformers and peft are imported late, because the process that only starts the others needs neither.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100  # transformers' label for a token that has no loss
LORA_RANK = 2  # a 64th of the default width, as rank 64 is of Llama-3.1-8B's


@dataclass(frozen=True)
class Job:
    """A job is a model of some size, and the batch that it trains on."""

    model: str
    budget: str  # for the "sized" variants: between the specialist's peak and stock checkpointing's
    layers: int = 8
    width: int = 128
    batch: int = 4
    seq: int = 512
    labelled: float = 1.0  # the share of each sequence, at its end, that has labels

    def __str__(self) -> str:
        return f"{self.model}, {self.layers} layers of width {self.width}"


JOBS = {
    "llama": Job("llama", "60MiB"),
    "qwen3_moe": Job("qwen3_moe", "120MiB", layers=6, labelled=0.25),
    "qwen3_5_moe": Job("qwen3_5_moe", "120MiB", layers=4, seq=256),
}
# At these sizes kernels take next to no time, as when a GPU waits for launches.
NARROW = {"width": 32, "batch": 1, "seq": 16}


def _config(job: Job) -> Any:
    """Returns a config in the proportions of Llama-3.1-8B, Qwen3-30B-A3B or Qwen3.5-35B-A3B, with fewer experts."""
    import transformers

    width = job.width
    fields = {"hidden_size": width, "num_hidden_layers": job.layers, "num_attention_heads": 8, "num_key_value_heads": 2}
    fields |= {"max_position_embeddings": 2**20, "tie_word_embeddings": False, "use_cache": False}
    if job.model == "llama":
        fields |= {"vocab_size": 31 * width, "head_dim": width // 8, "intermediate_size": 7 * width // 2}
        return transformers.LlamaConfig(**fields)
    fields |= {"head_dim": width // 4, "num_experts": 16, "num_experts_per_tok": 8}
    fields |= {"experts_implementation": "grouped_mm"}
    if job.model == "qwen3_moe":
        return transformers.Qwen3MoeConfig(vocab_size=74 * width, moe_intermediate_size=3 * width // 8, **fields)
    fields |= {"linear_num_key_heads": 4, "linear_key_head_dim": width // 4}
    fields |= {"linear_num_value_heads": 8, "linear_value_head_dim": width // 4}
    fields |= {"moe_intermediate_size": width // 4, "shared_expert_intermediate_size": width // 4}
    return transformers.Qwen3_5MoeTextConfig(vocab_size=121 * width, **fields)


def build_model(job: Job) -> nn.Module:
    """Returns a model with LoRA on every linear layer but the head, and the same random weights at every call."""
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_config(job)).train()
    linears = {path.rpartition(".")[2] for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    # LoRA's usual start, with one factor at zero, would leave the other with no gradient to check.
    lora = peft.LoraConfig(r=LORA_RANK, target_modules=sorted(linears - {"lm_head"}), init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def build_batch(job: Job, model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's keyword arguments, with the same random tokens at every call."""
    tokens = torch.randint(model.config.vocab_size, (job.batch, job.seq), generator=torch.Generator().manual_seed(1))
    is_prompt = torch.arange(job.seq) < (1 - job.labelled) * job.seq
    return {"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, IGNORED)}
