"""The check by value: compares samples of a replay's tensors with forward's, and raises if they differ.

No list of the places where Python keeps state is complete, but any change that matters shows in the values. The
comparison runs on the device, and the host reads all of a backward's verdicts at once, when that backward ends.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recut.compat.autograd import after_backward, is_in_backward
from recut.compat.direct import DirectDispatch
from recut.compat.tensors import fail_if, is_capturing, running_backward
from recut.errors import ReplayError
from recut.runtime.replay.samples import SAMPLE_SIZE, Sample

# An error is the norm of a sample's difference over the norm of the sample, and a limit on it is in units of the
# epsilon of the region's coarsest float. One wrong last bit in every element is about 0.7 units.
_ROUNDING = 6
# Once one tensor differs, later ones may differ by this many times as much: a softmax multiplies a relative error by
# the size of its scores.
_GROWTH = 32
_GROSS = 0.5  # no rounding explains this much, not even that of a lossy format
# FP32 counts as coarser than it is, for long sums that cancel and, on an accelerator, for TF32.
_FINEST_ON_CPU, _FINEST = 2**-14, 2**-12
_NEGLIGIBLE = 4e-6 * math.sqrt(SAMPLE_SIZE)  # what is left when FP32 terms of about one cancel
_HUGE = 1e15  # anything larger is a mask or an overflow, and would swamp a norm
_FEW = 16  # so few numbers may all lie near zero by chance, where a relative error means nothing


class _Kind(enum.IntEnum):
    """How a sample is judged."""

    COARSE = 0  # it may be rounded heavily: an input that a hook has packed, or a tensor of one byte an element
    FLOATS = 1
    FEW_FLOATS = 2
    DISCRETE = 3


class _Pair(NamedTuple):
    kind: _Kind
    sample: Sample
    replayed: Tensor
    defined: Tensor | None
    stream: torch.Stream | None


class ValueCheck:
    """Collects what one replay computed, beside forward's samples."""

    def __init__(self, error: Callable[[str], ReplayError], is_unpadded: Tensor | None, is_lossy: bool) -> None:
        """`error` words a difference. With `is_lossy`, the replay starts from quantized results."""
        self._error, self._is_unpadded, self._is_lossy = error, is_unpadded, is_lossy
        self._pairs: dict[torch.device, list[_Pair]] = collections.defaultdict(list)

    def compare(self, sample: Sample | None, tensor: Tensor, is_packed: bool = False) -> None:
        """Adds the replay's counterpart of a sample. `is_packed`: it is an input that may have been rounded since."""
        if sample is None:
            return
        defined = None
        if sample.doubt is not None and not sample.doubt.is_cleared:
            defined = self._is_unpadded if sample.defined is None and sample.doubt.is_padding else sample.defined
            if defined is None or defined.device != sample.values.device:
                return
        if (replayed := sample.retake(tensor)) is not None and (device := replayed.device) == sample.values.device:
            stream = None if replayed.is_cpu else torch.accelerator.current_stream(device)
            kind = _Kind.COARSE if is_packed else _kind_of(sample)
            self._pairs[device].append(_Pair(kind, sample, replayed, defined, stream))

    def conclude(self, is_urgent: bool = False) -> None:
        """Raises if anything differs: at once if it `is_urgent`, and otherwise as the running backward ends."""
        verdicts = _Verdicts() if is_urgent or not is_in_backward() else _Verdicts.of_running_backward()
        while self._pairs:
            device, pairs = self._pairs.popitem()
            pairs.sort(key=lambda pair: pair.kind)
            with DirectDispatch():
                excess = _errors_over_limit(pairs, self._is_lossy)
                if is_capturing(device):
                    fail_if(excess.any(), f"recut: {self._error('it computed other values')}")
                    continue
            verdicts.add(excess, [(pair.sample.dtype, pair.sample.shape) for pair in pairs], self._error)
        if not verdicts.is_queued:
            verdicts.read()


def _kind_of(sample: Sample) -> _Kind:
    dtype = sample.dtype
    if dtype.itemsize == 1 and dtype is not torch.bool:
        return _Kind.COARSE
    if not (dtype.is_floating_point or dtype.is_complex):
        return _Kind.DISCRETE
    return _Kind.FEW_FLOATS if sample.shape.numel() < _FEW else _Kind.FLOATS


