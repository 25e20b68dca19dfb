"""What recut knows about PyTorch's operators: how each one runs, and how much work it does."""

from __future__ import annotations

import fnmatch
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from recut import compat
from recut.partitioner.graph import Kernel, Work


def _names(namespace: str, names: str) -> frozenset[str]:
    return frozenset(f"{namespace}::{name}" for name in names.split())


_BUILT_IN = ("aten", "prims", "inductor")
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor", "symm_mem", "cplib")
_VIEWS = _names("aten", "_unsafe_view") | _names("prims", "view_of broadcast_in_dim")
_MATMULS = _names(
    "aten", "mm addmm bmm baddbmm addbmm mv addmv dot _scaled_mm _int_mm convolution convolution_backward"
)
_FUSED = _names(
    "aten",
    "_to_copy clone copy full full_like scalar_tensor index _unsafe_index index_select gather embedding cat repeat "
    "constant_pad_nd slice_scatter select_scatter where _unsafe_masked_index rev flip lift_fresh_copy",
) | _names("prims", "convert_element_type iota fma rev inductor_lookup_seed inductor_random inductor_randint")
_STORED = _names(
    "aten",
    "sum mean amax amin max min argmax argmin any prod var var_mean index_put _unsafe_index_put scatter empty "
    "empty_strided",
) | _names("prims", "sum var prepare_softmax_online")
# Vectorised, these take about eight times an add; Philox takes about thirty times.
_WEIGHTS = dict.fromkeys(_names("aten", "exp exp2 log log1p tanh sigmoid erf sin cos silu gelu _softmax"), 8)
_WEIGHTS |= dict.fromkeys(_names("prims", "inductor_random inductor_randint"), 30)

WAIT = "_c10d_functional::wait_tensor"


def tensors(tree: Any) -> list[torch.Tensor]:
    """The fake tensors behind some nodes."""
    if isinstance(tree, fx.Node):
        tree = tree.meta.get("val")
    if isinstance(tree, tuple | list):
        return [tensor for part in tree for tensor in tensors(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


@functools.cache
def name_of(target: Any) -> str:
    """An operator's name, such as "aten::mm"."""
    return compat.op_name(target)


def is_view(target: Any) -> bool:
    """Whether an operator's result shares its first argument's storage, and nothing is written."""
    return isinstance(target, compat.OpOverload) and (target.is_view or name_of(target) in _VIEWS)


def is_built_in(target: Any) -> bool:
    """Whether an operator is one of PyTorch's own kernels."""
    return isinstance(target, compat.OpOverload) and target.namespace in _BUILT_IN


@functools.cache
def work_of(target: Any, transport: Sequence[str]) -> Work:
    """What an operator's time depends on. `transport` holds the user's globs."""
    name = name_of(target)
    namespace, _, short = name.partition("::")
    if namespace in _COLLECTIVES or any(fnmatch.fnmatchcase(name, glob.replace(".", "::", 1)) for glob in transport):
        return Work.TRANSPORT
    if "grouped_mm" in short or "grouped_gemm" in short:
        return Work.GROUPED_MATMUL
    if "attention" in short or "flash_attn" in name:
        return Work.ATTENTION
    if name in _MATMULS or (not is_built_in(target) and _formula(target)):
        return Work.MATMUL
    return Work.ELEMENTWISE if is_built_in(target) or target is operator.getitem else Work.UNKNOWN


@functools.cache
def kernel_of(target: Any) -> Kernel:
    """How Inductor runs an operator. Taking a fused op for extern only overstates memory, so that is the default."""
    name = name_of(target)
    if not is_built_in(target) or compat.inductor_calls_out(target):
        return Kernel.EXTERN
    if name in _FUSED or torch.Tag.pointwise in target.tags:
        return Kernel.FUSED
    return Kernel.STORED if name in _STORED else Kernel.EXTERN


def flop_factors(node: fx.Node, work: Work, results: Sequence[torch.Tensor], kernel: Kernel) -> list[Any]:
    """Numbers whose product is a node's arithmetic. Factors are cheaper to carry than a symbolic product."""
    name = name_of(node.target)
    if not results or work is Work.TRANSPORT:
        return [0]
    if kernel is Kernel.FUSED:
        return [_WEIGHTS.get(name, 1), *results[0].shape]
    operands = tensors(node.args)
    if name in ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"):
        return [2, *results[0].shape, operands[-1].shape[-2]]
    if work is Work.GROUPED_MATMUL and len(operands) > 1 and min(operands[0].dim(), operands[1].dim()) > 1:
        return [2, *operands[0].shape, operands[1].shape[-1]]
    if work is Work.ATTENTION and (factors := _attention_factors(node, operands)):
        return factors
    if (formula := _formula(node.target)) and work is Work.MATMUL:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda argument: argument.meta.get("val"))
        return [formula(*args, **kwargs, out_val=node.meta["val"])]
    source = operands[0] if operands and kernel is Kernel.STORED else results[0]
    return [_WEIGHTS.get(name, 1), *source.shape]


def _attention_factors(node: fx.Node, operands: Sequence[torch.Tensor]) -> list[Any]:
    """Two products forward and five backward, each of half the square when causal."""
    backward = "backward" in name_of(node.target)
    if len(operands) < 3 + backward or operands[backward].dim() != 4:
        return []
    query, key = operands[backward], operands[backward + 1]
    return [(5 if backward else 2) * (1 if compat.argument(node, "is_causal") else 2), *query.shape, key.shape[-2]]


def _formula(target: Any) -> Any:
    return compat.flop_registry.get(getattr(target, "overloadpacket", None))
