"""How Inductor runs an operator, and how much arithmetic a call of it does."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from recut.compat.nodes import is_inductor_fallback
from recut.integrations import PACKED_MATMUL_OPS
from recut.ir.graph import PRODUCTS, Kernel, Work
from recut.ops import aten, attention
from recut.ops.call import OpCall, tensors_in
from recut.ops.declared import declaration_of
from recut.ops.facts import registered_formula
from recut.ops.schema import is_built_in, name_of


@functools.cache
def kernel_of(op: Any, is_cuda: bool) -> Kernel:
    """How Inductor runs an operator. Taking a fused op for extern only overstates memory, so that is the default."""
    name = name_of(op)
    if is_cuda and name in aten.SCANS:
        return Kernel.REALIZED
    if not is_built_in(op) or is_inductor_fallback(op):
        return Kernel.EXTERN
    if name in aten.FUSED or torch.Tag.pointwise in op.tags:
        return Kernel.FUSED
    return Kernel.REALIZED if name in aten.REALIZED else Kernel.EXTERN


def flop_factors(call: OpCall, work: Work) -> list[Any]:
    """Numbers whose product is a call's arithmetic. Factors are cheaper to carry than a symbolic product."""
    name = name_of(call.op)
    if declared := declaration_of(call.op).flops:
        return [declared(*call.args, **call.kwargs)]
    if not call.results or work is Work.TRANSPORT:
        return [0]
    if work in PRODUCTS and (factors := _product_factors(call, work)):
        return factors
    reduces = name in aten.REALIZED and call.inputs
    return [aten.ELEMENT_COSTS.get(name, 1), *(call.inputs[0] if reduces else call.results[0]).shape]


def _product_factors(call: OpCall, work: Work) -> list[Any] | None:
    name, operands = name_of(call.op), tensors_in(call.args)
    if name in aten.RIGHT_OPERAND:
        return [2, *call.results[0].shape, operands[aten.RIGHT_OPERAND[name]].shape[-2]]
    if name in PACKED_MATMUL_OPS:
        return [2, *call.results[0].shape, operands[0].shape[-1]]
    if (formula := registered_formula(call.op)) and not _has_finer_formula(name):
        return [formula(*call.args, **call.kwargs, out_val=call.returned)]
    if work is Work.ATTENTION:
        return attention.flop_factors(call)
    if work is Work.GROUPED_MATMUL and len(operands) > 1 and min(operands[0].dim(), operands[1].dim()) > 1:
        return [2, *operands[0].shape, operands[1].shape[-1]]
    return None


def _has_finer_formula(name: str) -> bool:
    """Whether this is one of PyTorch's attention kernels, whose registered formulas ignore every mask."""
    return name in attention.KERNELS and name.startswith(("aten::", "torch_attn::"))


def device_name(tensors: Iterable[torch.Tensor]) -> str:
    """The name of the first accelerator that holds any of some tensors, or "cpu". It chooses a hardware profile."""
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
    return torch.cuda.get_device_name(device) if device.type == "cuda" and torch.cuda.is_available() else device.type
