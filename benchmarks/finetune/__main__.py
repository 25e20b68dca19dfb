"""Measures `recut.apply` on unedited, uncompiled transformers models with LoRA, and prints Markdown tables.

Tables:
  memory     the peaks of the first step and of later ones, the FLOPs, and the gradients' error
  host_time  the step time of a model so narrow that its kernels take next to no time
  start_up   the first three steps of a narrow model with 32 layers, in a fresh process
  lengths    a narrow model with 2 layers, whose every step has a new sequence length

Variants:
  none              no recompute
  checkpointing     transformers' own switch
  empty_mode        checkpointing under a dispatch mode that does nothing, which is the floor for a Python wrapper
  specialist        checkpointing, and a hand-written loss in tiles over the labelled rows alone
  tiled_specialist  the same, with each MLP or routed layer in tiles too
  recut=X           recut.apply, where X is per_block, min, a size such as 80MiB, sized (the job's own budget), or
                    roomy (a budget with room for everything)
  uncaptured=X      the same, with capture=False

`python -m benchmarks.finetune --tables memory --models llama --variants recut=min` runs one row.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys

import torch.distributed as dist

from benchmarks.finetune import measures
from benchmarks.finetune.jobs import JOBS, NARROW, Job
from benchmarks.finetune.variants import recut_options
from benchmarks.launch import is_rank, join, launch


def _with_and_without_capture(*settings: str) -> list[str]:
    return [f"{kind}={setting}" for kind in ("recut", "uncaptured") for setting in settings]


_SPECIALISTS = ("specialist", "tiled_specialist")
DEFAULT_VARIANTS = {
    "memory": ["none", "checkpointing", *_SPECIALISTS, *_with_and_without_capture("min", "sized", "per_block")],
    "host_time": [
        "checkpointing",
        "empty_mode",
        *_SPECIALISTS,
        *_with_and_without_capture("roomy", "per_block", "min"),
    ],
    "start_up": _with_and_without_capture("roomy", "min"),
    "lengths": ["none", *_with_and_without_capture("min")],
}
SHAPES = {"memory": {}, "host_time": NARROW, "start_up": NARROW | {"layers": 32}, "lengths": NARROW | {"layers": 2}}
ON_A_RANK = ("memory", "host_time")


def jobs_for(table: str, args: argparse.Namespace) -> list[Job]:
    """Returns the chosen models at a table's sizes."""
    models = args.models or (JOBS if table == "memory" else ["llama"])
    return [dataclasses.replace(JOBS[model], **SHAPES[table] | args.shape) for model in models]


def print_table(table: str, args: argparse.Namespace) -> None:
    """Prints one kind of table for each chosen model."""
    variants = args.variants or DEFAULT_VARIANTS[table]
    for job in jobs_for(table, args):
        if table == "memory":
            measures.memory(job, variants)
        elif table == "host_time":
            measures.host_time(job, variants, args.rounds)
        elif table == "start_up":
            measures.start_up(job, variants)
        else:
            measures.lengths(job, variants, args.steps, args.orders)


def parse(arguments: list[str]) -> argparse.Namespace:
    """Reads the flags, and refuses a wrong one before anything is measured."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.finetune", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--models", nargs="+", choices=JOBS, help="default: all for memory, and otherwise llama")
    parser.add_argument("--variants", nargs="+", help="default: each table's own")
    parser.add_argument("--shape", type=json.loads, default={}, help="fields of jobs.Job, as JSON")
    parser.add_argument("--rounds", type=int, default=41, help="timed steps for each variant, for host_time")
    parser.add_argument("--steps", type=int, default=1000, help="for lengths")
    parser.add_argument("--orders", nargs="+", choices=measures.ORDERS, default=measures.ORDERS, help="for lengths")
    args = parser.parse_args(arguments)
    if args.steps < 10 or args.rounds < 1:
        parser.error("a tenth needs at least 10 --steps, and a timing at least 1 of --rounds")
    try:
        job = jobs_for(args.tables[0], args)[0]
        for variant in args.variants or ():
            recut_options(variant, job)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    return args


def main() -> None:
    args = parse(sys.argv[1:])
    if is_rank():
        join()
    for table in args.tables:
        if table in ON_A_RANK and not is_rank():
            launch("benchmarks.finetune", [*sys.argv[1:], "--tables", table], ranks=1)
        else:
            print_table(table, args)
    if is_rank():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
