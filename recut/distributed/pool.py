"""The rowwise buffer policy: leased from forward to backward outside a region, and scratch inside one."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from recut import scope
from recut.compat.distributed import symmetric_empty
from recut.compat.tensors import storage_users
from recut.errors import PoolError


class Lease:
    """One use of a buffer. `release` ends it, and so does dropping it, as a forward with no backward does."""

    def __init__(self, tensor: Tensor, give_back: Callable[[], None] | None) -> None:
        self.is_scratch = give_back is None
        self._tensor: Tensor | None = tensor
        self._give_back = weakref.finalize(self, give_back or (lambda: None))

    @property
    def tensor(self) -> Tensor:
        """The buffer. For backward, pass it to `ctx.save_for_backward`: scratch is gone once its region returns."""
        if self._tensor is None and self._give_back.alive:
            raise PoolError(
                "this buffer was scratch inside a region, and ended with that pass. "
                "Pass it to ctx.save_for_backward, and backward will get the replay's."
            )
        if self._tensor is None:
            raise PoolError("this lease has been released, and its buffer may be in use again. Release it later.")
        return self._tensor

    def release(self) -> None:
        """Gives the buffer back."""
        if not self._give_back.alive:
            raise PoolError(
                "this lease was released twice. Release it once, in backward; to run backward twice, "
                "leave it to be released when its graph is freed."
            )
        self._tensor = None
        self._give_back()

    def _expire(self) -> None:
        self._tensor = None


class BufferPool:
    """`slots` equal buffers for a transport's payloads. See docs/distributed.md.

    With a CUDA device and a group they are symmetric memory, so every rank must make and use the pool alike.
    """

    def __init__(
        self,
        slots: int,
        shape: Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str = "cpu",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if isinstance(slots, bool) or not isinstance(slots, int) or slots < 0:
            raise ValueError(f"slots={slots!r} is not valid: give the number of leases held at once, 0 or more.")
        self._shape, self._dtype, self._device = tuple(shape), dtype or torch.get_default_dtype(), torch.device(device)
        self._group = group if self._device.type == "cuda" else None
        self._buffers = [self._allocate() for _ in range(slots)]
        self._free = list(range(slots))  # a heap, so that ranks pick the same slot
        self._scratch: list[tuple[Tensor, int]] = []

    @property
    def leased(self) -> int:
        """How many slots are out."""
        return len(self._buffers) - len(self._free)

    @torch.compiler.disable(reason="a recut.BufferPool decides at each call whether to lease")  # type: ignore[untyped-decorator]
    def acquire(self) -> Lease:
        """A buffer of undefined content: a slot, or scratch if a wrapper will replay this call."""
        region = scope.current.region
        if region is not None:
            lease = Lease(self._take_scratch(), None)
            region.on_exit(lease._expire)
        elif self._free:
            slot, free = heapq.heappop(self._free), self._free
            lease = Lease(self._buffers[slot].data, lambda: heapq.heappush(free, slot))
        else:
            raise PoolError(
                f"all {len(self._buffers)} slots of this pool are leased. Each forward holds its own until backward: "
                "give the pool a slot for each use and each microbatch in flight, or recompute more blocks."
            )
        if region is not None:
            region.adopt(lease.tensor)
        return lease

    def _take_scratch(self) -> Tensor:
        """Symmetric memory takes a collective to allocate, so it is used again once nothing refers to it."""
        if self._group is None:
            return self._allocate()
        for buffer, idle in self._scratch:
            if storage_users(buffer) == idle:
                return buffer.data
        buffer = self._allocate()
        self._scratch.append((buffer, storage_users(buffer)))
        return buffer.data

    def _allocate(self) -> Tensor:
        if self._group is None:
            return torch.empty(self._shape, dtype=self._dtype, device=self._device)
        return symmetric_empty(self._shape, self._dtype, self._device, self._group)


BufferPool.__module__ = "recut"  # the public path, which is the one that a pickle should name
