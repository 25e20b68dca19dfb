"""Counts of the CPU's allocations, for which PyTorch keeps no statistics.

Its profiler is the only code that the CPU allocator reports to. A dispatch mode would miss kernels' scratch memory, and
under one autograd adds gradients out of place, which raises the peak that is being measured.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from torch._C import _autograd
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_MARK = "recut.mark"


def start_allocation_trace() -> bool:
    """Begins to list this thread's allocations. Returns False if a profiler is running, since there can be only one."""
    if _autograd._profiler_enabled():
        return False
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    _autograd._enable_profiler_legacy(config)
    return True


def mark_allocation_trace() -> None:
    """Ends one span of the trace, and begins the next."""
    _autograd._record_function_with_args_exit(_autograd._record_function_with_args_enter(_MARK))


def stop_allocation_trace() -> list[list[int]]:
    """For each span, the bytes of each allocation in order. A free is negative."""
    events: list[Any] = [event for thread in _autograd._disable_profiler_legacy() for event in thread]
    first, spans = events[0], [list[int]()]
    changes = [event for event in events if event.cpu_memory_usage() or event.name() == _MARK]
    for event in sorted(changes, key=first.cpu_elapsed_us):
        if event.name() == _MARK:
            spans.append([])
        else:
            spans[-1].append(event.cpu_memory_usage())
    return spans


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes() -> int | None:
    """All that the process has from `malloc`, tensors included. Only glibc can tell."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is None:
        return None
    function.restype = _HeapInfo
    return int((info := function()).mapped_bytes + info.used_bytes)
