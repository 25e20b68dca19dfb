"""What the jobs share: a small Qwen3 with random weights, a tokenizer, made-up text, and a trainer's arguments."""

import random
import tempfile
from collections.abc import Callable
from typing import Any

import huggingface_hub.constants
import tokenizers
import torch
import transformers
from torch import nn

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each trainer that is built to the Hub

Prepare = Callable[[nn.Module], nn.Module]
Job = Callable[[Prepare, int], None]

VOCABULARY, TOKENS, BATCH, ROWS = 2048, 256, 4, 16
_SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
_WORDS = [f"w{index}" for index in range(VOCABULARY - len(_SPECIAL))]


def text_config() -> transformers.Qwen3Config:
    return transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        pad_token_id=0,
        eos_token_id=1,
    )


def language_model(seed: int = 0) -> transformers.Qwen3ForCausalLM:
    torch.manual_seed(seed)
    return transformers.Qwen3ForCausalLM(text_config())


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    """One token for each word."""
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL.values(), *_WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _SPECIAL["unk_token"]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **_SPECIAL)


def texts(length: int, seed: int = 0) -> list[str]:
    """Random words. The lengths are uneven, so batches are padded."""
    generator = random.Random(seed)
    lengths = (length - generator.randrange(length // 8) for _ in range(ROWS))
    return [" " + " ".join(generator.choices(_WORDS, k=count)) for count in lengths]


def token_rows(length: int, seed: int = 0) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(len(_SPECIAL) + 1, VOCABULARY), k=length) for _ in range(ROWS)]


def trainer_arguments(steps: int, **changes: Any) -> dict[str, Any]:
    """For a quiet run on a CPU, in FP32, which writes nothing."""
    return {
        "output_dir": tempfile.gettempdir(),
        "max_steps": steps,
        "per_device_train_batch_size": BATCH,
        "activation_checkpointing": True,
        "learning_rate": 1e-6,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        **changes,
    }
