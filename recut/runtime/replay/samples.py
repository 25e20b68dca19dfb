"""Takes a few hundred of a tensor's elements, in one kernel and with no read by the host."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from recut.compat.direct import DirectDispatch
from recut.compat.tensors import is_readable, local_tensors
from recut.runtime.replay.uninitialised import Doubt

_AXES = 8
SAMPLE_SIZE = 2**_AXES
SAMPLE_BYTES = 4 * SAMPLE_SIZE
_CUBE = (2,) * _AXES
# Each sample starts at another element, so together they cover more rows and columns than one does.
_PHASES = itertools.count()


@dataclass(slots=True, eq=False)
class Sample:
    """Some elements of a tensor as FP32. They are chosen by index, so the tensor's strides do not matter."""

    values: Tensor
    shape: torch.Size
    dtype: torch.dtype
    phase: int
    doubt: Doubt | None = None  # why the tensor may hold uninitialised memory
    defined: Tensor | None = None  # which of the values count despite that, as booleans

    @staticmethod
    def of(tensor: Tensor) -> Sample | None:
        """None if the tensor has no values that can be read."""
        if (data := data_of(tensor)) is None:
            return None
        phase = next(_PHASES)
        return Sample(_take(data, phase), data.shape, data.dtype, phase)

    def retake(self, tensor: Tensor) -> Tensor | None:
        """The same elements of another tensor, if it has this shape."""
        data = data_of(tensor)
        return _take(data, self.phase) if data is not None and data.shape == self.shape else None

    def keep_rows(self, rows: Tensor) -> None:
        """Lets the values of some rows of a matrix count, whatever its doubt. `rows` has a boolean for each."""
        with DirectDispatch():
            self.defined = _take(rows[:, None].expand(self.shape), self.phase).bool()


def data_of(tensor: Tensor) -> Tensor | None:
    """The plain tensor that a sample is taken from. A subclass lists its data first, before any scales or offsets."""
    parts = local_tensors(tensor)
    return parts[0] if parts and is_readable(parts[0]) else None


def _take(tensor: Tensor, phase: int) -> Tensor:
    with DirectDispatch():
        strides, slack = _lattice(tensor.shape, tensor.stride())
        offset = tensor.storage_offset() + sum([phase % count * stride for count, stride in slack])
        picked = tensor.as_strided(_CUBE, strides, offset)
        if picked.is_complex():
            picked = picked.real + picked.imag
        elif picked.itemsize == 1 and picked.dtype not in _CONVERTIBLE:
            picked = picked.view(torch.uint8)
        return picked.to(torch.float32, copy=True, memory_format=torch.contiguous_format).view(-1)


# Any other type of one byte, such as a pair of FP4 numbers, has no cast to FP32.
_CONVERTIBLE = frozenset({torch.bool, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2})


@functools.lru_cache(maxsize=4096)
def _lattice(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], list[tuple[int, int]]]:
    """The strides of a 2 x 2 x ... view that spreads over a tensor, and how far it may shift along each dimension.

    Each axis of the view halves what is left of one dimension. The leading dimensions take the axes from the first on,
    and the last dimension takes them from the other end. So the view meets every row of a tensor with up to 256 rows,
    and likewise every column, and it covers a tensor that needs no more than eight halvings.
    """
    view, slack = [0] * _AXES, []
    row_axes, column_axes = iter(range(_AXES)), reversed(range(_AXES))
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True), start=1):
        while size > 1 and (axis := next(column_axes if dim == len(shape) else row_axes, None)) is not None:
            view[axis] += size // 2 * stride
            size -= size // 2
        if size > 1:
            slack.append((size, stride))
    return view, slack
