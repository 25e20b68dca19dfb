"""transformers' Trainer on Qwen3-MoE, whole or with PEFT's LoRA: python -m examples.stacks.trainer [lora]

Under torchrun, the Trainer uses DDP.
"""

import functools
import sys
import tempfile
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import recut
from examples.stacks.common import SHAPE, STEPS, History, Prepare, batch, compare, snapshot


def run_trainer(model: nn.Module, rows: list[Tensor], **arguments: Any) -> History:
    """Trains on rows of tokens, two microbatches to a step."""
    history = []

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            history.append(snapshot(model))

    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": STEPS, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
        settings |= {"optim": "sgd", "learning_rate": 0.05, "save_strategy": "no", "use_cpu": True}
        data = [{"input_ids": row, "labels": row} for row in rows]
        args = transformers.TrainingArguments(folder, disable_tqdm=True, **settings, **arguments)
        transformers.Trainer(model, args, train_dataset=data, callbacks=[Record()]).train()
    return history


def train(prepare: Prepare, lora: bool = False, **arguments: Any) -> History:
    config = transformers.Qwen3MoeConfig(
        vocab_size=SHAPE.vocab,
        hidden_size=SHAPE.width,
        moe_intermediate_size=SHAPE.width,
        num_hidden_layers=SHAPE.blocks,
        num_attention_heads=SHAPE.heads,
        num_key_value_heads=1,
        num_experts=SHAPE.experts,
        num_experts_per_tok=SHAPE.top_k,
        output_router_logits=True,
        experts_implementation="grouped_mm",
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(config)
    model(batch(0)[0])  # this installs the hooks that collect router logits, which a compile cannot do
    if lora:
        import peft

        adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    return run_trainer(prepare(model), [row for seed in range(6) for row in batch(seed)[0]], **arguments)


if __name__ == "__main__":
    compare(functools.partial(train, lora="lora" in sys.argv), lambda model: recut.apply(model, policy="per_block"))
