"""Measures a job's variants, and prints each measure as a Markdown table.

`memory` and `host_time` run on a rank, which has the allocator meter. `start_up` and `lengths` start a fresh process
for each row, so that no row finds another's caches.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import multiprocessing
import random
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters

import recut
from benchmarks import meter
from benchmarks.finetune.jobs import Job, build_batch, build_model
from benchmarks.finetune.variants import recut_options, set_up
from benchmarks.tables import Table, mib
from recut.errors import OptionError
from tests.support import Count, worst_error

WARM_UPS = 3  # the first step under a budget records, and the next ones may still trace or plan
ORDERS = ("shuffled", "rising")

say = functools.partial(print, flush=True)


def build_run(job: Job, variant: str) -> meter.Run:
    """Returns a new model, set up as the variant, that has not run yet."""
    model = build_model(job)
    return meter.Run(model, functools.partial(set_up(model, variant, job), **build_batch(job, model)))


def memory(job: Job, variants: Sequence[str]) -> None:
    """Prints the first step's peak, the highest of the next three, the FLOPs and the worst gradient's error."""
    table = Table("Variant", "Budget MiB", "First step", "Later steps", "GFLOP", "Gradient error")
    say(table.heading(f"Peaks in MiB: {job}, {job.batch} x {job.seq} tokens, {job.labelled:.0%} labelled"))
    plain = build_run(job, "none")
    plain.step()
    for variant in variants:
        with _row_for_failure(table, variant):
            torch.compiler.reset()
            run = build_run(job, variant)
            first_bytes, first_error = meter.peak_of(run.step), worst_error(run.model, plain.model)
            later_bytes, later_error = meter.highest_peak_bytes(run), worst_error(run.model, plain.model)
            error = torch.tensor([first_error, later_error]).max().item()  # Python's max can drop a NaN
            budget_bytes = _budget_bytes(run) if "budget" in recut_options(variant, job) else None
            is_over = budget_bytes is not None and max(first_bytes, later_bytes) > budget_bytes
            name = f"{variant}: OVER BUDGET" if is_over else variant
            sizes = map(mib, (budget_bytes, first_bytes, later_bytes))
            say(table.row(name, *sizes, f"{meter.work(run)[0] / 1e9:.1f}", f"{error:.1e}"))


def _budget_bytes(run: meter.Run) -> int:
    """Returns the size that the plan was given, or under "min" the peak that it predicts."""
    plan = recut.plans(run.model)[-1]
    return plan.budget_bytes or plan.peak_bytes


def host_time(job: Job, variants: Sequence[str], rounds: int) -> None:
    """Prints the CPU time of a step, over rounds that each take the variants in a new order."""
    table = Table("Variant", "Step ms", "Against none", "Added µs for each forward operator")
    say(table.heading(f"Host time: {job}, {job.batch} x {job.seq} tokens, medians of {rounds} rounds"))
    torch.compiler.reset()
    runs = {}
    for variant in _with_baseline(variants):
        with _row_for_failure(table, variant):
            run = build_run(job, variant)
            for _ in range(WARM_UPS):
                run.step()
            runs[variant] = run
    seconds = dict(zip(runs, meter.step_seconds(list(runs.values()), rounds, time.process_time), strict=True))
    with Count() as count:
        runs["none"].forward()
    for variant, own in seconds.items():
        ratio, error = meter.time_ratio(own, seconds["none"])
        added_us = 1e6 * (ratio - 1) * statistics.median(seconds["none"]) / count.ops.total()
        say(table.row(variant, f"{1e3 * statistics.median(own):.1f}", f"{ratio:.2f} ± {error:.2f}", f"{added_us:.0f}"))


def start_up(job: Job, variants: Sequence[str]) -> None:
    """Prints the CPU seconds of the set-up and the first three steps, and what they add to those of no recompute."""
    table = Table("Variant", "Set-up", "Step 1", "Step 2", "Step 3", "Added to none, in all")
    say(table.heading(f"Start-up in CPU seconds: {job}, {job.batch} x {job.seq} tokens"))
    totals = {}
    for variant in _with_baseline(variants):
        with _row_for_failure(table, variant):
            seconds = _in_fresh_process(first_seconds, job, variant)
            totals[variant] = sum(seconds)
            say(table.row(variant, *(f"{figure:.2f}" for figure in (*seconds, totals[variant] - totals["none"]))))


def first_seconds(job: Job, variant: str) -> list[float]:
    """Returns the CPU seconds of the set-up, and then of each of three steps."""
    model = build_model(job)
    batch, began = build_batch(job, model), time.process_time()
    run = meter.Run(model, functools.partial(set_up(model, variant, job), **batch))
    return [time.process_time() - began, *(_cpu_seconds(run.step) for _ in range(3))]


class Step(NamedTuple):
    """A step's cost is its CPU time and the process's resident memory when it ended."""

    tokens: int
    seconds: float
    resident_bytes: int


def lengths(job: Job, variants: Sequence[str], count: int, orders: Sequence[str]) -> None:
    """Prints how many graphs were traced over steps that each have a new length, and how their cost drifted."""
    tenths = ("µs a token, first tenth", "Last tenth", "Resident MiB, first tenth", "Last tenth")
    table, tenth = Table("Variant", "Graphs", *tenths), count // 10
    for order in orders:
        say(table.heading(f"Changing lengths: {job}, {job.seq} to {job.seq + count - 1} tokens, {order}"))
        for variant in variants:
            with _row_for_failure(table, variant):
                graphs, steps = _in_fresh_process(train_on_lengths, job, variant, new_lengths(job.seq, count, order))
                ends = steps[:tenth], steps[-tenth:]
                times = [1e6 * sum(step.seconds for step in end) / sum(step.tokens for step in end) for end in ends]
                sizes = [max(step.resident_bytes for step in end) for end in ends]
                say(table.row(variant, str(graphs), *(f"{figure:.1f}" for figure in times), *map(mib, sizes)))


def new_lengths(shortest: int, count: int, order: str) -> list[int]:
    """Returns consecutive lengths, in the same order at every call."""
    rising = list(range(shortest, shortest + count))
    return rising if order == "rising" else random.Random(0).sample(rising, count)


def train_on_lengths(job: Job, variant: str, seqs: Sequence[int]) -> tuple[int, list[Step]]:
    """Takes a step at each length, and returns the number of graphs that Dynamo traced, with each step's cost."""
    model, graphs_before, steps = build_model(job), counters["stats"]["unique_graphs"], []
    loss = set_up(model, variant, job)
    for seq in seqs:
        run = meter.Run(model, functools.partial(loss, **build_batch(dataclasses.replace(job, seq=seq), model)))
        steps.append(Step(job.batch * seq, _cpu_seconds(run.step), _resident_bytes()))
    return counters["stats"]["unique_graphs"] - graphs_before, steps


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _with_baseline(variants: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(["none", *variants]))


def _in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function in a new interpreter, which has one thread for kernels and Dynamo's default limits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *args).result()


@contextlib.contextmanager
def _row_for_failure(table: Table, variant: str) -> Iterator[None]:
    """Gives a variant that raises a row that says so, and lets the others run. The reason goes to standard error."""
    try:
        yield
    except (recut.BudgetError, OptionError) as error:
        print(error, file=sys.stderr)
        say(table.row(variant, "refused"))
    except Exception as error:
        if variant == "none":  # every other row is judged against it
            raise
        traceback.print_exc()
        say(table.row(variant, f"fails: {type(error).__name__}"))
