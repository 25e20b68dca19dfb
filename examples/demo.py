"""Trains a small expert-parallel MoE on real text four ways, and prints what each way really costs.

The text is Python's own language reference, which ships with Python, read as bytes.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from torch.utils.checkpoint import checkpoint

import recut
from benchmarks import meter
from benchmarks.launch import is_rank, join, launch
from benchmarks.model import LanguageModel, Router, Shape

SHAPE = Shape(blocks=4, experts=16, vocab=256, batch=8, seq=128)
STEPS = 25
RANKS = 2
IMBALANCE = 1.6  # real text routes unevenly, and this model has no balancing loss
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()


@dataclass(frozen=True)
class Result:
    first_loss: float
    last_loss: float
    peak_bytes: int
    step_s: float
    all_to_alls: int
    times_counted: float


def batch(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(TEXT) - SHAPE.seq - 1, (SHAPE.batch, 1), generator=generator)
    return TEXT[starts + torch.arange(SHAPE.seq)], TEXT[starts + 1 + torch.arange(SHAPE.seq)]


def build(checkpointed: bool = False) -> LanguageModel:
    torch.manual_seed(0)
    model = LanguageModel(SHAPE, dist.group.WORLD)
    for block in model.blocks if checkpointed else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return model


def train(name: str, model: LanguageModel, call: Callable[..., torch.Tensor], console: Console) -> Result:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses, seconds = [], []
    console.print(f"{name}: starting; a first step that compiles can take a minute")
    with Progress(SpinnerColumn(), *Progress.get_default_columns(), TimeElapsedColumn(), console=console) as progress:
        task = progress.add_task(name, total=STEPS)
        for step in range(STEPS):
            optimizer.zero_grad()
            start = time.perf_counter()
            loss = call(*batch(RANKS * step + dist.get_rank()))
            loss.backward()
            seconds.append(time.perf_counter() - start)
            for path, parameter in model.named_parameters():
                if ".experts." not in path:  # each rank owns its experts, and shares the rest
                    dist.all_reduce(parameter.grad)
            optimizer.step()
            losses.append(loss.item())
            progress.update(task, advance=1, description=f"{name}, loss {losses[-1]:.3f}")
    router = next(module for module in model.modules() if isinstance(module, Router))
    counted = router.load.sum().item() / (STEPS * SHAPE.batch * SHAPE.seq * SHAPE.top_k)
    run = meter.Run(model, functools.partial(call, *batch(dist.get_rank())))
    # A budget must hold in every step. The others get their lowest, which leaves out gloo's late frees.
    peak_bytes = meter.highest_peak_bytes(run) if recut.plans(model) else meter.peak_bytes(run)
    return Result(losses[0], losses[-1], peak_bytes, statistics.median(seconds), meter.work(run)[1], counted)


def main() -> None:
    join()
    console = Console(quiet=dist.get_rank() > 0)
    results = {}

    def attempt(name: str, model: LanguageModel, **settings: object) -> Result:
        results[name] = train(name, model, torch.compile(model, **settings) if settings else model, console)
        return results[name]

    attempt("no recompute", build(), fullgraph=True)
    attempt("stock per-block, eager", build(checkpointed=True))
    budget = attempt("stock per-block", build(checkpointed=True), fullgraph=True).peak_bytes
    options = {"budget": budget, "imbalance": IMBALANCE}
    attempt(f"recut, budget {budget / meter.MIB:.1f} MiB", build(), backend="recut", options=options, fullgraph=True)

    table = Table("", "Loss", "Peak MiB", "Step ms", "All-to-alls", "Counts a token", title="Measured on two ranks")
    for name, result in results.items():
        loss, peak = f"{result.first_loss:.2f} → {result.last_loss:.2f}", f"{result.peak_bytes / meter.MIB:.1f}"
        table.add_row(
            name, loss, peak, f"{result.step_s * 1e3:.0f}", str(result.all_to_alls), f"{result.times_counted:g}"
        )
    console.print(table, f"recut's plan: {recut.plans()[-1]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if is_rank():
        main()
    else:
        launch("examples.demo", [], RANKS)
