"""Stands in for flash-linear-attention's gated delta rule, with operators that have only sizes.

transformers' own form is a loop over chunks, whose trace grows with the sequence and holds for one length.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from recut.ops.declared import declare_op

_FUNCTION = "torch_chunk_gated_delta_rule"
_CHUNK = 64  # tokens, for each of which the kernels write a state


def has_linear_attention(model: nn.Module) -> bool:
    """Whether a transformers model's code has the gated delta rule."""
    return hasattr(sys.modules[type(model).__module__], _FUNCTION)


def fused_linear_attention(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """A context in which a transformers model calls the stand-in."""
    code = sys.modules[type(model).__module__]
    return mock.patch.object(code, _FUNCTION, _attend) if has_linear_attention(model) else contextlib.nullcontext()


def _attend(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    return _forward(query, key, value, g, beta), None


def _result(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return value.new_empty(value.shape)


def _gradients(inputs: list[Tensor], gradient: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _scratch_bytes(query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> Any:
    """Each chunk's state, and four tensors like the values."""
    return value.numel() * value.itemsize * (key.shape[-1] + 4 * _CHUNK) // _CHUNK


def _flops(query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> Any:
    """Three products with the state, and five within the chunk."""
    return 2 * value.numel() * (3 * key.shape[-1] + 5 * _CHUNK)


_forward = torch.library.custom_op("recut_fit::delta_rule", _result, mutates_args=())
_backward = torch.library.custom_op("recut_fit::delta_rule_backward", _gradients, mutates_args=())
_forward.register_fake(_result)
_backward.register_fake(_gradients)
_forward.register_autograd(
    lambda ctx, gradient: tuple(_backward(list(ctx.saved_tensors), gradient)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
declare_op(_forward, results="value", flops=_flops, scratch_bytes=_scratch_bytes)
declare_op(
    _backward,  # which computes forward's temporaries again, and a gradient for each
    results="value",
    flops=lambda inputs, _: 3 * _flops(*inputs),
    scratch_bytes=lambda inputs, _: 2 * _scratch_bytes(*inputs),
)
