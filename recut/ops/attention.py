"""Attention kernels: the order of each one's dimensions, and the share of the scores that a call computes."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch

from recut.compat.nodes import size_hint
from recut.compat.operators import on_real_tensors
from recut.integrations import FLASH_ATTENTION_OPS
from recut.ops.call import OpCall, tensors_in
from recut.ops.schema import argument_names, is_built_in, name_of, names


class KernelFamily(enum.Enum):
    """Kernels that share a layout and a use of scratch memory."""

    SDPA_FLASH = enum.auto()
    SDPA_EFFICIENT = enum.auto()
    SDPA_OTHER = enum.auto()
    FLASH = enum.auto()
    EFFICIENT = enum.auto()
    FLEX = enum.auto()


def _both_passes(family: KernelFamily, forward: str) -> dict[str, KernelFamily]:
    backward = forward.removesuffix("_forward") + "_backward"
    return {forward: family, backward: family}


KERNELS = {
    **_both_passes(KernelFamily.SDPA_FLASH, "aten::_scaled_dot_product_flash_attention"),
    **_both_passes(KernelFamily.SDPA_EFFICIENT, "aten::_scaled_dot_product_efficient_attention"),
    **_both_passes(KernelFamily.SDPA_OTHER, "aten::_scaled_dot_product_cudnn_attention"),
    **_both_passes(KernelFamily.SDPA_OTHER, "aten::_scaled_dot_product_flash_attention_for_cpu"),
    **_both_passes(KernelFamily.SDPA_OTHER, "aten::_scaled_dot_product_fused_attention_overrideable"),
    **_both_passes(KernelFamily.SDPA_OTHER, "aten::_cudnn_attention_forward"),
    **_both_passes(KernelFamily.EFFICIENT, "aten::_efficient_attention_forward"),
    **_both_passes(KernelFamily.FLASH, "aten::_flash_attention_forward"),
    **_both_passes(KernelFamily.FLASH, "torch_attn::_varlen_attn"),
    **{
        name: KernelFamily.FLASH
        for forward in FLASH_ATTENTION_OPS
        for name in _both_passes(KernelFamily.FLASH, forward)
    },
    **_both_passes(KernelFamily.FLEX, "higher_order::flex_attention"),
    **dict.fromkeys(
        names("aten", "scaled_dot_product_attention _scaled_dot_product_attention_math"), KernelFamily.SDPA_OTHER
    ),
}
_BACKWARD = frozenset(name for name in KERNELS if name.endswith("_backward"))
SEQUENCE_FIRST = (KernelFamily.FLASH, KernelFamily.EFFICIENT)
_OPERANDS = (("query", "key", "value"), ("q", "k", "v"))
_GRADIENTS = ("grad_out", "grad_out_", "grad_output", "dout")
_SAMPLES = 64  # positions along each side of the square at which a flex mask is sampled


class AttentionShape(NamedTuple):
    """The sizes of one call, which may be symbolic. With packed sequences, `batch` is 1 and `queries` counts all."""

    batch: Any
    heads: Any
    queries: Any
    keys: Any  # the most that one query is compared with
    width: Any
    value_width: Any
    key_heads: Any
    sequences: Any  # how many are packed together, or 0

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.sequences, int) or self.sequences > 0


def is_attention(op: Any) -> bool:
    """Whether an operator is a listed kernel, or a custom one whose schema takes a query, a key and a value."""
    return name_of(op) in KERNELS or (not is_built_in(op) and _operand_names(op) is not None)


def is_backward(call: OpCall) -> bool:
    """Whether a call computes attention's gradients."""
    return name_of(call.op) in _BACKWARD or call.argument(*_GRADIENTS) is not None


def gradient(call: OpCall) -> Any:
    """The gradient of attention's output, in a backward call."""
    return call.argument(*_GRADIENTS)


def _operand_names(op: Any) -> tuple[str, ...] | None:
    return next((operands for operands in _OPERANDS if set(operands).issubset(argument_names(op))), None)


