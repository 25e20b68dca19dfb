"""MXFP8: E4M3 data, with one power-of-two scale for every 32 values of the last dimension, which 32 must divide.

Both directions are pointwise ops and one small reduction, which Inductor fuses. docs/packing.md gives the edge cases.
"""

from __future__ import annotations

import torch
from torch import Tensor

from recut.partitioner.packing import BLOCK

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST = 448.0  # of E4M3
_BIAS = 127  # of E8M0, whose one code past 2**127 is NaN


def pack(x: Tensor) -> tuple[Tensor, Tensor]:
    """The data, in `x`'s shape, and the E8M0 scales as bytes. A scale is rounded up, so no finite value clips."""
    blocks = _blocks(x.float())
    exponent = (blocks.abs().amax(-1, keepdim=True) / _LARGEST).log2().ceil().clamp(-_BIAS, _BIAS)
    factor = torch.where(exponent == -_BIAS, 1.0, (-exponent).exp2())  # a block below every scale becomes zeros
    data = (blocks * factor).clamp(-_LARGEST, _LARGEST).flatten(-2)
    scales = (exponent + _BIAS).nan_to_num(2 * _BIAS + 1).squeeze(-1)
    return data.to(torch.float8_e4m3fn).contiguous(), scales.to(torch.uint8).contiguous()


def unpack(data: Tensor, scales: Tensor, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
    """The values, dense in memory with their dimensions in `order`, outermost first."""
    factor = (scales.float() - _BIAS).exp2().unsqueeze(-1)
    values = (_blocks(data.float()) * factor).flatten(-2).to(dtype)
    return values.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _blocks(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (x.shape[-1] // BLOCK, BLOCK))
