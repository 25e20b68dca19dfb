"""Gives a padding by a symbolic amount the layout that it was traced with.

Its fake result is contiguous, but a real one with nothing to pad keeps its input's strides. Each later view would then
need a copy that no plan counts.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from recut.compat.operators import is_surely_contiguous


def _constant_pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    if all(isinstance(amount, int) for amount in pad) or is_surely_contiguous(x):
        return NotImplemented  # type: ignore[no-any-return]
    return torch.constant_pad_nd(x.clone(memory_format=torch.contiguous_format), pad, value)


CONTIGUOUS_PADDING = {torch.ops.aten.constant_pad_nd.default: _constant_pad}
