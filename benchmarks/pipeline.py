"""A two-stage 1F1B pipeline: per-block checkpointing on every stage, and recut's plans at the same peak."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import recut
from benchmarks import meter
from benchmarks.launch import is_rank, join, launch
from benchmarks.model import Router, Shape
from examples.stacks.pipeline import build


class _Step(meter.Run):
    def step(self) -> None:
        self.model.zero_grad()
        self.forward()


def measure(variant: str, shape: Shape, budget: int = 0) -> dict[str, Any]:
    """Every stage's peak over a whole step of the schedule, which includes its loss and its messages."""
    schedule, modules, step = build("1F1B", shape)
    stage = modules[0]
    for block in stage.blocks.values() if variant == "per_block" else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        for router in (module for module in block.modules() if isinstance(module, Router)):
            # Stock saves the metric that it writes, which fails with two in flight. So it is given a new one each time.
            stage.register_forward_pre_hook(lambda *_, it=router: setattr(it, "load", it.load.clone()))
    if variant == "recut":
        recut.apply(schedule, budget=budget)
    stage.compile(backend="recut" if variant == "recut" else "inductor", fullgraph=True)
    run = _Step(stage, functools.partial(step, 0))
    run.step()
    # A peer's peak becomes recut's budget, which a late free must not raise.
    choose = max if variant == "recut" else min
    peaks = meter.across_ranks(choose(meter.step_peaks_bytes(run)))
    return {"peaks": peaks, "gflop": meter.work(run)[0] * dist.get_world_size() / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=json.loads, default={}, help="fields of model.Shape, for one microbatch")
    shape = Shape(**{"batch": 4, **parser.parse_args().shape})
    join()
    rows = {name: measure(name, shape) for name in ("none", "per_block")}
    # The schedule's own, outside any budget: the loss's two tensors, and the gradient that it is sending.
    outside = 4 * shape.batch * shape.seq * (2 * shape.vocab + shape.width)
    rows["recut"] = measure("recut", shape, budget=int(max(rows["per_block"]["peaks"])) - outside)
    if dist.get_rank() == 0:
        print("| Variant | Peak of stage 0, MiB | Of stage 1 | Added GFLOP |\n|---|--:|--:|--:|")
        for name, row in rows.items():
            peaks = " | ".join(f"{peak / meter.MIB:.1f}" for peak in row["peaks"])
            print(f"| {name} | {peaks} | {row['gflop'] - rows['none']['gflop']:.2f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main() if is_rank() else launch("benchmarks.pipeline", sys.argv[1:], 2)
