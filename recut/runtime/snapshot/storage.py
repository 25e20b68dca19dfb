"""Copies of part or all of a storage, which can be written back.

Call everything here under `without_dispatch_modes`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recut.compat.tensors import host_bytes

aten = torch.ops.aten
# Operators that touch only those elements of their first argument that indices pick, by the form of the indices.
_INDEXED = {aten.index, aten.index_put_, aten._index_put_impl_}
_SLICED = {aten.index_select, aten.index_copy_, aten.index_add_, aten.index_fill_, aten.index_reduce_}
_SCATTERED = {aten.gather, aten.scatter_, aten.scatter_add_, aten.scatter_reduce_}
_PICKING = _INDEXED | _SLICED | _SCATTERED
# Elements are copied as integers, for which every device has indexing kernels, unlike FP8.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, slots=True, eq=False)
class Extent:
    """Some elements of a storage: those of a view, or those of its elements that indices pick."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    indices: tuple[Tensor | None, ...] = ()  # as `aten.index` takes them
    along: tuple[int, Tensor] | None = None  # the dimension and index that `gather` takes

    @property
    def is_view(self) -> bool:
        return not self.indices and self.along is None

    @property
    def layout(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.stride, self.offset

    @property
    def view_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> range:
        """The bytes from the view's first element to its last."""
        last = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize if all(self.shape) else 0)

    def overlaps(self, other: Extent) -> bool:
        """Whether the two spans share a byte."""
        return max(self.span.start, other.span.start) < min(self.span.stop, other.span.stop)

    def view(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)

    def read(self, storage: UntypedStorage) -> Tensor:
        """A copy of the elements."""
        view = self.view(storage)
        if self.indices:
            return aten.index.Tensor(view, self.indices)  # type: ignore[no-any-return]
        return view.clone() if self.along is None else view.gather(*self.along)

    def write(self, storage: UntypedStorage, values: Tensor) -> None:
        """The inverse of `read`. An index that repeats has the same value each time."""
        view = self.view(storage)
        if self.indices:
            aten.index_put_.default(view, self.indices, values)
        elif self.along is not None:
            view.scatter_(*self.along, values)
        else:
            view.copy_(values)


def whole_extent(storage: UntypedStorage) -> Extent:
    """Every byte."""
    return Extent(torch.uint8, (storage.nbytes(),), (1,), 0)


def extent_of(tensor: Tensor, op: Any = None, args: Sequence[Any] = ()) -> Extent:
    """The elements of a tensor that a call of `op` touches; with no call, all of them."""
    shape = tuple(size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    view = Extent(INTEGERS.get(tensor.itemsize, tensor.dtype), shape, tensor.stride(), int(tensor.storage_offset()))
    if (
        not args
        or args[0] is not tensor
        or any(arg is tensor for arg in args[1:])
        or shape != tensor.shape
        or not shape
    ):
        return view
    packet = getattr(op, "overloadpacket", None)
    if packet in _SCATTERED:
        return replace(view, along=(args[1], args[2].clone()))
    if packet in _SLICED:
        return replace(view, indices=(*[None] * (args[1] % tensor.dim()), args[2].flatten().clone()))
    # To select by a mask, the host would have to count its elements.
    if packet in _INDEXED and all(index is None or index.itemsize > 1 for index in args[1]):
        return replace(view, indices=tuple(None if index is None else index.clone() for index in args[1]))
    return view


def elements_touched(tensor: Tensor, op: Any, args: Sequence[Any]) -> int:
    """How many distinct elements of a tensor a call is sure to touch. With indices that pick some, it is none."""
    if args and args[0] is tensor and getattr(op, "overloadpacket", None) in _PICKING:
        return 0
    return tensor.numel() if tensor.is_contiguous() else math.prod(extent_of(tensor).shape)


class StorageSnapshot:
    """The earliest values that were added for each element. It never holds more than one copy of the storage."""

    def __init__(self) -> None:
        self._parts: list[tuple[Extent, Tensor]] = []
        self._views: set[tuple[object, ...]] = set()  # the layouts of the parts that have no indices
        self.whole: Tensor | None = None  # every byte, once that is what it holds
        self.nbytes = 0
        self.storage_bytes = 0  # how long a storage must be to take these values back

    def add(self, storage: UntypedStorage, extent: Extent | None = None) -> None:
        """Copies some elements, or all."""
        if self.whole is not None:
            return
        if extent is not None and extent.is_view:
            if extent.layout in self._views:
                return
            self._views.add(extent.layout)
        self.storage_bytes = storage.nbytes()
        if extent is not None and not (extent.is_view and self.nbytes + extent.view_bytes >= storage.nbytes()):
            self._parts.append((extent, values := extent.read(storage)))
            self.nbytes += values.nbytes
            if self.nbytes < storage.nbytes():
                return
        whole = whole_extent(storage).read(storage)
        self.restore(whole.untyped_storage())
        self.whole, self._parts, self.nbytes = whole, [(whole_extent(storage), whole)], whole.nbytes

    def retake(self, storage: UntypedStorage) -> StorageSnapshot:
        """The present values of the same elements."""
        present = StorageSnapshot()
        for extent, _ in self._parts:
            present.add(storage, extent if self.whole is None else None)
        return present

    def restore(self, storage: UntypedStorage) -> None:
        if self.must_not_write(storage):
            return
        for extent, values in reversed(self._parts):
            extent.write(storage, values)

    def must_not_write(self, storage: UntypedStorage) -> bool:
        """Whether a storage has these values already, and may be read-only, as a file that NumPy has mapped is."""
        if storage.device.type != "cpu" or storage.resizable():
            return False
        pairs = ((extent.read(storage).contiguous(), values.contiguous()) for extent, values in self._parts)
        return all(host_bytes(now) == host_bytes(old) for now, old in pairs)

    def differs(self, storage: UntypedStorage) -> Tensor:
        """Whether the storage holds other values now, as a boolean that stays on its device."""
        pairs = ((part.view(storage) if part.is_view else part.read(storage), old) for part, old in self._parts)
        return functools.reduce(torch.logical_or, (now.ne(old).any() for now, old in pairs))
