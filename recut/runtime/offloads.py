"""Offloads what wrappers hold, by the timetable that `partitioner/offload.py` plans with.

A block's copies start as it returns, and are waited for as the next block returns. They come back while that next
block's backward runs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recut.compat.aliases import tree_leaves
from recut.compat.autograd import retains_graph
from recut.compat.frames import never_compiled
from recut.compat.modes import without_dispatch_modes
from recut.compat.tensors import PLAIN_TYPES, set_version_counter, version_of
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.ops.host.copies import HostCopy
from recut.ops.host.pool import pool_for
from recut.passes.layout import memory_order
from recut.save_methods.base import Layout
from recut.save_methods.offload import Offload


class OffloadedTensor:
    """A tensor that is kept from forward to backward, on the device until its block ends and then on the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()
        self._layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        self._version, self._is_spoiled = version_of(tensor), False
        self._copy: HostCopy | None = None

    def start(self, limit_bytes: int, must_fit: bool) -> None:
        """One that its block has written stays, since the wrapper restores it in place."""
        tensor = self._tensor
        assert tensor is not None
        has_room = must_fit or pool_for(limit_bytes, tensor.device).free_bytes() >= tensor.nbytes
        if has_room and version_of(tensor) == self._version:
            self._copy = HostCopy(tensor, limit_bytes)

    def release(self) -> None:
        if self._copy is not None and self._tensor is not None:
            self._copy.wait()
            self._is_spoiled = version_of(self._tensor) != self._version
            self._tensor = None

    def prefetch(self) -> None:
        if self._copy is not None and self._tensor is None:
            shape, stride, dtype, device = self._layout
            with without_dispatch_modes():
                self._tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
            self._copy.fetch_into(self._tensor)
            # The wrapper checks its inputs by version, so one that never left the device must keep its own.
            set_version_counter(self._tensor, self._version)

    def unpack(self) -> Tensor:
        if self._is_spoiled:
            raise ReplayError("a block's input was written in place while it was being offloaded. Write to a copy.")
        self.prefetch()
        assert self._tensor is not None
        if self._copy is not None:
            self._copy.wait()
            self._copy = None
        return self._tensor.detach()


class KeptOffload(Offload):
    """The save method for a result that a wrapper keeps. Its stand-in is an `OffloadedTensor`, and no ticket."""

    def __init__(self, offloads: Offloads) -> None:
        super().__init__(offloads.limit_bytes)
        self._offloads = offloads

    def store(self, tensor: Tensor, is_compiled: bool) -> tuple[Any, ...]:
        with without_dispatch_modes():  # a copy, as of any kept result
            return (self._offloads.keep(tensor.clone()),)

    def load(self, parts: Sequence[Any], like: Layout) -> Tensor:
        return parts[0].unpack().clone() if retains_graph() else parts[0].unpack()  # type: ignore[no-any-return]


def is_offloadable(tensor: Tensor) -> bool:
    """Whether a tensor is the whole of a storage on a GPU."""
    is_plain = type(tensor) in PLAIN_TYPES and not isinstance(tensor, nn.Parameter)
    is_dense = is_plain and tensor.is_cuda and tensor.dim() and memory_order(tensor) is not None
    return bool(is_dense) and tensor.nbytes == tensor.untyped_storage().nbytes() > 0


class Offloads:
    """The offloads of one forward. With no plan, a tensor that the host has no room for stays on the device."""

    def __init__(self, limit_bytes: int, is_planned: bool) -> None:
        self.limit_bytes, self._is_planned = limit_bytes, is_planned
        self._running: list[weakref.ref[OffloadedTensor]] = []  # those of the block that is running
        self._copying: list[weakref.ref[OffloadedTensor]] = []  # and of the one before

    def keep(self, tensor: Tensor) -> OffloadedTensor:
        self._running.append(weakref.ref(kept := OffloadedTensor(tensor)))
        return kept

    def block_returned(self, result: Any) -> None:
        """Ends the copies of the block before, and starts this one's."""
        earlier = self._copying
        self.finish()
        self._copying, self._running = self._running, []
        for kept in _alive(self._copying):
            kept.start(self.limit_bytes, must_fit=self._is_planned)
        nodes = {output.grad_fn for output in tensors_in(tree_leaves(result)) if output.grad_fn is not None}
        for node in nodes if earlier else ():
            node.register_prehook(functools.partial(_prefetch, earlier))

    def finish(self) -> None:
        """Waits for the copies that are running, and lets go of their tensors."""
        for kept in _alive(self._copying):
            kept.release()
        self._copying = []


def _alive(references: Iterable[weakref.ref[OffloadedTensor]]) -> list[OffloadedTensor]:
    return [kept for reference in references if (kept := reference()) is not None]


@never_compiled
def _prefetch(references: Iterable[weakref.ref[OffloadedTensor]], gradients: object) -> None:
    for kept in _alive(references):
        kept.prefetch()
