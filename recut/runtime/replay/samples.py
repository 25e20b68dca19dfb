"""Takes a few hundred of a tensor's elements, in one kernel and with no read by the host."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from recut.compat.direct import call_directly
from recut.compat.tensors import PLAIN_TYPES, is_being_traced, is_readable, local_tensors
from recut.runtime.replay.uninitialised import Gaps
from recut.runtime.snapshot.storage import INTEGERS

_AXES = 8
SAMPLE_SIZE: int = 2**_AXES
_CUBE = (2,) * _AXES
# Any other type, such as a pair of FP4 numbers, is read as integers.
_NUMBERS = frozenset(
    {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2}
    | {torch.complex128, torch.complex64, torch.bool, torch.int8, *INTEGERS.values()}
)
# Each sample starts at another element, so together they cover more rows and columns than one does.
_PHASES = itertools.count()


class Source(NamedTuple):
    """The tensor that a sample is from."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_input: bool  # it is a region's input, which a hook or an earlier replay may have rounded since

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {tuple(self.shape)}"


@dataclass(slots=True, eq=False)
class Sample:
    """Some elements of a tensor. They are chosen by index, so the tensor's strides do not matter."""

    values: Tensor
    source: Source
    phase: int
    gaps: Gaps = ()  # where the tensor may hold uninitialised memory
    defined: Tensor | None = None  # which of the values count despite that, as booleans

    @staticmethod
    def of(data: Tensor, is_input: bool = False) -> Sample:
        """From a tensor that `data_of` has given."""
        phase, source = next(_PHASES), Source(data.shape, data.dtype, data.device, data.requires_grad, is_input)
        values = data.new_empty(_CUBE) if is_being_traced(data) else call_directly(_take, data, source, phase)
        return Sample(values, source, phase)

    def retake(self, data: Tensor) -> Tensor | None:
        """The same elements of another tensor, if it is like the first."""
        is_like = (data.shape, data.dtype, data.device) == self.source[:3]
        return call_directly(_take, data, self.source, self.phase) if is_like else None

    def keep_rows(self, rows: Tensor) -> None:
        """Lets the values of some rows of a matrix count, whatever its gaps. `rows` has a boolean for each."""
        source = self.source._replace(dtype=rows.dtype)
        self.defined = call_directly(lambda: _take(rows[:, None].expand(source.shape), source, self.phase))


def data_of(tensor: Tensor) -> Tensor | None:
    """The plain tensor that a sample is taken from. A subclass lists its data first, before any scales or offsets."""
    data = tensor if type(tensor) in PLAIN_TYPES else next(iter(local_tensors(tensor)), None)
    return data if data is not None and is_readable(data) else None


def _take(data: Tensor, source: Source, phase: int) -> Tensor:
    strides, slack = _lattice(source.shape, data.stride())
    offset = data.storage_offset()
    for count, stride in slack:
        offset += phase % count * stride
    if source.dtype not in _NUMBERS:
        data = data.view(INTEGERS[data.itemsize])
    if data.is_conj() or data.is_neg():  # any other operator would be given a compact copy, with other strides
        return data.as_strided(_CUBE, strides, offset).clone(memory_format=torch.contiguous_format)
    return torch.as_strided_copy(data, _CUBE, strides, offset)


@functools.lru_cache(maxsize=4096)
def _lattice(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], list[tuple[int, int]]]:
    """The strides of a 2 x 2 x ... view that spreads over a tensor, and how far it may shift along each dimension.

    Each axis of the view halves what is left of one dimension. The leading dimensions take the first axes, and the last
    dimension takes the last ones. So the view meets every row of a tensor with up to 256 rows, and likewise every
    column, and it covers a tensor that needs no more than eight halvings.
    """
    view, slack, axes = [0] * _AXES, [], list(range(_AXES))
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True), start=1):
        if dim == len(shape):
            count = min(_AXES, (size - 1).bit_length())
            first = _AXES - count if count < _AXES else _AXES // 2  # or a square would give only its diagonal
            axes = [(first + step) % _AXES for step in range(count)]
        while size > 1 and axes:
            view[axes.pop(0)] += size // 2 * stride
            size -= size // 2
        if size > 1:
            slack.append((size, stride))
    return view, slack
