"""The one line against each example job's own checkpointing: python -m benchmarks.jobs [JOB ...]

Each job runs with that checkpointing, and then under budget="auto" on devices of 1.1 and 2 times its peak.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import recut
from benchmarks import launch, meter
from examples.jobs import NAMES, find_job

_COMPARED_STEPS = 4  # whose gradients are kept
_SETTLING_STEPS = 5  # which are not timed: by then every length has been seen
_DEVICES = (1.1, 2.0)


@dataclass
class Training:
    """One run of a job."""

    peak_bytes: int = 0  # of all its tensors, from before its model was built
    gradients: list[list[np.ndarray]] = field(default_factory=list)  # NumPy's memory is not metered
    step_ends_s: list[float] = field(default_factory=list)  # in this process's CPU time
    plans: list[Any] = field(default_factory=list)

    def note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if "param_groups" not in vars(optimizer):  # a trainer's wrapper
            return
        self.step_ends_s.append(time.process_time())
        if len(self.gradients) < _COMPARED_STEPS:
            given = (weight.grad for group in optimizer.param_groups for weight in group["params"])
            local = (one.to_local() if isinstance(one, DTensor) else one for one in given if one is not None)
            self.gradients.append([gradient.numpy().copy() for gradient in local])

    @property
    def steady_seconds(self) -> list[float]:
        return list(np.diff(self.step_ends_s[_SETTLING_STEPS - 1 :]))

    def error(self, expected: Training) -> float:
        """The largest relative error of any gradient. One that is zero in exact arithmetic is only rounding."""
        errors = []
        for own, plain in zip(self.gradients, expected.gradients, strict=True):
            floor = 1e-3 * max(map(np.linalg.norm, plain)) + 1e-12
            pairs = zip(own, plain, strict=True)
            errors += [np.linalg.norm(ours - theirs) / max(floor, np.linalg.norm(theirs)) for ours, theirs in pairs]
        return float(np.max(errors))


def train(name: str, steps: int, device_bytes: int | None = None, **options: Any) -> Training:
    """Runs a job on a rank that has the meter, under recut if there is a device."""
    AcceleratorState._reset_state(reset_partial_state=True)  # or it would keep an earlier job's settings
    job, training, models = find_job(name), Training(), []

    def prepare(model: torch.nn.Module) -> torch.nn.Module:
        models.append(model)
        return recut.apply(model, budget="auto", device_memory=device_bytes, **options) if device_bytes else model

    with register_optimizer_step_pre_hook(training.note_step), contextlib.redirect_stdout(io.StringIO()):
        training.peak_bytes = int(max(meter.across_ranks(meter.peak_of(lambda: job(prepare, steps)))))
    training.plans = recut.plans(models.pop())
    return training


def _row(name: str, steps: int, rounds: int) -> str:
    """Each round runs every variant once, so that drift falls on all alike."""
    stock = [train(name, steps)]
    ours: dict[float, list[Training]] = {factor: [] for factor in _DEVICES}
    for _ in range(rounds):
        for factor, runs in ours.items():
            runs.append(train(name, steps, int(factor * stock[0].peak_bytes)))
            torch.compiler.reset()
            gc.collect()
        stock.append(train(name, steps))
    cells = [name, f"{stock[0].peak_bytes / meter.MIB:.1f}"]
    baseline = [statistics.median(times) for times in zip(*(run.steady_seconds for run in stock), strict=True)]
    for factor, runs in ours.items():
        ratio, error = meter.time_ratio([one for run in runs for one in run.steady_seconds], baseline * rounds)
        peak_bytes = max(run.peak_bytes for run in runs)
        cells += [f"{peak_bytes / (factor * stock[0].peak_bytes):.0%}", f"{ratio:.2f} ± {error:.2f}"]
    worst = max(run.error(stock[0]) for runs in ours.values() for run in runs)
    return f"| {' | '.join(cells)} | {worst:.0e} |"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, metavar="JOB", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--steps", type=int, default=17)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=1, help="more than one suits only fsdp2")
    options = parser.parse_args(arguments)
    if unknown := sorted(set(options.names) - set(NAMES)):
        parser.error(f"there is no job named {', '.join(unknown)}")
    if options.steps <= _SETTLING_STEPS or options.rounds < 1:
        parser.error(f"it takes over {_SETTLING_STEPS} steps, and at least one round")
    if not launch.is_rank():
        launch.launch("benchmarks.jobs", arguments, options.ranks)
        return
    launch.join()
    lines = ["| Job | Its peak, MiB | 1.1: peak | 1.1: time | 2: peak | 2: time | Gradient error |", "|---" * 7 + "|"]
    for name in ("", *options.names):
        line = _row(name, options.steps, options.rounds) if name else "\n".join(lines)
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
