"""An accelerator's memory, from its driver and from the allocator's counters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from recut.runtime.controller.memory import Span, Usage

_MEMINFO = Path("/proc/meminfo")


class _Counters(NamedTuple):
    """The allocator's statistics of allocated bytes."""

    current: int
    peak: int  # since the user last reset it
    allocated: int  # the sum of all allocations so far, or 0 if this allocator keeps none


class AcceleratorMemory:
    """Only the user may reset the allocator's peak. So a span's own peak is exact only if it set a new record."""

    is_always_counted = True

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._is_unified = device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated
        self._readings: list[_Counters] = []
        self._peak_bytes = self._read().peak
        self._retries = torch.accelerator.memory_stats(device).get("num_alloc_retries", 0)

    @staticmethod
    def can_answer(device: torch.device) -> bool:
        """Whether PyTorch has memory statistics for a device. For MPS, older releases have none."""
        try:
            return bool(torch.accelerator.get_memory_info(device) and torch.accelerator.memory_stats(device))
        except (RuntimeError, ValueError):
            return False

    def usage(self, tensors: Sequence[Tensor], tolerance_bytes: int) -> Usage:
        free, total = torch.accelerator.get_memory_info(self._device)
        if self._is_unified and (available := re.search(r"MemAvailable:\s*(\d+) kB", _MEMINFO.read_text())):
            free = min(total, max(free, 1024 * int(available[1])))  # the driver counts the page cache as used
        stats = torch.accelerator.memory_stats(self._device)
        allocated, reserved = stats["allocated_bytes.all.current"], stats["reserved_bytes.all.current"]
        fraction = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1.0)(self._device)
        # A driver that shows no use at all, not even its context, keeps no count.
        other = max(-allocated, total - free - reserved) if free < total else 0
        return Usage(total, allocated, allocated, other, fraction, stats["allocated_bytes.all.peak"])

    def _read(self) -> _Counters:
        stats = torch.accelerator.memory_stats(self._device)
        return _Counters(*(stats[f"allocated_bytes.all.{name}"] for name in _Counters._fields))

    def start(self) -> bool:
        self._readings = [self._read()]
        return True

    def mark(self) -> None:
        self._readings.append(self._read())

    def stop(self) -> list[Span]:
        self.mark()
        self._peak_bytes = self._readings[-1].peak
        return [_span(start, end) for start, end in itertools.pairwise(self._readings)]

    def peak_between_steps(self) -> int:
        before, self._peak_bytes = self._peak_bytes, self._read().peak
        return self._peak_bytes if self._peak_bytes != before else 0

    def close(self) -> None:
        """It has no hooks."""

    def fragmented_bytes(self) -> int:
        stats = torch.accelerator.memory_stats(self._device)
        before, self._retries = self._retries, stats.get("num_alloc_retries", 0)
        return int(stats["inactive_split_bytes.all.peak"]) if self._retries > before else 0


def _span(start: _Counters, end: _Counters) -> Span:
    if end.peak > start.peak:
        return Span(start.current, end.peak, end.peak)
    least_bytes, most_bytes = max(start.current, end.current), start.peak
    if end.allocated >= start.allocated > 0:
        most_bytes = min(most_bytes, start.current + end.allocated - start.allocated)
    return Span(start.current, least_bytes, max(least_bytes, most_bytes))
