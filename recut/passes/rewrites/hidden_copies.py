"""Decompositions for a graph that runs operator by operator, where a kernel would allocate more than its fake one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recut.compat.nodes import sympy_expression
from recut.compat.operators import is_surely_contiguous
from recut.passes.layout import memory_order


def _constant_pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    """The fake result is contiguous, but with nothing to pad a real one keeps its strides, and each view is a copy."""
    if all(isinstance(amount, int) for amount in pad) or is_surely_contiguous(x):
        return NotImplemented  # type: ignore[no-any-return]
    return torch.constant_pad_nd(x.clone(memory_format=torch.contiguous_format), pad, value)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A write to part of a tensor is traced as this, and then a scatter. The kernel would copy all of that tensor."""
    own_bytes = math.prod(map(sympy_expression, target.shape)) * target.itemsize
    if not isinstance(source, Tensor) or sympy_expression(target.untyped_storage().nbytes()) == own_bytes:
        return NotImplemented  # type: ignore[no-any-return]
    order = memory_order(torch.empty_like(target)) or range(target.dim())  # which the views back to its base rely on
    like = {"dtype": target.dtype, "device": target.device, "memory_format": torch.contiguous_format}
    copy: Tensor = torch.ops.aten._to_copy(
        source.expand(target.shape).permute(list(order)), non_blocking=non_blocking, **like
    )
    return copy.permute([order.index(dim) for dim in range(target.dim())])


WITHOUT_HIDDEN_COPIES = {torch.ops.aten.constant_pad_nd.default: _constant_pad, torch.ops.aten.copy.default: _copy}
