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
    is_weight: bool = False
    copy: torch.UntypedStorage | None = None
    present: tuple[torch.UntypedStorage, int] | None = None  # during a replay: the values and version to go back to


class Resident:
    """One forward's record, by storage. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        # `.data = ...`, `t_` and `resize_` move a tensor. A weight's old place is kept only if the region moves it.
        self._data: list[tuple[Tensor, Tensor]] = []
        self._weights: list[tuple[Tensor, Tensor]] = []

    def __contains__(self, key: int) -> bool:
        return key in self._entries

    def hold(self, tensor: Tensor) -> None:
        """Notes a tensor that the region can reach, whether or not it will read it."""
        for local in compat.local_tensors(tensor):
            self._entry(local, compat.storage_key(local))
            if not tensor.requires_grad and (local.dim() < 2 or not isinstance(tensor, torch.nn.Parameter)):
                self._data.append((local, local.data))
                if local.untyped_storage().nbytes() <= COPIED_BYTES:
                    self._copy(local, compat.storage_key(local)).is_weight = isinstance(tensor, torch.nn.Parameter)
            else:
                self._weights.append((local, local.data))

    def take(self, tensor: Tensor, is_read: bool) -> None:
        """Notes a tensor of which the wrapper keeps only an alias, so that the object itself may be freed."""
        for local in compat.local_tensors(tensor):
            entry, counter = self._entry(local, compat.storage_key(local)), compat.version_counter(local)
            entry.counter = functools.partial(_itself, counter)
            entry.is_read |= is_read

    def read(self, tensor: Tensor, key: int) -> None:
        """Notes a tensor that the region depends on."""
        self._entry(tensor, key).is_read = True

    def write(self, tensor: Tensor, key: int, surely: bool) -> None:
        """Notes a tensor that the region is about to write, or may."""
        self._copy(tensor, key).is_written |= surely

    def _copy(self, tensor: Tensor, key: int) -> _Entry:
        entry = self._entry(tensor, key)
        if entry.copy is None:
            entry.copy = tensor.untyped_storage().clone()
        return entry

    def will_undo(self, tensor: Tensor) -> bool:
        """At the end of a replay: whether a tensor holds something that the replay wrote, and that is about to go."""
        entry = self._entries.get(compat.storage_key(tensor))
        if entry is None or entry.present is None or not _has_changed(entry):
            return False
        return entry.present[1] != _version(entry) or not _holds(entry, entry.present[0])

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
        self._data += [(it, data) for it, data in self._weights if not _lies_alike(it, data)]
        self._weights.clear()
        self._entries = {key: it for key, it in self._entries.items() if key not in made and it.storage() is not None}
        for entry in self._entries.values():
            entry.is_read |= all_read

    @contextlib.contextmanager
    def as_forward_saw(self, region: str, later: contextlib.ExitStack | None) -> Iterator[None]:
        """Puts the old values in place, and the present ones back afterwards, version counters included.

        With `later`, what the replay has written stays until that closes, for a backward to read.
        """
        undos: list[tuple[_Entry, Callable[[], None]]] = []
        with contextlib.ExitStack() as undo:
            try:
                with compat.unwatched():
                    for tensor, data in self._data:
                        undo.callback(_rebind, tensor, tensor.data)
                        _rebind(tensor, data)
                    for entry in self._entries.values():
                        undos += [(entry, restore) for restore in [_rewind(entry, region)] if restore]
                yield
            finally:
                for entry, restore in undos:
                    entry.present = None
                    if later is not None and _has_changed(entry):
                        later.callback(_restore_unwritten, entry, _version(entry), restore, region)
                    else:
                        restore()


def _version(entry: _Entry) -> int:
    counter = entry.counter()
    return entry.version if counter is None else compat.version(counter)


def _has_changed(entry: _Entry) -> bool:
    """A kernel may fill scratch out of sight, so the bytes are compared. That waits for the device."""
    return entry.is_written or not (entry.copy is None or entry.is_weight or _holds(entry, entry.copy))


def _holds(entry: _Entry, values: torch.UntypedStorage) -> bool:
    if (storage := entry.storage()) is None:
        return True
    with compat.unwatched():
        return torch.equal(_as_bytes(storage), _as_bytes(values))


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_unwritten(entry: _Entry, version: int, restore: Callable[[], None], region: str) -> None:
    written = _version(entry) != version
    restore()
    if written:
        raise ReplayError(
            f"{region} is reentrant, and both its forward and its backward write one {entry.dtype} tensor of shape "
            f"{tuple(entry.shape)}, so the replay's write cannot be undone alone. Give each pass a tensor of its own."
        )


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _lies_alike(tensor: Tensor, data: Tensor) -> bool:
    return _place(tensor) == _place(data)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return compat.storage_key(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if not _lies_alike(tensor, data):
        tensor.data = data


def _rewind(entry: _Entry, region: str) -> Callable[[], None] | None:
    """Returns the way back, if it changed anything."""
    storage, counter, present = entry.storage(), entry.counter(), _version(entry)
    if storage is not None and entry.copy is not None and storage.nbytes() >= entry.copy.nbytes():
        entry.present = storage.clone(), present
        restore = functools.partial(_restore, storage, entry.present[0], counter, present)
        _restore(storage, entry.copy, counter, entry.version)
        return restore
    if storage is not None and entry.is_read and present != entry.version:
        raise ReplayError(
            f"{region} read a {entry.dtype} tensor of shape {tuple(entry.shape)} that was modified in place before "
            "backward, so the replay cannot see what forward saw. Write to a copy (`x = x + y`, not `x += y`), "
            "or write after backward."
        )
    return None


def _restore(storage: torch.UntypedStorage, values: torch.UntypedStorage, counter: Tensor | None, version: int) -> None:
    with compat.unwatched():
        _as_bytes(storage)[: values.nbytes()].copy_(_as_bytes(values))  # `resize_` may have made it longer
    if counter is not None:
        compat.set_version(counter, version)
