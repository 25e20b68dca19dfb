"""Finds the rows that a skipping loop must run. On an accelerator the host waits for them only while that pays."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from recut.compat.tensors import is_capturing

BREAK_EVEN_ROWS = 16  # a head is given a host read only if skipping one row in this many would pay for it
_READ_FLOPS = 2e11  # and so does skipping this much work, which is what an H100 does in the time of a read


def host_read_launches(is_cpu: bool) -> int:
    """The time of a read by the host, in kernel launches. A GPU's queue runs dry, and the host must fill it again."""
    return 8 if is_cpu else 64


def launches_if_none_is_skipped(is_cpu: bool) -> int:
    return host_read_launches(is_cpu) if is_cpu else 2  # a sum and a copy


class _Count(NamedTuple):
    """How many of its rows a call needed, on its way to the host."""

    needed: Tensor
    arrived: torch.Event
    rows: int


class NeededRows:
    """For the calls of one loop. After one with next to nothing to skip, the next counts its rows without waiting."""

    def __init__(self) -> None:
        self._last: dict[torch.device, _Count] = {}

    def find(self, is_needed: Tensor, row_flops: int) -> Tensor | None:
        """Their numbers, or None for all. The body is right for any row, and a CUDA graph cannot wait for the host."""
        device, rows = is_needed.device, len(is_needed)
        if is_capturing(device):
            return None
        if (last := self._last.pop(device, None)) is not None:
            last.arrived.synchronize()  # that call's tiles were queued behind it, so the device stays busy
        if last is None or _pays(last.rows - int(last.needed), last.rows, row_flops):
            needed = is_needed.flatten().nonzero().flatten()
            if device.type == "cpu" or _pays(rows - len(needed), rows, row_flops):
                return needed if len(needed) < rows else None
        count = is_needed.sum().to("cpu", non_blocking=True)
        self._last[device] = _Count(count, torch.accelerator.current_stream(device).record_event(), rows)
        return None


def _pays(skipped: int, rows: int, row_flops: int) -> bool:
    return skipped * BREAK_EVEN_ROWS >= rows or skipped * row_flops >= _READ_FLOPS
