"""Notices a replay that reads another tensor than forward did, from a place that recut does not restore.

An entry of a global dict is such a place. If it is replaced before backward, the replay runs the same operators on the
same shapes, so only the tensor's identity gives it away.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recut.compat.autograd import is_cast_node, next_sequence_number, sequence_number
from recut.compat.modes import without_dispatch_modes
from recut.compat.tensors import storage_key, view_base
from recut.ops import SMALL_BYTES
from recut.runtime.snapshot.storage import Extent, extent_of

# How many differentiable ops came before, the operator (None for a compiled graph), and the input's position in it.
ReadSite = tuple[int, Any, int]


@dataclass(slots=True)
class _OutsideRead:
    key: int
    storage: weakref.ref[UntypedStorage]
    extent: Extent
    kept: UntypedStorage | None = None  # a small storage is kept, so that an equal tensor may take its place


class OutsideReads:
    """One forward's reads of tensors that it could not reach at its start, and was not seen to make."""

    def __init__(self) -> None:
        self.reads: dict[Hashable, list[_OutsideRead]] = {}
        self.has_unknown_origins = False  # some of them proved to be the region's own, so a kernel ran out of sight
        self._began = next_sequence_number()

    def note(self, site: ReadSite, tensor: Tensor, key: int) -> None:
        """Notes such a read."""
        base = view_base(tensor)
        node = base.grad_fn
        # Sharding gathers a weight anew for each pass, and autocast's cache may or may not have its cast.
        if isinstance(base, torch.nn.Parameter) or tensor.layout is not torch.strided or (node and is_cast_node(node)):
            return
        if node is None or not self._began <= sequence_number(node) < next_sequence_number():
            read = _OutsideRead(key, weakref.ref(tensor.untyped_storage()), extent_of(tensor))
            self.reads.setdefault((site, tensor.shape, tensor.dtype), []).append(read)

    def seal(self, is_written: Callable[[int], bool], reachable: Callable[[], Iterable[Tensor]]) -> None:
        """Ends the record. A tensor was the region's own if it has died, or if it is `reachable` now."""
        is_any_alive = any(read.storage() is not None for reads in self.reads.values() for read in reads)
        own = set(map(storage_key, reachable())) if is_any_alive else set()
        for site, reads in list(self.reads.items()):
            if any(read.storage() is None or read.key in own or is_written(read.key) for read in reads):
                self.has_unknown_origins = True
                del self.reads[site]
        for read in (read for reads in self.reads.values() for read in reads):
            if (storage := read.storage()) is not None and storage.nbytes() <= SMALL_BYTES:
                read.kept = storage

    def is_replaced(self, site: ReadSite, tensor: Tensor) -> bool:
        """Whether forward read something else at this site, where a replay reads a tensor that it did not make."""
        reads = self.reads.get((site, tensor.shape, tensor.dtype))
        if reads is None or tensor.layout is not torch.strided:
            return False
        storage, extent = tensor.untyped_storage(), extent_of(tensor)
        if any(read.storage() is storage and read.extent.layout == extent.layout for read in reads):
            return False
        with without_dispatch_modes():
            return not any(_holds_values(read, extent.view(storage)) for read in reads)


def _holds_values(read: _OutsideRead, values: Tensor) -> bool:
    storage = read.storage()
    if storage is None or storage.device != values.device or storage.nbytes() < read.extent.span.stop:
        return False
    return torch.equal(read.extent.view(storage), values)
