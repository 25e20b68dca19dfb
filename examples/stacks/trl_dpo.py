"""TRL's DPOTrainer on Qwen3-MoE, whole or with PEFT's LoRA: python -m examples.stacks.trl_dpo [lora]

The reference is a copy of the model or, with LoRA, the model itself with its adapters turned off.
"""

import copy
import functools
import sys
import tempfile

import datasets
import peft
import trl

import recut
from examples.stacks.common import History, Prepare, compare
from examples.stacks.fine_tuning import TRL_SETTINGS, Record, build_model, build_tokenizer, sentences


def train(prepare: Prepare, lora: bool = False) -> History:
    model, record = prepare(build_model()), Record()
    chosen, rejected = ([f" {it}" for it in sentences(seed)] for seed in (1, 2))
    with tempfile.TemporaryDirectory() as folder:
        trl.DPOTrainer(
            model,
            ref_model=None if lora else copy.deepcopy(model),
            args=trl.DPOConfig(folder, activation_checkpointing=False, **TRL_SETTINGS),  # TRL's is on by default
            train_dataset=datasets.Dataset.from_dict({"prompt": sentences(0), "chosen": chosen, "rejected": rejected}),
            processing_class=build_tokenizer(),
            peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None,
            callbacks=[record],
        ).train()
    return record.history


if __name__ == "__main__":
    compare(functools.partial(train, lora="lora" in sys.argv), lambda model: recut.apply(model, budget="min"))
