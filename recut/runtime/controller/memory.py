"""What a share needs to know of a device's memory. An accelerator and a CPU each find it out in their own way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from recut.compat.tensors import local_tensors, storage_key


class Usage(NamedTuple):
    """A device's bytes at one moment."""

    total: int | None  # None if it cannot be asked
    tensors: int  # that this process has allocated
    known: int  # those of them that surely belong to the job
    other: int = 0  # in use besides. It is negative if the allocator counts memory that has been unmapped.
    fraction: float = 1.0  # of the device, above which the allocator fails
    peak: int = 0  # of `tensors` so far, below which a new peak cannot be seen


class Span(NamedTuple):
    """The allocated bytes between two marks. Its peak is from `least_bytes` to `most_bytes`."""

    start_bytes: int
    least_bytes: int
    most_bytes: int


class DeviceMemory(Protocol):
    """Reads one device's memory, and leaves its statistics as they are."""

    is_always_counted: bool  # if not, counting slows a step down

    def usage(self, tensors: Sequence[Tensor], tolerance_bytes: int) -> Usage:
        """Given a model's weights and inputs. A change of up to `tolerance_bytes` may be missed."""

    def start(self) -> bool:
        """Begins the first span, if it can."""

    def mark(self) -> None:
        """Ends a span, and begins the next."""

    def stop(self) -> list[Span] | None:
        """Ends the last span. Returns None, and goes on counting, if it cannot be stopped from here."""

    def peak_between_steps(self) -> int:
        """A peak that the process's tensors are known to have reached since the last `stop`, or 0."""

    def close(self) -> None:
        """Takes away any hooks."""

    def fragmented_bytes(self) -> int:
        """If the allocator has run short since this was last asked: the most that fragments have made unusable."""


def storage_bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """The bytes behind some tensors on one device, each storage once."""
    parts = (part for tensor in tensors for part in local_tensors(tensor) if part.device == device)
    return sum({storage_key(part): part.untyped_storage().nbytes() for part in parts}.values())


def gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The gradients that the leaves among some tensors have."""
    return [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