def _errors_over_limit(pairs: Sequence[_Pair], is_lossy: bool) -> Tensor:
    """For each pair, its error if that is more than a kernel that is not deterministic explains, and otherwise zero.

    The pairs are sorted by kind, and within a kind they are in the order of their computation.
    """
    values = _stacked(pairs)
    differences = torch.linalg.vector_norm(values[0] - values[1], dim=-1)
    norms = torch.linalg.vector_norm(values, dim=-1).amax(0)
    counts = collections.Counter(pair.kind for pair in pairs)
    coarse, floats, few, _ = itertools.accumulate(counts[kind] for kind in _Kind)
    dtypes = {pair.sample.dtype for pair in pairs}
    epsilons = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    epsilon = max([_FINEST_ON_CPU if values.is_cpu else _FINEST, *epsilons])

    is_noisy = differences[:floats].any()
    norms[floats:few] += is_noisy * math.sqrt(SAMPLE_SIZE)  # as if each number were about one
    errors = (differences - _NEGLIGIBLE).clamp_(min=0) / norms.clamp_(min=_NEGLIGIBLE)
    noise = torch.where(differences > 0, errors.clamp(min=epsilon), 0)
    earlier = torch.nn.functional.pad(noise, (1, -1)).cummax(0).values
    limits = (_GROWTH * earlier + (_GROSS if is_lossy else _ROUNDING * epsilon)).clamp_(max=_GROSS)
    limits[:coarse] = _GROSS
    limits[few:] = is_noisy * _GROSS  # a last bit may flip a sign or an index
    return torch.where(errors > limits, errors, 0)


def _stacked(pairs: Sequence[_Pair]) -> Tensor:
    """Forward's values and the replay's, of shape (2, pairs, SAMPLE_SIZE), with zero for each that does not count."""
    if pairs[0].stream is not None:
        current = torch.accelerator.current_stream(pairs[0].replayed.device)
        for pair in (pair for pair in pairs if pair.stream != current):  # the replay may have stopped before a join
            assert pair.stream is not None
            current.wait_stream(pair.stream)
            pair.replayed.record_stream(current)
            pair.sample.values.record_stream(current)
    values = torch.cat([*(pair.sample.values for pair in pairs), *(pair.replayed for pair in pairs)])
    values = values.view(2, len(pairs), SAMPLE_SIZE)
    counted = values.abs() < _HUGE
    if any(pair.defined is not None for pair in pairs):
        everything = counted.new_ones(SAMPLE_SIZE)
        counted &= torch.stack(
            [everything if pair.defined is None else pair.defined.expand(SAMPLE_SIZE) for pair in pairs]
        )
    return values.masked_fill_(~counted, 0)


_QUEUED: weakref.WeakValueDictionary[int, _Verdicts] = weakref.WeakValueDictionary()  # by backward


class _Verdicts:
    """The results of comparisons, which are still on their devices."""

    def __init__(self, is_queued: bool = False) -> None:
        self.is_queued = is_queued
        self._errors: dict[torch.device, list[Tensor]] = collections.defaultdict(list)
        self._subjects: dict[torch.device, list[tuple[torch.dtype, torch.Size, Callable[[str], ReplayError]]]] = {}

    @staticmethod
    def of_running_backward() -> _Verdicts:
        """Those that will be read when it ends. The engine holds them until then, even if backward fails."""
        if (verdicts := _QUEUED.get(running_backward())) is None:
            verdicts = _QUEUED[running_backward()] = _Verdicts(is_queued=True)
            # In two steps, so that the callbacks of DDP and FSDP run first and leave them ready for another step.
            after_backward(functools.partial(after_backward, verdicts.read))
        return verdicts

    def add(
        self, errors: Tensor, layouts: Sequence[tuple[torch.dtype, torch.Size]], error: Callable[[str], ReplayError]
    ) -> None:
        self._errors[errors.device].append(errors)
        self._subjects.setdefault(errors.device, []).extend((*layout, error) for layout in layouts)

    def read(self) -> None:
        """Waits for each device once, and raises for the first difference."""
        for device, parts in self._errors.items():
            with DirectDispatch():
                sizes = torch.cat(parts).tolist()
            for size, (dtype, shape, error) in zip(sizes, self._subjects[device], strict=True):
                if size:
                    raise error(f"a {dtype} tensor of shape {tuple(shape)} is off by {size:.1%}")
