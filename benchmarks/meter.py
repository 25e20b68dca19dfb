"""What a training step really holds and executes, read from the allocator and the profiler and not from a plan."""

from __future__ import annotations

import bisect
import ctypes
import functools
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

MIB = 2**20
_MATMULS = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::_grouped_mm": 0,
    "aten::addmm": 1,
    "aten::addmm_": 1,
    "aten::baddbmm": 1,
}
_PYTHON_DISPATCH = ("PythonDispatchMode", "PythonSubclass")  # the profiler's events for __torch_dispatch__


@dataclass(frozen=True)
class Run:
    """A model, and a call that returns its loss."""

    model: nn.Module
    forward: Callable[[], Tensor]

    @property
    def on_gpu(self) -> bool:
        return next(self.model.parameters()).is_cuda

    def step(self) -> None:
        self.model.zero_grad()
        self.forward().backward()
        if self.on_gpu:
            torch.cuda.synchronize()


@functools.cache
def _cpu_meter() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    if not hasattr(process, "meter_live"):
        raise RuntimeError("the allocator meter is not loaded: start ranks with benchmarks.launch")
    process.meter_live.restype = process.meter_peak.restype = ctypes.c_long
    return process


def live_bytes() -> int:
    """What PyTorch's CPU allocator holds now."""
    return int(_cpu_meter().meter_live())


def peak_of(work: Callable[[], object], on_gpu: bool = False) -> int:
    """The most bytes that one call holds above what was there before."""
    gc.collect()  # earlier garbage, freed in mid-step, would hide part of the peak
    time.sleep(0.05)
    if on_gpu:
        resident = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - resident
    resident = live_bytes()
    _cpu_meter().meter_reset()
    work()
    return _cpu_meter().meter_peak() - resident


def step_peaks_bytes(run: Run) -> list[int]:
    """Returns this rank's peak in each of three steps. They differ if gloo's threads free a buffer late."""
    peaks = []
    for _ in range(3):
        run.model.zero_grad()
        peaks.append(peak_of(run.step, run.on_gpu))
    return peaks


def highest_peak_bytes(run: Run) -> int:
    """Returns the highest peak of any step on any rank, which is the one to compare with a budget."""
    return int(max(across_ranks(max(step_peaks_bytes(run)))))


def peak_bytes(run: Run) -> int:
    """Returns the worst rank's peak in its lowest step, which leaves out gloo's late frees.

    It suits a peer's peak, or a check of the memory model. It cannot show that a budget held.
    """
    return int(max(across_ranks(min(step_peaks_bytes(run)))))


def _executed(events: Sequence[Any]) -> Iterator[Any]:
    """The profiler's events in order, without the calls that went to `__torch_dispatch__`.

    Python may answer such a call from a cache, as selective checkpointing does. If a kernel runs, it has its own event.
    """
    events = sorted(events, key=lambda event: event.start_ns())
    dispatches_ns = [event.start_ns() for event in events if event.name() in _PYTHON_DISPATCH]
    for event in events:
        if bisect.bisect_left(dispatches_ns, event.start_ns()) == bisect.bisect_left(dispatches_ns, event.end_ns()):
            yield event


def work(run: Run) -> tuple[float, int]:
    """The mean rank's matmul and causal-attention FLOPs, and the all-to-alls, in forward and backward."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        run.step()
    flops = exchanges = counted_until = 0
    for event in _executed(profile.profiler.kineto_results.events()):
        name, shapes = event.name(), event.shapes()
        exchanges += name == "c10d::alltoall_base_"
        if event.start_ns() < counted_until:
            continue
        if name in _MATMULS:
            left, right = shapes[_MATMULS[name] :][:2]
            flops += 2 * torch.Size(left).numel() * right[-1]
        elif name.startswith("aten::_scaled_dot_product") and not name.endswith("math"):
            flops += (5 if name.endswith("backward") else 2) * torch.Size(shapes[0]).numel() * shapes[0][2]
        else:
            continue
        counted_until = event.end_ns()
    return statistics.mean(across_ranks(flops)), exchanges


def step_seconds(runs: Sequence[Run], rounds: int, clock: Callable[[], float] = time.perf_counter) -> list[list[float]]:
    """Each run's step times. Every round takes the runs in a new order, so that drift falls on all alike."""
    seconds: list[list[float]] = [[] for _ in runs]
    for seed in range(rounds):
        for index in random.Random(seed).sample(range(len(runs)), len(runs)):
            runs[index].model.zero_grad()
            dist.barrier()
            start = clock()
            runs[index].step()
            seconds[index].append(clock() - start)
        for run in runs:
            run.model.zero_grad()
    return seconds


def time_ratio(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> tuple[float, float]:
    """Returns the median over rounds of a run's time divided by the baseline's, and its standard error."""
    ratios = [own / baseline for own, baseline in zip(seconds, baseline_seconds, strict=True)]
    return statistics.median(ratios), statistics.pstdev(ratios) / len(ratios) ** 0.5


def across_ranks(number: float) -> list[float]:
    """Every rank's number."""
    numbers = [number] * dist.get_world_size()
    dist.all_gather_object(numbers, number)
    return numbers
