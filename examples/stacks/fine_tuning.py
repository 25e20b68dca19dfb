"""What the fine-tuning examples share: a tiny Qwen3-MoE, a tokenizer, made-up text and a record of the training."""

import random
from typing import Any

import huggingface_hub.constants
import tokenizers
import torch
import transformers
from torch import Tensor, nn

from examples.stacks.common import SHAPE, STEPS, History, snapshot

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each trainer that is built to the Hub

LAYERS = 4
TOKENS = 64  # in a padded row
MICROBATCH = 4  # rows
ACCUMULATION = 2  # microbatches in an optimizer step
ROWS = STEPS * ACCUMULATION * MICROBATCH
LEARNING_RATE = 0.05

_SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
_WORDS = [f"w{index}" for index in range(SHAPE.vocab - len(_SPECIAL))]


def build_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """One token for each word."""
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL.values(), *_WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _SPECIAL["unk_token"]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **_SPECIAL)


def build_model() -> transformers.Qwen3MoeForCausalLM:
    """The same random weights at every call."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=SHAPE.vocab,
        hidden_size=SHAPE.width,
        moe_intermediate_size=SHAPE.width,
        num_hidden_layers=LAYERS,
        num_attention_heads=SHAPE.heads,
        num_key_value_heads=1,
        num_experts=SHAPE.experts,
        num_experts_per_tok=SHAPE.top_k,
        output_router_logits=True,
        experts_implementation="grouped_mm",
        use_cache=False,
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config)


def sentences(seed: int) -> list[str]:
    """Random words, of uneven lengths. Any two sentences and an end token fit in a row."""
    generator = random.Random(seed)
    return [" ".join(generator.choices(_WORDS, k=generator.randrange(TOKENS // 4, TOKENS // 2))) for _ in range(ROWS)]


def build_loader() -> torch.utils.data.DataLoader:
    """Padded microbatches with labels, for a loop that does not tokenize for itself."""
    tokenizer = build_tokenizer()
    rows = [tokenizer(f"{start} {end}") for start, end in zip(sentences(0), sentences(1), strict=True)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=TOKENS)
    return torch.utils.data.DataLoader(rows, batch_size=MICROBATCH, collate_fn=collator)


def weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


# The arguments of a short run on a CPU. TRL's default of BF16 mixed precision stays.
TRL_SETTINGS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": MICROBATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "pad_to_multiple_of": TOKENS,
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


class Record(transformers.TrainerCallback):
    """Keeps each step's gradients and loss, and the final weights."""

    def __init__(self) -> None:
        self.history: History = []

    def on_pre_optimizer_step(self, *args: Any, model: nn.Module, **kwargs: Any) -> None:
        self.history.append(snapshot(model))

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self.history.append({"loss": torch.tensor(logs["loss"])})

    def on_train_end(self, *args: Any, model: nn.Module, **kwargs: Any) -> None:
        self.history.append(weights(model))
