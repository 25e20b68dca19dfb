"""A bounded pool of pinned memory.

A tensor may take several extents, so sizes that change at every step cannot fragment it: a request fails only if the
bytes are not there. Pinning is slow, so slabs are pinned as they are first needed and are kept.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from recut.compat.modes import without_dispatch_modes
from recut.errors import PoolError
from recut.quantities import show_bytes

_ALIGNMENT = 512  # as of the caching allocator, and so of the sizes that a plan counts
_SLAB_BYTES = 1 << 28


class PinnedExtent(NamedTuple):
    slab: int
    start: int
    stop: int


class PinnedPool:
    """At most `limit_bytes`. All copies use one stream, so an extent may be given out again as soon as it is free."""

    def __init__(self, limit_bytes: int, pins: bool) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes // _ALIGNMENT * _ALIGNMENT, 0
        self._pins, self._slabs, self._free = pins, list[Tensor](), list[PinnedExtent]()
        self._returned: list[PinnedExtent] = []  # a finalizer may run at any moment, so it only appends here
        self._lock = threading.Lock()

    @property
    def pinned_bytes(self) -> int:
        return sum(map(len, self._slabs))

    def take(self, count: int) -> list[PinnedExtent]:
        """Extents of at least that many bytes in all, or PoolError."""
        count = -(-count // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            self._collect()
            if self.used_bytes + count > self.limit_bytes:
                raise PoolError(
                    f"offload has no room for {show_bytes(count)} more: {show_bytes(self.used_bytes)} of its "
                    f"{show_bytes(self.limit_bytes)} is in use. More forwards are in flight, or more rows arrived, "
                    "than the plan assumed. Raise offload, in_flight or imbalance."
                )
            while self.pinned_bytes < self.used_bytes + count:
                self._grow(self.used_bytes + count - self.pinned_bytes)
            self.used_bytes += count
            taken = []
            while count:
                slab, start, stop = self._free.pop(0)
                taken.append(PinnedExtent(slab, start, end := min(stop, start + count)))
                self._free[:0] = [PinnedExtent(slab, end, stop)] if end < stop else []
                count -= end - start
            return taken

    def give_back(self, extents: Iterable[PinnedExtent]) -> None:
        self._returned += extents

    def free_bytes(self) -> int:
        with self._lock:
            self._collect()
            return self.limit_bytes - self.used_bytes

    def memory(self, extent: PinnedExtent) -> Tensor:
        return self._slabs[extent.slab][extent.start : extent.stop]

    def _collect(self) -> None:
        returned = [self._returned.pop() for _ in range(len(self._returned))]
        self.used_bytes -= sum(extent.stop - extent.start for extent in returned)
        merged: list[PinnedExtent] = []
        for extent in sorted([*self._free, *returned]):
            is_adjacent = merged and (merged[-1].slab, merged[-1].stop) == extent[:2]
            merged.append(extent._replace(start=merged.pop().start) if is_adjacent else extent)
        self._free = merged

    def _grow(self, wanted: int) -> None:
        """PyTorch rounds a pinned size up to a power of two, so each slab is one. They double up to a fixed size."""
        room = self.limit_bytes - self.pinned_bytes
        size = min(_SLAB_BYTES, 1 << (max(wanted, self.pinned_bytes) - 1).bit_length(), 1 << room.bit_length() - 1)
        try:
            with torch.inference_mode(False), without_dispatch_modes():  # no step is to count it as its own
                self._slabs.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pins))
        except RuntimeError as error:
            raise PoolError(
                f"the host has no memory to pin {show_bytes(size)} more for offload, after "
                f"{show_bytes(self.pinned_bytes)}. Every rank on it takes its own. Lower offload."
            ) from error
        self._free.append(PinnedExtent(len(self._slabs) - 1, 0, size))


@functools.cache
def pool_for(limit_bytes: int, device: torch.device) -> PinnedPool:
    """The pool of all the graphs and wrappers that were given this limit."""
    return PinnedPool(limit_bytes, pins=device.type == "cuda")
