"""The tensors that were there before a region began, and the values that its forward saw in them.

A module's state up to SMALL_BYTES is copied on entry, since anything may write it, unseen, before backward. An
argument's, such as a cache's, is copied when the region reads it, since most of it is other layers'. Of any other
tensor that the region writes, the elements that it touches are copied. One that it reads whole is guarded by its
version counter. The rest is left to the check by value, since a write may be to a part that the region never read.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from recut.compat.modes import without_dispatch_modes
from recut.compat.tensors import (
    local_tensors,
    may_be_symmetric,
    may_step_in_backward,
    set_version_counter,
    storage_key,
    version_counter,
    version_of,
    view_base,
)
from recut.errors import ReplayError
from recut.ops import SMALL_BYTES
from recut.runtime.snapshot.device_flags import DeviceFlags
from recut.runtime.snapshot.storage import Extent, StorageSnapshot, elements_touched, extent_of
from recut.runtime.snapshot.symmetric import SymmetricUse

_PARAMETRIZED = (
    " Registering a parametrization counts as a write too, and PEFT does that in each call of stacked experts that have"
    " adapters. Do not call them without gradients between a forward and its backward."
)

# For each storage that has been copied, the latest forward or replay to do so.
_LAST_USER: weakref.WeakKeyDictionary[UntypedStorage, object] = weakref.WeakKeyDictionary()


class TensorAccess(NamedTuple):
    """The call that touches a tensor. `op` is None for a compiled graph, which may or may not write its targets."""

    op: Any = None
    args: Sequence[Any] = ()  # left out if the whole of each view is to count, whatever indices the call has
    out: Any = None


@dataclass(slots=True)
class _StorageRecord:
    """What is known about one storage."""

    storage: weakref.ref[UntypedStorage]
    counter: Callable[[], Tensor | None]  # any tensor that shares its version counter
    version: int
    dtype: torch.dtype
    shape: torch.Size
    is_guarded: bool = False  # unless there is a copy, any write since forward began spoils the replay
    is_copied_when_read: bool = False
    is_written: bool = False
    is_copied_weight: bool = False
    copy: StorageSnapshot | None = None
    reads: list[Extent] | None = None  # until there is a copy: what the region has read; None for all of it
    argument_elements: int | None = None  # those of the smallest argument that lies in it
    symmetric: SymmetricUse | None = None  # if so, there is never a copy

    @property
    def present_version(self) -> int:
        counter = self.counter()
        return self.version if counter is None else version_of(counter)

    @property
    def is_weight(self) -> bool:
        return issubclass(type(self.counter()), torch.nn.Parameter)

    def __str__(self) -> str:
        return f"{self.dtype} tensor of shape {tuple(self.shape)}"


class ResidentTensors:
    """The snapshot of those tensors for one forward, by storage. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, _StorageRecord] = {}
        self.reached: set[int] = set()  # the storages that the region could reach at its start
        # `.data = ...`, `t_` and `resize_` move a tensor. A weight's old place is kept only if the region moves it.
        self._data: list[tuple[Tensor, Tensor]] = []
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._owner: Callable[[], UntypedStorage | None] | None = None  # the first weight's storage
        self._identity = object()
        self._rewinds: dict[int, _Rewind] = {}  # during a replay

    def __contains__(self, key: int) -> bool:
        return key in self._entries

    def hold(self, tensor: Tensor) -> None:
        """Notes a tensor that the region can reach, whether or not it will read it."""
        is_weight = isinstance(tensor, torch.nn.Parameter)
        for local in local_tensors(tensor):
            entry = self._reach(local)
            if is_weight and self._owner is None:
                self._owner = entry.storage
            is_state = not tensor.requires_grad and (local.dim() < 2 or not is_weight)
            (self._data if is_state else self._weights).append((local, local.data))
            may_change = is_state or (is_weight and local.dim() < 2 and may_step_in_backward(tensor))
            if may_change and _may_copy_whole(entry, local):
                self._copy(entry, local.untyped_storage(), None)
                entry.is_copied_weight = is_weight

    def take(self, tensor: Tensor, is_state: bool) -> None:
        """Notes a tensor of which the wrapper keeps only an alias, so that the object itself may be freed.

        `is_state` says that an argument holds it, as a cache does.
        """
        for local in local_tensors(tensor):
            entry, counter = self._reach(local), version_counter(local)
            entry.counter = functools.partial(_itself, counter)
            entry.is_copied_when_read |= is_state and _may_copy_whole(entry, local)
            count = elements_touched(local, None, ())
            entry.argument_elements = min(count, entry.argument_elements or count)

    def expect_unseen_access(self) -> None:
        """Copies its arguments' state at once, for a region whose compiled kernels read and write out of sight."""
        with without_dispatch_modes():
            for entry in self._entries.values():
                if entry.is_copied_when_read and (storage := entry.storage()) is not None:
                    self._copy(entry, storage, None)

    def read(self, tensor: Tensor, key: int, access: TensorAccess) -> None:
        """Notes a tensor that the region depends on."""
        entry = self._entry(tensor, key)
        entry.is_guarded = entry.is_guarded or entry.is_weight
        is_slice_argument = not entry.is_guarded and _guard_unless_small_slice(entry, tensor, access)
        with without_dispatch_modes():
            if entry.symmetric is not None:
                entry.is_guarded = True
                entry.symmetric.read(extent_of(tensor), access.op)
            elif entry.is_copied_when_read or is_slice_argument:
                self._copy(entry, tensor.untyped_storage(), None if entry.is_copied_when_read else extent_of(tensor))
            elif entry.reads is not None:
                entry.reads.append(extent_of(tensor, access.op, access.args))
            elif entry.copy is not None and entry.copy.whole is None:
                entry.copy.add(tensor.untyped_storage(), extent_of(tensor, access.op, access.args))

    def write(self, tensor: Tensor, key: int, access: TensorAccess) -> None:
        """Notes a tensor that the region is about to write, or may."""
        entry = self._entry(tensor, key)
        entry.is_guarded = True
        entry.is_written |= access.op is not None
        with without_dispatch_modes():
            if entry.symmetric is not None:
                entry.symmetric.write(extent_of(tensor), access.op, tensor is access.out)
            else:
                extent = None if access.op is None else extent_of(tensor, access.op, access.args)
                self._copy(entry, tensor.untyped_storage(), extent)

    def rewrite(self, tensor: Tensor, access: TensorAccess) -> None:
        """Notes a tensor that a replay is about to write."""
        if (rewind := self._rewinds.get(storage_key(tensor))) is not None and rewind.present.whole is None:
            with without_dispatch_modes():
                rewind.overwritten.add(tensor.untyped_storage(), extent_of(tensor, access.op, access.args))

    def _copy(self, entry: _StorageRecord, storage: UntypedStorage, extent: Extent | None) -> None:
        """What the region has read is copied too, since from here on a version counter cannot guard it."""
        if entry.copy is None:
            entry.copy, _LAST_USER[storage] = StorageSnapshot(), self._identity
            for read in [None] if entry.reads is None or extent is None else entry.reads:
                entry.copy.add(storage, read)
            entry.reads = None
        entry.copy.add(storage, extent)

    def copied_bytes(self) -> int:
        """The memory that this record holds."""
        return sum(entry.copy.nbytes for entry in self._entries.values() if entry.copy is not None)

    def _reach(self, tensor: Tensor) -> _StorageRecord:
        self.reached.add(key := storage_key(tensor))
        return self._entry(tensor, key)

    def _entry(self, tensor: Tensor, key: int) -> _StorageRecord:
        entry = self._entries.get(key)
        if entry is None or entry.storage() is None:
            storage, counter = tensor.untyped_storage(), weakref.ref(view_base(tensor))
            entry = _StorageRecord(weakref.ref(storage), counter, version_of(tensor), tensor.dtype, tensor.shape)
            if may_be_symmetric(tensor):
                entry.symmetric = SymmetricUse()
            elif storage.nbytes() > SMALL_BYTES and not tensor.requires_grad:
                entry.reads = []
            self._entries[key] = entry
        return entry

    def seal(self, made: set[int], all_read: bool, copies_whole: bool) -> None:
        """Ends the record. `made` proved to be the region's own; with `all_read`, any weight may have been read.

        With `copies_whole`, a kernel may have touched any element of a tensor that the region wrote in part.
        """
        self._data += [(weight, data) for weight, data in self._weights if _place(weight) != _place(data)]
        self._weights.clear()
        alive = ((key, entry) for key, entry in self._entries.items() if entry.storage() is not None)
        self._entries = {key: entry for key, entry in alive if key not in made}
        for entry in self._entries.values():
            # A write that shows only in the version would happen again in a replay.
            entry.is_guarded |= entry.present_version != entry.version or (all_read and entry.is_weight)
            entry.reads = None
            if copies_whole and entry.copy is not None and (storage := entry.storage()) is not None:
                with without_dispatch_modes():
                    entry.copy.add(storage)

    @contextlib.contextmanager
    def restored(self, region: str, later: contextlib.ExitStack | None) -> Iterator[None]:
        """Puts the old values in place, and the present ones back afterwards, version counters included.

        With `later`, what the replay has written stays until that closes, for a backward to read.
        """
        with contextlib.ExitStack() as undo:
            with without_dispatch_modes():
                for tensor, data in self._data:
                    undo.callback(_rebind, tensor, tensor.data)
                    _rebind(tensor, data)
                undo.callback(self._rewinds.clear)
                for key, entry in self._entries.items():
                    if (storage := entry.storage()) is None:
                        continue
                    if entry.copy is None or storage.nbytes() < entry.copy.storage_bytes:
                        _refuse_if_modified(entry, region)
                    else:
                        owner = self._owner and self._owner()
                        flags = DeviceFlags(storage if owner is None else owner, self._identity)
                        self._rewinds[key] = _Rewind(entry, entry.copy, storage, region, flags)
                        undo.callback(self._rewinds[key].undo, later)
            yield

    def will_undo(self, tensor: Tensor) -> bool:
        """At the end of a replay: whether a tensor holds something that the replay wrote, and that is about to go."""
        entry = self._entries.get(key := storage_key(tensor))
        if entry is None or (storage := entry.storage()) is None:
            return False
        if entry.symmetric is not None:  # the next replay may fill it again
            return entry.is_written or storage.nbytes() <= SMALL_BYTES
        return key in self._rewinds and self._rewinds[key].is_temporary


