"""Splits dropout into a draw and a product, so that a region saves the mask alone. Inductor does so itself."""

from __future__ import annotations

import torch
from torch import Tensor


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is not True or p in (0, 1):
        return NotImplemented  # type: ignore[no-any-return]
    if x.is_cpu:  # eager code scales the mask, and so rounds the scale to the input's dtype
        mask = torch.ops.aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
        return x * (mask.to(x.dtype) / (1 - p)), mask
    # Only the fused kernel draws the mask that eager code gets. `None` trains too, and is not split again.
    mask = torch.ops.aten.native_dropout(torch.empty_like(x), p, None)[1]
    return x * mask * (1 / (1 - p)), mask


def _dropout_as_eager(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return _native_dropout(x, p, train) if x.is_cpu else NotImplemented


DECOMPOSITIONS = {torch.ops.aten.native_dropout.default: _native_dropout}
# For a graph that may repeat its draws, and must run the kernels of eager code.
EAGER_KERNELS = {torch.ops.aten.native_dropout.default: _dropout_as_eager}
