"""Measures wrappers: an eager per_block step beside stock checkpointing, and a budget across per-block graphs."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import recut
from benchmarks import meter
from benchmarks.launch import is_rank, join, launch
from benchmarks.subjects import reference

TIME_TARGET = 1.05


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.group = args, join(args.device)

    def build(self, options: dict[str, Any] | None = None, stock: bool = False, compiler: str = "none") -> meter.Run:
        subject = reference(self.args.device, self.group, self.args.shape)
        if options is not None:
            recut.apply(subject.model, **options)
        for block in subject.blocks:
            if stock:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            if compiler == "stock":
                block.compile()
            elif compiler != "none":
                block.compile(backend="recut", options={"compiler": compiler}, fullgraph=self.args.fullgraph)
        return meter.Run(subject.model, lambda: subject.loss(subject.model))

    def time(self) -> None:
        runs = [self.build(stock=True), self.build({"policy": "per_block"})]
        peaks = [round(meter.peak_bytes(run) / meter.MIB, 1) for run in runs]
        stock, ours = meter.step_seconds(runs, self.args.rounds)
        ratios = [mine / its for mine, its in zip(ours, stock, strict=True)]
        report(
            variant="eager per_block against torch.utils.checkpoint",
            time_ratio=round(statistics.median(ratios), 3),
            time_error=round(statistics.pstdev(ratios) / len(ratios) ** 0.5, 3),
            target=TIME_TARGET,
            stock_step_s=round(statistics.median(stock), 3),
            stock_peak_mib=peaks[0],
            peak_mib=peaks[1],
        )

    def budget(self, compiler: str) -> None:
        plain = self.build(compiler=compiler)
        plain.step()
        ceiling = meter.peak_bytes(plain)
        for share in self.args.shares:
            run, row = self.build({"budget": int(share * ceiling)}, compiler=compiler), {}
            try:
                first = max(meter.across_ranks(meter.peak_of(run.step, run.on_gpu)))
            except recut.BudgetError as error:
                row["refused_below_mib"] = error.minimum_bytes
            else:
                plan = recut.plans(run.model)[0]
                row = {"first_peak_mib": first, "peak_mib": meter.peak_bytes(run), "predicted_mib": plan.peak_bytes}
            row = {"no_recompute_mib": ceiling, "budget_mib": share * ceiling, **row}
            sizes = {name: round(size / meter.MIB, 1) for name, size in row.items()}
            work = (
                {"blocks_replayed": len(plan.regions), "all_to_alls": meter.work(run)[1]} if "peak_mib" in row else {}
            )
            report(variant=f"budget, blocks compiled by {compiler}", **sizes, **work)


def report(**row: Any) -> None:
    if dist.get_rank() == 0:
        print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41, help="timed steps for each variant; 0 skips the timing")
    parser.add_argument(
        "--compilers",
        nargs="*",
        choices=["none", "eager", "inductor", "stock"],
        default=["none", "inductor"],
        help="for the budget: no compile, recut's backend with either compiler, or stock Inductor",
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5], help="budgets, over the no-recompute peak")
    parser.add_argument("--fullgraph", action="store_true", help="one graph for each block, with its transport")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shape", type=json.loads, default={}, help="fields of model.Shape, as JSON")
    args = parser.parse_args()
    if not is_rank():
        launch("benchmarks.wrappers", sys.argv[1:], args.ranks)
        return
    bench = Bench(args)
    if args.rounds:
        bench.time()
    for compiler in args.compilers:
        bench.budget(compiler)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
