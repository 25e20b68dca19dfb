"""Measures the wrappers of `recut.apply`, with `capture=False`, on the reference model.

time:   an uncompiled per_block step, beside torch.utils.checkpoint
peers:  the uncompiled peers, and a budget of each one's own peak and of half of no recompute's
sweep:  predicted against measured peak, for budgets from the lowest peak to no recompute
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import recut
from benchmarks import meter
from benchmarks.launch import is_rank, join, launch
from benchmarks.peers import RECIPES
from benchmarks.subjects import reference
from benchmarks.tables import Table, mib

TIME_TARGET = 1.05
PEERS = {"per_block": "`torch.utils.checkpoint` per block", "save_list": "Op save list"}
STACKS = {"expert_parallel": "Uncompiled, with expert parallelism", "fsdp": "FSDP2, with each block compiled by recut"}
ROOMY_BYTES = 2**50
TABLE = Table(
    "Variant",
    "Budget MiB",
    "First step",
    "Later steps",
    "Predicted",
    "Error",
    "Regions",
    "Added GFLOP",
    "All-to-alls",
)


@dataclass(frozen=True)
class Measurement:
    """One variant. Peaks are the worst rank's, and FLOPs the mean rank's."""

    first_peak_bytes: int
    steady_peak_bytes: int
    flops: float
    all_to_alls: int
    predicted_bytes: int | None  # None without a budget, as is `regions`
    regions: int | None


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.group = args, join(args.device)

    def build(self, stack: str = "expert_parallel", peer: str | None = None, **options: Any) -> meter.Run:
        """A new model, under a peer's recipe, or under `recut.apply` if there are options."""
        subject = reference(self.args.device, None if stack == "fsdp" else self.group, self.args.shape)
        if peer is not None:
            RECIPES[peer](subject)
        if stack == "fsdp":
            torch.compiler.reset()  # each model compiles the same code, and Dynamo limits how often
            mesh = init_device_mesh(self.args.device, (dist.get_world_size(),))
            for module in (*subject.blocks, subject.model):
                fully_shard(module, mesh=mesh)
            for block in subject.blocks:
                block.compile(backend="recut", options={"compiler": self.args.compiler})
        if "budget" in options and self.args.imbalance is not None:
            options["imbalance"] = self.args.imbalance
        if options:
            recut.apply(subject.model, capture=False, **options)
        return meter.Run(subject.model, lambda: subject.loss(subject.model))

    def time(self) -> None:
        runs = [self.build(peer="per_block"), self.build(policy="per_block")]
        peaks = [round(meter.peak_bytes(run) / meter.MIB, 1) for run in runs]
        stock, ours = meter.step_seconds(runs, self.args.rounds)
        ratio, error = meter.time_ratio(ours, stock)
        row = {
            "variant": "eager per_block against torch.utils.checkpoint",
            "time_ratio": round(ratio, 3),
            "time_error": round(error, 3),
            "target": TIME_TARGET,
            "stock_step_s": round(statistics.median(stock), 3),
            "stock_peak_mib": peaks[0],
            "peak_mib": peaks[1],
        }
        say(json.dumps(row))

    def peers(self) -> None:
        plain = self.start_table("expert_parallel")
        self.add_budget("recut at that peak", "expert_parallel", plain.steady_peak_bytes, plain)
        self.add_budget("recut at half of it", "expert_parallel", plain.steady_peak_bytes // 2, plain)
        for peer, name in PEERS.items():
            measured = measure(self.build(peer=peer))
            say(table_row(name, measured, plain))
            self.add_budget("recut at that peak", "expert_parallel", measured.steady_peak_bytes, plain)

    def sweep(self) -> None:
        """The budgets are spread between predicted peaks, so that the last one replays nothing."""
        for stack in self.args.stacks:
            plain = self.start_table(stack)
            lowest = measure(self.build(stack, budget="min"), has_plan=True)
            say(table_row('recut at "min"', lowest, plain))
            floor, ceiling = lowest.predicted_bytes, self.predict_no_recompute(stack)
            for index in range(1, self.args.points):
                self.add_budget("recut", stack, floor + (ceiling - floor) * index // (self.args.points - 1), plain)

    def predict_no_recompute(self, stack: str) -> int:
        run = self.build(stack, budget=ROOMY_BYTES)
        run.step()
        run.step()
        return worst(recut.plans(run.model)[-1].peak_bytes)

    def start_table(self, stack: str) -> Measurement:
        """Prints the heading and the row of no recompute, which it returns."""
        say(TABLE.heading(STACKS[stack]))
        plain = measure(self.build(stack))
        say(table_row("No recompute", plain, plain))
        return plain

    def add_budget(self, name: str, stack: str, budget_bytes: int, plain: Measurement) -> None:
        try:
            measured = measure(self.build(stack, budget=budget_bytes), has_plan=True)
        except recut.BudgetError as error:  # on every rank
            say(TABLE.row(f"{name}: refused", mib(budget_bytes), "", "", mib(worst(error.minimum_bytes))))
        else:
            say(table_row(name, measured, plain, budget_bytes))


def measure(run: meter.Run, has_plan: bool = False) -> Measurement:
    """Measures a model that has not run yet. Of the later steps, a budget gets its highest and a peer its lowest."""
    first = worst(meter.peak_of(run.step, run.on_gpu))
    steady = meter.highest_peak_bytes(run) if has_plan else meter.peak_bytes(run)
    predicted = regions = None
    if has_plan:
        plan = recut.plans(run.model)[-1]
        predicted, regions = worst(plan.peak_bytes), worst(len(plan.regions))
    return Measurement(first, steady, *meter.work(run), predicted, regions)


def table_row(name: str, measured: Measurement, plain: Measurement, budget_bytes: int | None = None) -> str:
    """The error is the prediction's, over the peak of later steps."""
    first, steady, predicted = measured.first_peak_bytes, measured.steady_peak_bytes, measured.predicted_bytes
    is_over = budget_bytes is not None and max(first, steady) > budget_bytes
    cells = [
        f"{name}: OVER BUDGET" if is_over else name,
        *map(mib, (budget_bytes, first, steady, predicted)),
        "" if predicted is None else f"{predicted / steady - 1:+.1%}",
        "" if measured.regions is None else str(measured.regions),
        f"{(measured.flops - plain.flops) / 1e9:.3g}",
        str(measured.all_to_alls),
    ]
    return TABLE.row(*cells)


def worst(number: int) -> int:
    return int(max(meter.across_ranks(number)))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=["time", "peers", "sweep"], default=["time", "peers"])
    parser.add_argument("--rounds", type=int, default=41, help="timed steps for each variant")
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS), help="for the sweep")
    parser.add_argument("--points", type=int, default=8, help="budgets in the sweep")
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="for FSDP2's blocks")
    parser.add_argument("--imbalance", type=float, help="for every budget (default: recut's own)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shape", type=json.loads, default={}, help="fields of model.Shape, as JSON")
    args = parser.parse_args()
    if args.points < 2 or args.rounds < 1:
        parser.error("a sweep needs at least 2 --points, and a timing at least 1 of --rounds")
    if not is_rank():
        launch("benchmarks.wrappers", sys.argv[1:], args.ranks)
        return
    bench = Bench(args)
    for mode in args.modes:
        getattr(bench, mode)()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