def shape_of(call: OpCall) -> AttentionShape | None:
    """The sizes of a call, or None if its operands are in no layout that is known."""
    named, family = _operand_names(call.op), KERNELS.get(name_of(call.op))
    operands = tensors_in([call.arguments[name] for name in named] if named else call.args[:3])
    if len(operands) != 3 or len({operand.dim() for operand in operands}) != 1:
        return None
    query, key, value = (operand.shape for operand in operands)
    offsets = call.argument("cum_seq_q", "cu_seq_q", "cu_seqlens_q")
    if len(query) == 3 and isinstance(offsets, torch.Tensor):  # (tokens, heads, width)
        longest = call.argument("max_k", "max_seqlen_k")
        keys = longest if isinstance(longest, int | torch.SymInt) else key[0]
        return AttentionShape(1, query[1], query[0], keys, query[2], value[2], key[1], offsets.shape[0] - 1)
    if len(query) != 4:
        return None
    # A kernel that is not listed is taken to have more tokens than heads.
    sequence_first = family in SEQUENCE_FIRST if family else _is_surely_less(query[2], query[1])
    heads, tokens = (2, 1) if sequence_first else (1, 2)
    return AttentionShape(query[0], query[heads], query[tokens], key[tokens], query[3], value[3], key[heads], 0)


def _is_surely_less(size: Any, other: Any) -> bool:
    return isinstance(size, int) and (not isinstance(other, int) or size < other)


def flop_factors(call: OpCall, ignores_mask: bool = False) -> list[Any] | None:
    """Numbers whose product is a call's FLOPs: two products forward and five backward, over the scores it computes.

    With no mask this is PyTorch's formula. That one ignores masks, for packed sequences it reads the device, and in
    2.11 it raises an error where heads share keys.
    """
    if (shape := shape_of(call)) is None:
        return None
    widths = 3 * shape.width + 2 * shape.value_width if is_backward(call) else shape.width + shape.value_width
    twice_the_keys = 2 * shape.keys if ignores_mask else _twice_the_keys(call, shape)
    return [shape.batch, shape.heads, shape.queries, widths, twice_the_keys]


def _twice_the_keys(call: OpCall, shape: AttentionShape) -> Any:
    """Twice the keys that the average query is compared with."""
    if KERNELS.get(name_of(call.op)) is KernelFamily.FLEX:
        return 2 * shape.keys * _flex_samples_kept(call, shape) // _SAMPLES**2
    is_causal = bool(call.argument("is_causal", "causal", "custom_mask_type"))
    twice = shape.keys if is_causal else 2 * shape.keys
    window = call.argument("window_size_left", "window_size")
    is_pair = isinstance(window, list | tuple) and len(window) == 2
    left, right = window if is_pair else (window, call.argument("window_size_right"))
    right = 0 if is_causal else right
    if isinstance(left, int) and isinstance(right, int) and min(left, right) >= 0:
        return torch.sym_min(twice, 2 * (left + right + 1))
    return twice


def _flex_samples_kept(call: OpCall, shape: AttentionShape) -> int:
    """How many points of a grid over the scores a flex attention mask keeps.

    A tensor that the mask reads, such as document numbers, has no values yet. All zeros and all ones are tried in its
    place, and the denser mask is taken.
    """
    block_mask, captured = call.args[9 if is_backward(call) else 4], call.args[-1]
    sizes = [size if isinstance(size, int) else size_hint(size) for size in (shape.queries, shape.keys)]
    if None in sizes or not all(isinstance(tensor, torch.Tensor) for tensor in captured):
        return _SAMPLES**2
    with on_real_tensors():
        rows, columns = ((torch.arange(_SAMPLES) * 2 + 1) * (size or 0) // (2 * _SAMPLES) for size in sizes)
        first, counts = torch.zeros((), dtype=torch.long), []
        for fill in (0, 1):
            shapes = [[n if isinstance(n, int) else size_hint(n) or 1 for n in tensor.shape] for tensor in captured]
            filled = [
                torch.full((), fill, dtype=x.dtype).expand(size) for x, size in zip(captured, shapes, strict=True)
            ]
            try:
                kept = block_mask[-1](first, first, rows[:, None], columns[None, :], *filled)
                counts.append(int(kept.expand(_SAMPLES, _SAMPLES).sum()))
            except (RuntimeError, IndexError, TypeError):  # it works only on single positions, or only on its device
                return _SAMPLES**2
    return max(counts) or _SAMPLES**2
