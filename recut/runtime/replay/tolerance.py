"""Tells a change in a replay's values from the rounding of kernels that are not deterministic.

An *error* is the norm of a sample's difference over the norm of the sample. Its limit is in units of the epsilon of the
region's coarsest float, of which one wrong last bit in every element is about 0.7. Nothing here is read by the host.
"""

from __future__ import annotations

import collections
import enum
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recut.runtime.replay.samples import SAMPLE_SIZE, Source

_ROUNDING = 4  # the limit for the first tensor that differs at all
# Later ones may differ by this many times as much: a softmax multiplies a relative error by the size of its scores, and
# a norm by the ratio of its input's mean to its spread.
_GROWTH = 32
_GROSS = 0.5  # no rounding explains this much, not even that of a lossy format
# FP32 counts as coarser than it is, for long sums that cancel and, on an accelerator, for TF32.
_FINEST_ON_CPU, _FINEST = 2**-14, 2**-12
_UNIT_NORM = math.sqrt(SAMPLE_SIZE)  # that of a sample of ones
_CANCELLED = 4e-6  # what is left when FP32 terms cancel, as a share of one, or of the region's largest tensor if less
_HUGE = 1e15  # anything larger is a mask or an overflow, and would swamp a norm
_BULK = SAMPLE_SIZE * 15 // 16  # the elements that are not outliers
_FEW = 16  # so few numbers may all lie near zero by chance, so their errors are measured against one


class Kind(enum.IntEnum):
    """How a sample is judged."""

    INPUT = 0  # not at all: it only shows how much rounding the replay starts from
    BYTES = 1  # its elements have one byte each, and so are rounded heavily
    FLOATS = 2
    FEW_ACTIVATIONS = 3
    FEW_CONSTANTS = 4  # or statistics, which need no gradient either
    DISCRETE = 5


def kind_of(source: Source) -> Kind:
    """How the samples of a tensor are judged."""
    dtype = source.dtype
    if source.is_input:
        return Kind.INPUT
    if dtype.itemsize == 1 and dtype is not torch.bool:
        return Kind.BYTES
    if not (dtype.is_floating_point or dtype.is_complex):
        return Kind.DISCRETE
    if source.shape.numel() >= _FEW:
        return Kind.FLOATS
    return Kind.FEW_ACTIVATIONS if source.requires_grad else Kind.FEW_CONSTANTS


def _epsilon_of(sources: Sequence[Source]) -> float:
    dtypes = {source.dtype for source in sources}
    floats = (torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
    return max([_FINEST_ON_CPU if all(source.device.type == "cpu" for source in sources) else _FINEST, *floats])


def errors_over_limit(values: Tensor, counted: Tensor, sources: Sequence[Source], is_lossy: bool) -> Tensor:
    """For each sample, its error if rounding does not explain that, and otherwise zero.

    `values` holds forward's and the replay's, with shape (2, samples, SAMPLE_SIZE), and only the `counted` elements
    matter. The samples are sorted by kind, and within a kind they are in the order of their computation. With
    `is_lossy`, the replay started from quantized results.
    """
    values = torch.where(counted & (values.abs() < _HUGE), values, 0)
    counts, epsilon = collections.Counter(map(kind_of, sources)), _epsilon_of(sources)
    inputs, coarse, floats, activations, few, _ = itertools.accumulate(counts[kind] for kind in Kind)

    # Two errors for each sample: that of its bulk, without the largest differences, and that of all of it.
    squares = (values[0] - values[1]).square()
    bulk = squares.topk(_BULK, largest=False, sorted=False).values
    differences = torch.stack([bulk.sum(-1), squares.sum(-1)], dim=1).sqrt()
    is_noisy = differences[:floats].any()
    norms = torch.linalg.vector_norm(values, dim=-1).amax(0).clamp(min=torch.finfo(values.dtype).tiny)
    negligible = _CANCELLED * norms[: max(1, few)].amax().clamp(max=_UNIT_NORM)
    norms[floats:activations] += _UNIT_NORM
    norms[activations:few] += is_noisy * _UNIT_NORM
    errors = (differences - negligible).clamp(min=0) / norms[:, None]

    # Each error may grow from any before it. So where the bulk is noisy, a few outliers are noise too.
    noise = (errors.clamp(min=epsilon) * (differences > 0)).view(-1)
    earlier = torch.nn.functional.pad(noise, (1, -1)).cummax(0).values.view(-1, 2)
    limits = (_GROWTH * earlier + (_GROSS if is_lossy else _ROUNDING * epsilon)).clamp(max=_GROSS)
    limits[:inputs].fill_(math.inf)
    limits[inputs:coarse].fill_(_GROSS)
    limits[few:].zero_()
    limits[few:, 1].masked_fill_(is_noisy, math.inf)  # a last bit may flip a few signs or indices
    return torch.where((errors > limits).any(-1), errors[:, 1], 0)
