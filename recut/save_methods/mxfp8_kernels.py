"""Packs a tensor as MXFP8 and unpacks it, with one scale for each block of its last dimension.

Both directions are pointwise ops and one small reduction, which Inductor fuses. docs/budgets.md gives the edge cases.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LARGEST = 448.0  # of E4M3
_BIAS = 127  # of E8M0, whose one code past 2**127 is NaN
_FIRST_WITH_E4M3 = (8, 9)  # the compute capability from which Triton has that type
# E4M3 against FP32: it has 20 fewer mantissa bits, and an exponent bias of 7 for 127.
_DROPPED_BITS, _REBIAS = 20, (127 - 7) << 3
_SUBNORMAL_STEP, _FIRST_NORMAL, _NAN, _SIGN = 2.0**-9, 0x08, 0x7F, 0x80  # the last three are codes


def pack(x: Tensor, block: int, compiled: bool = True) -> tuple[Tensor, Tensor]:
    """The data, in `x`'s shape, and the E8M0 scales as bytes. A scale is rounded up, so no finite value clips.

    If it may be `compiled` for a GPU that has no E4M3 type, the data is the same bits as bytes.
    """
    blocks = _blocks(x.float(), block)
    exponent = (blocks.abs().amax(-1, keepdim=True) / _LARGEST).log2().ceil().clamp(-_BIAS, _BIAS)
    factor = torch.where(exponent == -_BIAS, 1.0, (-exponent).exp2())  # a block below every scale becomes zeros
    data = (blocks * factor).clamp(-_LARGEST, _LARGEST).flatten(-2)
    scales = (exponent + _BIAS).nan_to_num(2 * _BIAS + 1).squeeze(-1)
    data = _encode(data) if compiled and not _has_e4m3(x.device) else data.to(torch.float8_e4m3fn)
    return data.contiguous(), scales.to(torch.uint8).contiguous()


def unpack(data: Tensor, scales: Tensor, block: int) -> Tensor:
    """The values, in FP32."""
    factor = (scales.float() - _BIAS).exp2().unsqueeze(-1)
    values = _decode(data) if data.dtype is torch.uint8 else data.float()
    return (_blocks(values, block) * factor).flatten(-2)


def _has_e4m3(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return True
    return torch.cuda.get_device_capability(device) >= _FIRST_WITH_E4M3


def _encode(x: Tensor) -> Tensor:
    """The E4M3 codes of FP32 values that are within its range, rounded to the nearest, and to even at a tie."""
    bits = x.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    half = (1 << (_DROPPED_BITS - 1)) - 1 + ((magnitude >> _DROPPED_BITS) & 1)
    normal = ((magnitude + half) >> _DROPPED_BITS) - _REBIAS
    steps = x.abs() / _SUBNORMAL_STEP
    code = torch.where(steps < _FIRST_NORMAL, steps.round().int(), normal)
    return (torch.where(x.isnan(), _NAN, code) | ((bits >> 24) & _SIGN)).to(torch.uint8)


def _decode(codes: Tensor) -> Tensor:
    """The FP32 values of E4M3 codes."""
    magnitude = codes.int() & ~_SIGN
    normal = ((magnitude + _REBIAS) << _DROPPED_BITS).view(torch.float32)
    value = torch.where(magnitude < _FIRST_NORMAL, magnitude.float() * _SUBNORMAL_STEP, normal)
    return torch.where(magnitude == _NAN, torch.nan, value) * torch.where(codes < _SIGN, 1.0, -1.0).float()


def _blocks(x: Tensor, block: int) -> Tensor:
    return torch.unflatten(x, -1, (x.shape[-1] // block, block))
