"""The tensors that were there before a region began, and the values that its forward saw in them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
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
    storage: weakref.ref[torch.UntypedStorage]
    counter: Callable[[], Tensor | None]  # any tensor that shares its version counter
    version: int
    dtype: torch.dtype
    shape: torch.Size
    is_read: bool = False
    is_written: bool = False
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
                    self._copy(local, compat.storage_key(local))

    def take(self, tensor: Tensor, is_read: bool) -> None:
        """Notes a tensor of which the wrapper keeps only an alias, so that the object itself may be freed."""
        for local in compat.local_tensors(tensor):
            entry, counter = self._entry(local, compat.storage_key(local)), compat.version_counter(local)
            entry.counter = functools.partial(_itself, counter)
            entry.is_read |= is_read

    def read(self, tensor: Tensor, key: int) -> None:
        """Notes a tensor that the region depends on."""
        self._entry(tensor, key).is_read = True

    def write(self, tensor: Tensor, key: int) -> None:
        """Notes a tensor that the region is about to write."""
        self._copy(tensor, key).is_written = True

    def _copy(self, tensor: Tensor, key: int) -> _Entry:
        entry = self._entry(tensor, key)
        if entry.copy is None:
            entry.copy = tensor.untyped_storage().clone()
        return entry

    def will_undo(self, tensor: Tensor) -> bool:
        """At the end of a replay: whether a tensor holds something that the replay wrote, and that is about to go."""
        entry = self._entries.get(compat.storage_key(tensor))
        if entry is None or entry.copy is None or entry.storage() is None:
            return False
        with compat.unwatched():
            now, before = (tensor.new_empty(0, dtype=torch.uint8).set_(it) for it in (entry.storage(), entry.copy))
            return entry.is_written or not torch.equal(now, before)

    def copied_bytes(self) -> int:
        """The memory that this record holds."""
        return sum(entry.copy.nbytes() for entry in self._entries.values() if entry.copy is not None)

    def _entry(self, tensor: Tensor, key: int) -> _Entry:
        entry = self._entries.get(key)
        if entry is None or entry.storage() is None:
            storage, counter = weakref.ref(tensor.untyped_storage()), weakref.ref(compat.view_base(tensor))
            entry = self._entries[key] = _Entry(storage, counter, compat.version(tensor), tensor.dtype, tensor.shape)
        return entry

    def seal(self, made: set[int], all_read: bool) -> None:
        """Ends the record. `made` proved to be the region's own; with `all_read`, some reads went unseen."""
        self._entries = {key: it for key, it in self._entries.items() if key not in made and it.storage() is not None}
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
                    _rewind(entry, undo, region)
            yield


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if compat.storage_key(tensor) != compat.storage_key(data):
        tensor.data = data


def _rewind(entry: _Entry, undo: contextlib.ExitStack, region: str) -> None:
    storage, counter = entry.storage(), entry.counter()
    if storage is None:
        return
    present = entry.version if counter is None else compat.version(counter)
    if entry.copy is not None and storage.nbytes() == entry.copy.nbytes():
        undo.callback(_restore, storage, storage.clone(), counter, present)
        _restore(storage, entry.copy, counter, entry.version)
    elif entry.is_read and present != entry.version:
        raise ReplayError(
            f"{region} read a {entry.dtype} tensor of shape {tuple(entry.shape)} that was modified in place before "
            "backward, so the replay cannot see what forward saw. Write to a copy (`x = x + y`, not `x += y`), "
            "or write after backward."
        )


def _restore(storage: torch.UntypedStorage, values: torch.UntypedStorage, counter: Tensor | None, version: int) -> None:
    with compat.unwatched():
        storage.copy_(values)
    if counter is not None:
        compat.set_version(counter, version)
