"""Chooses an attention kernel for fake CUDA tensors. PyTorch asks the driver, and with none takes the quadratic form.

The rules are those of sdp_utils.cpp and attention.cpp with cuDNN left out, whose kernels hold the same tensors as flash
attention's.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recut.ir.hardware import AMPERE

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_EFFICIENT_SHARES_KEYS = torch.__version__ >= "2.14"  # whether efficient attention is known to take grouped queries
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT = 8  # in elements: of a head for flash attention, and of a mask's rows for efficient attention


@contextlib.contextmanager
def attention_as_on(capability: tuple[int, int]) -> Iterator[None]:
    """`scaled_dot_product_attention` of CUDA tensors calls the kernel that a card of this compute capability would."""
    library = torch.library.Library("aten", "IMPL")
    cached_keys = _aten.scaled_dot_product_attention.default._dispatch_cache
    library.impl("scaled_dot_product_attention", functools.partial(_attend, capability), "AutogradCUDA")
    cached_keys.clear()
    try:
        yield
    finally:
        library._destroy()
        cached_keys.clear()


def _attend(
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands, mask = (query, key, value), attn_mask
    if mask is not None and mask.dtype is torch.bool:
        kept, hidden = (torch.scalar_tensor(fill, dtype=query.dtype, device=query.device) for fill in (0, -math.inf))
        mask = torch.where(mask, kept, hidden)
    is_dense = all(
        operand.dim() == 4 and operand.stride(-1) == 1 and operand.shape[0] == query.shape[0] for operand in operands
    )
    is_grouped = is_dense and query.shape[1] != key.shape[1]
    if is_dense and mask is None and (enable_gqa or not is_grouped) and _suits_flash(capability, operands, is_causal):
        width = query.shape[-1]
        padded = [F.pad(operand, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else operand for operand in operands]
        result = _aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return result[..., :width] if width % _ALIGNMENT else result
    if (
        is_dense
        and (not is_grouped or (enable_gqa and _EFFICIENT_SHARES_KEYS))
        and _suits_efficient(capability, operands)
    ):
        bias = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.shape[2])
        trains = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        efficient = _aten._scaled_dot_product_efficient_attention
        return efficient(*operands, bias, trains, dropout_p, is_causal, scale=scale)[0]
    unfused = _aten._scaled_dot_product_attention_math
    return unfused(*operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _suits_flash(capability: tuple[int, int], operands: tuple[Tensor, Tensor, Tensor], is_causal: bool) -> bool:
    query, key, value = operands
    if not torch.backends.cuda.flash_sdp_enabled() or capability < AMPERE or query.dtype not in _HALVES:
        return False
    has_one_width = query.shape[-1] == key.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
    return bool(has_one_width and (not is_causal or query.shape[2] == key.shape[2]))


def _suits_efficient(capability: tuple[int, int], operands: tuple[Tensor, Tensor, Tensor]) -> bool:
    dtype = operands[0].dtype
    dtypes = (torch.float32, *(_HALVES if capability >= AMPERE else [torch.float16]))
    is_aligned = all(operand.shape[-1] * dtype.itemsize % 16 == 0 for operand in operands)
    return torch.backends.cuda.mem_efficient_sdp_enabled() and dtype in dtypes and is_aligned


def _aligned(mask: Tensor) -> Tensor:
    length = mask.shape[-1]
    if isinstance(length, int) and length % _ALIGNMENT == 0:
        return mask
    return F.pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
