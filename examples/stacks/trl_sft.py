"""TRL's SFTTrainer on Qwen3-MoE: python -m examples.stacks.trl_sft"""

import tempfile

import datasets
import trl

import recut
from examples.stacks.common import History, Prepare, compare
from examples.stacks.fine_tuning import TRL_SETTINGS, Record, build_model, build_tokenizer, sentences


def train(prepare: Prepare) -> History:
    model, record = prepare(build_model()), Record()
    data = datasets.Dataset.from_dict({"prompt": sentences(0), "completion": [f" {it}" for it in sentences(1)]})
    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(folder, activation_checkpointing=False, **TRL_SETTINGS)  # for a plain reference run
        trl.SFTTrainer(model, args, train_dataset=data, processing_class=build_tokenizer(), callbacks=[record]).train()
    return record.history


if __name__ == "__main__":
    compare(train, lambda model: recut.apply(model, budget="min"))
