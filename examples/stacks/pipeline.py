"""A pipeline: torchrun --nproc-per-node 2 -m examples.stacks.pipeline [GPipe|1F1B|Interleaved1F1B|ZBVZeroBubble|...]"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class

import recut
from benchmarks.model import LanguageModel, Shape
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit

MICROBATCHES = 4


class Stage(nn.Module):
    """An even share of a model's blocks, under their own numbers."""

    def __init__(self, model: LanguageModel, index: int, count: int) -> None:
        super().__init__()
        share = len(model.blocks) // count
        self.embed = model.embed if index == 0 else nn.Identity()
        self.blocks = nn.ModuleDict({str(at): model.blocks[at] for at in range(index * share, (index + 1) * share)})
        self.norm, self.head = (model.norm, model.head) if index == count - 1 else (nn.Identity(), nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x))


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def build(name: str, shape: Shape) -> tuple[Any, nn.ModuleList, Callable[[int], None]]:
    """The schedule, this rank's stages and a step. `shape` is that of one microbatch."""
    kind, rank, ranks = get_schedule_class(name), dist.get_rank(), dist.get_world_size()
    single = issubclass(kind, PipelineScheduleSingle)
    indices = [rank] if single else [rank, 2 * ranks - 1 - rank if "V" in name else ranks + rank]
    torch.manual_seed(0)
    model, count = LanguageModel(shape), len(indices) * ranks
    modules = nn.ModuleList(Stage(model, index, count) for index in indices)
    stages = [PipelineStage(it, index, count, torch.device("cpu")) for it, index in zip(modules, indices, strict=True)]
    schedule = kind(stages[0] if single else stages, MICROBATCHES, loss_fn=loss)

    def step(index: int) -> None:
        tokens, targets = batch(index, shape=dataclasses.replace(shape, batch=MICROBATCHES * shape.batch))
        inputs = [tokens] if 0 in indices else []
        schedule.step(*inputs, target=targets if count - 1 in indices else None, return_outputs=False)

    return schedule, modules, step


def train(prepare: Prepare, name: str = "1F1B") -> History:
    schedule, modules, step = build(name, dataclasses.replace(SHAPE, blocks=4))
    prepare(schedule)
    step(-1)  # the first step also runs each stage once on blank inputs, to learn its shapes
    for metric in modules.buffers():
        metric.zero_()
    return fit(modules, step)


if __name__ == "__main__":
    compare(functools.partial(train, name=[*sys.argv, "1F1B"][1]), lambda it: recut.apply(it, budget="4MiB"))
