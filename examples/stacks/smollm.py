"""Fine-tunes SmolLM2-135M-Instruct on Python's language reference: python -m examples.stacks.smollm

It trains twice under transformers' Trainer, with gradient checkpointing and with recut, and prints each one's losses
and the most that its tensors took during a forward and backward. It downloads the model, which is 270 MB.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import recut
from benchmarks import meter
from benchmarks.launch import rank_environment

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LENGTH, STEPS = 6, 256, 20
DEVICE_BYTES = 2480 * 2**20  # weights, gradients and AdamW's state take 2,052 MiB of it


class MeasuringTrainer(transformers.Trainer):
    """Notes each step's loss, and its peak with what was resident before it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.losses, self.peaks = [], []

    def training_step(self, model, inputs, *args):
        state = [it for own in self.optimizer.state.values() for it in own.values()]
        resident = sum(it.nbytes for it in (*model.parameters(), *model.buffers(), *state))
        step = super().training_step
        self.peaks.append(resident + meter.peak_of(lambda: self.losses.append(step(model, inputs, *args))))
        return self.losses[-1]


def train(with_recut: bool) -> MeasuringTrainer:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("".join(topics.values()), return_tensors="pt").input_ids
    dataset = [{"input_ids": row, "labels": row} for row in tokens[0].split(LENGTH)[: BATCH * STEPS]]
    if with_recut:
        recut.apply(model, budget="auto", device_memory=DEVICE_BYTES, outputs=["loss"])
    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "save_strategy": "no", "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, gradient_checkpointing=not with_recut, **settings)
        trainer = MeasuringTrainer(model, args, train_dataset=dataset)
        trainer.train()
    return trainer


def main() -> None:
    stock, ours = train(with_recut=False), train(with_recut=True)
    for name, run in (("gradient checkpointing", stock), ("recut", ours)):
        losses = f"loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}"
        print(f"{name}: peak {max(run.peaks) / 2**20:.0f} MiB of {DEVICE_BYTES / 2**20:.0f}; {losses}")
    print(
        f"largest difference in a loss: {max(abs(a - b) for a, b in zip(stock.losses, ours.losses, strict=True)):.1e}"
    )


if __name__ == "__main__":
    if "LD_PRELOAD" in os.environ:
        main()
    else:  # the allocator's meter has to be loaded when the process starts
        with tempfile.TemporaryDirectory() as folder:
            environment = rank_environment(Path(folder)) | os.environ
            sys.exit(subprocess.run([sys.executable, "-m", __spec__.name], env=environment).returncode)
