"""Splits dropout into a draw and a product, so that a region saves the mask alone. Inductor does so itself."""

from __future__ import annotations

import torch
from torch import Tensor

from recut.passes.layout import memory_order


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is not True or p in (0, 1):
        return NotImplemented  # type: ignore[no-any-return]
    if x.is_cpu:  # eager code draws in the order of memory, and rounds the scale to the input's dtype
        order = memory_order(torch.empty_like(x)) or range(x.dim())
        blank = torch.empty([x.shape[dim] for dim in order], dtype=torch.bool, device=x.device)
        mask = torch.ops.aten.bernoulli.p(blank, 1 - p).permute([order.index(dim) for dim in range(x.dim())])
        return x * (mask.to(x.dtype) / (1 - p)), mask
    # Only the fused kernel draws the mask that eager code gets. `None` trains too, and is not split again.
    mask = torch.ops.aten.native_dropout(torch.empty_like(x), p, None)[1]
    return x * mask * (1 / (1 - p)), mask


def _dropout_as_eager(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return _native_dropout(x, p, train) if x.is_cpu else NotImplemented


DECOMPOSITIONS = {torch.ops.aten.native_dropout.default: _native_dropout}
# For a graph that may repeat its draws, and must run the kernels of eager code.
EAGER_KERNELS = {torch.ops.aten.native_dropout.default: _dropout_as_eager}
