"""The tensors that were there before a region began, and the values that its forward saw in them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recut import compat
from recut.errors import ReplayError

# State up to this size is copied on entry, since anything may write it, unseen, before backward. A larger tensor is
# copied only if the region writes it; otherwise its version counter guards it.
COPIED_BYTES = 1 << 18


@dataclass(slots=True)
class _Entry:
    tensor: weakref.ref[Tensor]
    version: int
    is_read: bool = False
    copy: torch.UntypedStorage | None = None


class Resident:
    """One forward's record, by storage. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._data: list[tuple[Tensor, Tensor]] = []

    def __contains__(self, key: int) -> bool:
        return key in self._entries

    def hold(self, tensor: Tensor) -> None:
        """Notes a tensor that the region can reach, whether or not it will read it."""
        for local in compat.local_tensors(tensor):
            self._entry(local, compat.storage_key(local))
            if not tensor.requires_grad and (local.dim() < 2 or not isinstance(tensor, torch.nn.Parameter)):
                self._data.append((local, local.data))  # `buffer.data = ...` gives a tensor another storage
                if local.untyped_storage().nbytes() <= COPIED_BYTES:
                    self.write(local, compat.storage_key(local))

    def read(self, tensor: Tensor, key: int) -> None:
        """Notes a tensor that the region depends on."""
        self._entry(tensor, key).is_read = True

    def write(self, tensor: Tensor, key: int) -> None:
        """Notes a tensor that the region is about to write."""
        entry = self._entry(tensor, key)
        if entry.copy is None:
            entry.copy = tensor.untyped_storage().clone()

    def copied_bytes(self) -> int:
        """The memory that this record holds."""
        return sum(entry.copy.nbytes() for entry in self._entries.values() if entry.copy is not None)

    def _entry(self, tensor: Tensor, key: int) -> _Entry:
        entry = self._entries.get(key)
        if entry is None or entry.tensor() is None:
            entry = self._entries[key] = _Entry(weakref.ref(compat.view_base(tensor)), compat.version(tensor))
        return entry

    def seal(self, made: set[int], all_read: bool) -> None:
        """Ends the record. `made` proved to be the region's own; with `all_read`, some reads went unseen."""
        self._entries = {
            key: entry for key, entry in self._entries.items() if key not in made and entry.tensor() is not None
        }
        for entry in self._entries.values():
            entry.is_read |= all_read

    @contextlib.contextmanager
    def as_forward_saw(self, region: str) -> Iterator[None]:
        """Puts the old values in place, and the present ones back afterwards, version counters included."""
        with contextlib.ExitStack() as undo:
            with compat.unwatched():
                for tensor, data in self._data:
                    undo.callback(_rebind, tensor, tensor.data)
                    _rebind(tensor, data)
                for entry in self._entries.values():
                    if (live := entry.tensor()) is not None:
                        _rewind(live, entry, undo, region)
            yield


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if compat.storage_key(tensor) != compat.storage_key(data):
        tensor.data = data


def _rewind(tensor: Tensor, entry: _Entry, undo: contextlib.ExitStack, region: str) -> None:
    if entry.copy is not None and (storage := tensor.untyped_storage()).nbytes() == entry.copy.nbytes():
        undo.callback(_restore, tensor, storage, storage.clone(), compat.version(tensor))
        _restore(tensor, storage, entry.copy, entry.version)
    elif entry.is_read and compat.version(tensor) != entry.version:
        raise ReplayError(
            f"{region} read a {tensor.dtype} tensor of shape {tuple(tensor.shape)} that was modified in place before "
            "backward, so the replay cannot see what forward saw. Write to a copy (`x = x + y`, not `x += y`), "
            "or write after backward."
        )


def _restore(tensor: Tensor, storage: torch.UntypedStorage, values: torch.UntypedStorage, version: int) -> None:
    with compat.unwatched():
        storage.copy_(values)
    compat.set_version(tensor, version)
