"""Fine-tunes SmolLM2-135M-Instruct on Python's language reference: python -m examples.stacks.smollm

It trains twice under transformers' Trainer, with gradient checkpointing and with recut. One batch has no labels, as
happens when truncation cuts off every answer. It compares the losses and the final weights, and prints the most that
each run's tensors took during a forward and backward. It downloads the model, which is 270 MB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import recut
from benchmarks import meter
from benchmarks.launch import rank_environment

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNLABELLED_STEP = 2  # counted from 0; recut follows a plan by then
MIB = 2**20


class Run(NamedTuple):
    losses: Tensor
    weights: Tensor  # all of them, flattened
    readings: list[int]  # one for each step
    resident_bytes: list[int]  # of the weights and the optimizer's state, before each step


class Rows(torch.utils.data.IterableDataset):
    """Batches of tokens, row by row. The Trainer does not shuffle such a dataset."""

    def __init__(self, batches: Sequence[Tensor]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for step, batch in enumerate(self.batches):
            for row in batch:
                yield {"input_ids": row, "labels": torch.full_like(row, -100) if step == UNLABELLED_STEP else row}


def flat_weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train(model: nn.Module, batches: Sequence[Tensor], measure: Callable[..., int], **arguments: Any) -> Run:
    """Takes one step for each batch. `measure` calls a step's forward and backward, and returns a reading."""
    losses, readings, resident_bytes = [], [], []

    class MeasuringTrainer(transformers.Trainer):
        def training_step(self, *args: Any) -> Tensor:
            state = [tensor for own in self.optimizer.state.values() for tensor in own.values()]
            resident_bytes.append(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *state)))
            step = super().training_step
            readings.append(measure(lambda: losses.append(step(*args))))
            return losses[-1]

    settings = {"max_steps": len(batches), "per_device_train_batch_size": len(batches[0]), "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, save_strategy="no", **settings, **arguments)
        MeasuringTrainer(model, args, train_dataset=Rows(batches)).train()
    return Run(torch.stack(losses), flat_weights(model), readings, resident_bytes)


def load() -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("batch", 2), ("length", 96), ("steps", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device-mib", type=int, default=2480, help="weights, gradients and AdamW's state take 2,052")
    args = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("".join(topics.values()), return_tensors="pt").input_ids
    batches = list(tokens[0, : args.steps * args.batch * args.length].view(args.steps, args.batch, args.length))

    stock = train(load(), batches, meter.peak_of, gradient_checkpointing=True)
    model = recut.apply(load(), budget="auto", device_memory=args.device_mib * MIB)
    ours = train(model, batches, meter.peak_of)

    for name, run in (("gradient checkpointing", stock), ("recut", ours)):
        peak_bytes = max(map(sum, zip(run.readings, run.resident_bytes, strict=True)))
        losses = " ".join(f"{loss:.3f}" for loss in run.losses)
        print(f"{name}: peak {peak_bytes / MIB:.0f} MiB of {args.device_mib}; losses {losses}")
    difference, change = ours.weights - stock.weights, stock.weights - flat_weights(load())
    share = (difference.double().norm() / change.double().norm()).item()
    print(f"largest difference in a loss: {(ours.losses - stock.losses).nan_to_num().abs().max():.1e}")
    print(f"largest difference in a weight: {difference.abs().max():.1e}; in all, {share:.1e} of what training changed")
    if not (torch.allclose(ours.losses, stock.losses, atol=1e-4, equal_nan=True) and share < 1e-2):
        sys.exit("the two runs differ")


if __name__ == "__main__":
    if "LD_PRELOAD" in os.environ:
        main()
    else:  # the allocator's meter has to be loaded when the process starts
        with tempfile.TemporaryDirectory() as folder:
            environment = rank_environment(Path(folder)) | os.environ
            sys.exit(subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=environment).returncode)
