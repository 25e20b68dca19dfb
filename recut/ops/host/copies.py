"""A tensor's copy on the host, and the transfers to and from it.

A transfer holds its device tensor until compute has been made to wait for it. So the allocator never reuses that memory
early, and there is no need for `record_stream`, which fragments it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recut.compat.modes import without_dispatch_modes
from recut.ops.host.pool import PinnedExtent, PinnedPool, pool_for


class CopyStream:
    """One device's stream for all transfers, in both directions."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def start(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
        """Copies each pair's second to its first, after all that compute has been given so far. Returns an event."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        """Makes compute wait. The host does not."""
        torch.cuda.current_stream(self._device).wait_event(event)


@functools.cache
def copy_stream(device: torch.device) -> CopyStream:
    return CopyStream(device)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _bytes_of(tensor: Tensor) -> Tensor:
    """A dense tensor's memory."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class HostCopy:
    """A tensor's bytes in a pool. Making one starts its transfer, and the bytes go back when it is dropped."""

    def __init__(self, tensor: Tensor, limit_bytes: int) -> None:
        if not _is_dense(tensor):
            tensor = tensor.contiguous()
        self._strides = tensor.stride()
        self._pool, self._stream = pool_for(limit_bytes, tensor.device), copy_stream(tensor.device)
        self._extents = self._pool.take(tensor.nbytes)
        self._pending: list[tuple[Any, Tensor]] = []  # each transfer's event and its device tensor
        weakref.finalize(self, _release, self._pool, self._extents, self._stream, self._pending).atexit = False
        self._start(tensor, is_to_host=True)

    def fetch_into(self, tensor: Tensor) -> None:
        """Starts the transfer back, to a new tensor. If that has another layout than the first one, it also waits."""
        if all(size < 2 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), self._strides, strict=True)):
            self._start(tensor, is_to_host=False)
        else:
            self._start(staged := tensor.new_empty_strided(tensor.shape, self._strides), is_to_host=False)
            self.wait()
            tensor.copy_(staged)

    def wait(self) -> None:
        """Makes compute wait for its transfers, and lets go of their device tensors."""
        _wait(self._stream, self._pending)

    def _start(self, tensor: Tensor, is_to_host: bool) -> None:
        with without_dispatch_modes(), torch.no_grad():
            on_device, pairs, done = _bytes_of(tensor), [], 0
            for on_host in map(self._pool.memory, self._extents):
                part = on_device[done : (done := done + len(on_host))]
                pairs.append((on_host[: len(part)], part) if is_to_host else (part, on_host[: len(part)]))
            self._pending.append((self._stream.start(pairs), on_device))


def _wait(stream: CopyStream, pending: list[tuple[Any, Tensor]]) -> None:
    for event, _ in pending:
        stream.wait(event)
    pending.clear()


def _release(
    pool: PinnedPool, extents: Sequence[PinnedExtent], stream: CopyStream, pending: list[tuple[Any, Tensor]]
) -> None:
    """A step that has failed may have left a transfer running."""
    _wait(stream, pending)
    pool.give_back(extents)