class _Rewind:
    """Gives a storage the values that forward saw, for one replay, and keeps the present ones to put back."""

    def __init__(
        self, entry: _StorageRecord, old: StorageSnapshot, storage: UntypedStorage, region: str, flags: DeviceFlags
    ) -> None:
        self._entry, self._old, self._storage, self._region, self._flags = entry, old, storage, region, flags
        self._counter, self._version, self.present = entry.counter(), entry.present_version, old.retake(storage)
        self.overwritten = StorageSnapshot()  # what the replay overwrites, in case forward wrote other elements
        self._is_shared = _LAST_USER[storage] is not flags.asker  # another region has used it since this one's forward
        _LAST_USER[storage] = flags.asker
        old.restore(storage)
        self._set_version(entry.version)

    @functools.cached_property
    def is_temporary(self) -> bool:
        """Whether backward needs a copy of a saved tensor. If not, it gets the tensor itself, and may write to it."""
        if not self._is_surely_written():
            failure = (
                f"recut: a kernel in {self._region} has begun to write a saved {self._entry} out of PyTorch's sight, "
                "which it did not in the first step. Save a clone of that tensor, or take it from a recut.BufferPool."
            )
            if self._entry.is_copied_weight or not self._ask("filled", self._has_changed, failure):
                return False
        if self._is_shared or self._version != self._entry.present_version:
            return True
        return self._ask("overwritten", lambda: self.present.differs(self._storage), None)

    def undo(self, later: contextlib.ExitStack | None) -> None:
        """Puts the present values back: now, or as `later` closes if backward is to read what the replay wrote."""
        if later is None or (self._entry.is_copied_weight and not self._is_surely_written()):
            self._restore()
        elif self._is_surely_written():
            later.callback(self._restore_after_backward, self._entry.present_version)
        else:
            # A kernel may have filled scratch out of sight. The device decides, so that the host need not read it.
            with without_dispatch_modes():
                is_filled = self._has_changed()
            self._restore_where(~is_filled)
            self._set_version(self._version)
            later.callback(self._restore_if_filled, is_filled)

    def _restore_after_backward(self, version: int) -> None:
        backward_wrote = self._entry.present_version != version
        self._restore()
        if backward_wrote:
            raise ReplayError(self._both_write())

    def _restore_if_filled(self, is_filled: Tensor) -> None:
        self._restore_where(is_filled)
        if self._entry.present_version != self._version and self._ask("both", lambda: is_filled, self._both_write()):
            raise ReplayError(self._both_write())

    def _restore(self) -> None:
        with without_dispatch_modes():
            self.overwritten.restore(self._storage)
            self.present.restore(self._storage)
        self._set_version(self._version)

    def _restore_where(self, flag: Tensor) -> None:
        assert self.present.whole is not None
        with without_dispatch_modes():
            if not self.present.must_not_write(self._storage):
                now = extent_of(self.present.whole).view(self._storage)
                torch.where(flag, self.present.whole, now, out=now)

    def _set_version(self, version: int) -> None:
        if self._counter is not None:
            set_version_counter(self._counter, version)

    def _is_surely_written(self) -> bool:
        """At the end of a replay. A compiled graph's write shows only in the version."""
        return self._entry.is_written or self._entry.present_version != self._entry.version

    def _has_changed(self) -> Tensor:
        return self._old.differs(self._storage)

    def _ask(self, what: str, test: Callable[[], Tensor], failure: str | None) -> bool:
        return self._flags.read_once((self._region, what, self._entry.dtype, self._entry.shape), test, failure)

    def _both_write(self) -> str:
        return (
            f"{self._region} is reentrant, and both its forward and its backward write one {self._entry}, so the "
            "replay's write cannot be undone alone. Give each pass a tensor of its own."
        )


