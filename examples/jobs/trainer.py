"""transformers' Trainer."""

import tempfile
from typing import Any

import peft
import torch
import transformers
from torch import nn

from examples.jobs.common import TOKENS, VOCABULARY, Prepare, language_model, text_config, token_rows, trainer_arguments

_IMAGE_TOKEN, _PIXELS, _PATCH = 3, 64, 8


def _train(model: nn.Module, rows: list[dict[str, Any]], steps: int, **changes: Any) -> None:
    args = transformers.TrainingArguments(**trainer_arguments(steps, **changes))
    transformers.Trainer(model, args, train_dataset=rows).train()


def qlora(prepare: Prepare, steps: int) -> None:
    """PEFT's usual recipe, which turns checkpointing on before recut sees the model."""
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with tempfile.TemporaryDirectory() as folder:
        language_model().save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization)
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), adapters)
    _train(prepare(model), [{"input_ids": row, "labels": row} for row in token_rows(TOKENS)], steps)


def vision_language(prepare: Prepare, steps: int) -> None:
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(image_size=_PIXELS, patch_size=_PATCH, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text_config(), image_token_index=_IMAGE_TOKEN)
    torch.manual_seed(0)
    model, patches = transformers.LlavaForConditionalGeneration(config), (_PIXELS // _PATCH) ** 2
    rows = [
        {
            "input_ids": [_IMAGE_TOKEN] * patches + row,
            "labels": [-100] * patches + row,
            "pixel_values": torch.randn(3, _PIXELS, _PIXELS).numpy(),
        }
        for row in token_rows(TOKENS - patches)
    ]
    _train(prepare(model), rows, steps, ddp_find_unused_parameters=True)  # the tower's last layer is unused


def encoder_decoder(prepare: Prepare, steps: int) -> None:
    sizes = {"d_model": 128, "d_ff": 384, "d_kv": 32, "num_heads": 4, "num_layers": 3}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, feed_forward_proj="gated-gelu", **sizes)
    )
    pairs = zip(token_rows(TOKENS // 2), token_rows(TOKENS // 2, seed=1), strict=True)
    _train(prepare(model), [{"input_ids": source, "labels": target} for source, target in pairs], steps)
