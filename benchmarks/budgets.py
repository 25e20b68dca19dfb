"""Sweeps budgets from the floor to no recompute, and holds each measured peak against its budget and its plan."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

import torch
import torch.distributed as dist

import recut
from benchmarks import meter
from benchmarks.launch import is_rank, join, launch
from benchmarks.subjects import SUBJECTS
from recut.backend.variants import CompiledGraph
from recut.partitioner.check import measure
from recut.registry import live


def sweep(args: argparse.Namespace) -> bool:
    """Prints a row for each budget, and returns whether all held."""
    group = join(args.device)

    def attempt(options: dict[str, Any]) -> tuple[int, int, int]:
        """The predicted peak, the prediction given the sizes that the step really had, and the highest peak."""
        subject = SUBJECTS[args.model](args.device, group, args.shape)
        call = torch.compile(subject.model, backend="recut", options=options, fullgraph=True)
        run = meter.Run(subject.model, lambda: subject.loss(call))
        run.step()
        measured = meter.highest_peak_bytes(run)
        step = next(step for step in live() if isinstance(step, CompiledGraph) and step.plans_for(subject.model))
        plan = recut.plans(subject.model)[-1]
        informed = measure(step.graph, plan, step.observed.items())
        return plan.peak_bytes, int(max(meter.across_ranks(informed))), measured

    def limit(options: dict[str, Any]) -> int:
        try:
            return attempt(options)[0]
        except recut.BudgetError as error:
            return error.minimum_bytes

    floor, ceiling = limit({"budget": 1}), limit({})
    held = True
    say("| Budget MiB | Predicted | Predicted at true sizes | Measured | Error |\n|--:|--:|--:|--:|--:|")
    for index in range(args.points):
        budget = floor + (ceiling - floor) * index // (args.points - 1)
        predicted, informed, measured = attempt({"budget": budget})
        held &= measured <= budget
        figures = " | ".join(f"{size / meter.MIB:.1f}" for size in (budget, predicted, informed, measured))
        say(f"| {figures} | {informed / measured - 1:+.1%} |" + " OVER BUDGET" * (measured > budget))
    return held


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SUBJECTS, default="reference")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shape", type=json.loads, default={}, help="fields of model.Shape, as JSON")
    parser.add_argument("--points", type=int, default=12)
    args = parser.parse_args()
    if not is_rank():
        launch("benchmarks.budgets", sys.argv[1:], args.ranks)
    elif not sweep(args):
        raise SystemExit("a step exceeded its budget")


if __name__ == "__main__":
    main()