def _refuse_if_modified(entry: _StorageRecord, region: str) -> None:
    """For a storage whose old values a replay cannot have."""
    was_modified = entry.is_guarded and entry.present_version != entry.version
    if entry.symmetric is not None:
        if entry.symmetric.reads_old_values if entry.is_written else was_modified:
            raise ReplayError(
                f"the replay of {region} needs the old values of a {entry} in symmetric memory, which recut cannot "
                "write back while other ranks may read it. Fill the buffer in the region before reading it, or keep "
                "that state in an ordinary tensor."
            )
    elif was_modified:
        raise ReplayError(
            f"{region} read a {entry} that was modified in place before backward, so the replay cannot see what "
            "forward saw. Write to a copy (`x = x + y`, not `x += y`), or write after backward."
            + (_PARAMETRIZED if entry.is_weight else "")
        )


def _guard_unless_small_slice(entry: _StorageRecord, tensor: Tensor, access: TensorAccess) -> bool:
    """Guards a tensor or an argument that is read whole. True if that is a slice which is to be copied instead.

    A slice shares its version with the others, which may be other layers'.
    """
    count = elements_touched(tensor, access.op, access.args)
    if count >= elements_touched(view_base(tensor), None, ()):
        entry.is_guarded = True
    elif entry.argument_elements is not None and count >= entry.argument_elements:
        may_copy = entry.reads is not None or _may_copy_whole(entry, tensor)
        entry.is_guarded = not may_copy or count * tensor.itemsize > SMALL_BYTES
        return not entry.is_guarded
    return False


def _may_copy_whole(entry: _StorageRecord, tensor: Tensor) -> bool:
    return entry.symmetric is None and tensor.untyped_storage().nbytes() <= SMALL_BYTES


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _place(tensor: Tensor) -> tuple[object, ...]:
    return storage_key(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if _place(tensor) != _place(data):
        tensor.data = data
