"""The memory that a kernel allocates and frees within one call. Each formula follows the kernel's host code."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from recut.compat.operators import is_surely_contiguous, is_surely_equal
from recut.integrations import PACKED_MATMUL_OPS
from recut.ops import aten, attention
from recut.ops.attention import AttentionShape, KernelFamily
from recut.ops.call import OpCall, tensors_in
from recut.ops.declared import declaration_of
from recut.ops.facts import OpFacts
from recut.ops.schema import name_of, names

_MULTIPROCESSORS = 148  # a B200's; no card that recut has a profile for has more
_TILE = 128  # rows of a tile of queries, to which accumulators are padded
_ROW_PART = 8192  # the fewest elements in one part of a row that Inductor splits
_SORTED_IN_PLACE = 4096  # the longest row that `sort` handles within one thread block
_INDEX_PUTS = names("aten", "index_put index_put_ _index_put_impl_ _unsafe_index_put")
_SCATTERS = names("aten", "scatter scatter_")
_ROW_KERNELS = names("aten", "gather scatter_add scatter_add_ scatter_reduce scatter_reduce_ index_add index_add_")
_INDEXED = _SCATTERS | _ROW_KERNELS
_CPU_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


def scratch_bytes(call: OpCall, facts: OpFacts, is_cuda: bool, is_generated: bool = False) -> Any:
    """A call's scratch memory, which is symbolic if its sizes are. `is_generated`: Inductor writes the kernel."""
    name = name_of(call.op)
    if is_cuda and name in aten.REDUCTIONS and call.inputs and call.results:
        return _reduction(call, is_generated)
    if is_generated:
        return 0
    if declared := declaration_of(call.op).scratch_bytes:
        return declared(*call.args, **call.kwargs)
    if facts.borrows:  # its results are copied, and may have been fresh tensors after all
        return sum(map(_bytes, call.results))
    if name in PACKED_MATMUL_OPS:
        return _unpacked(call)
    if name.startswith(_CPU_ATTENTION) and (shape := attention.shape_of(call)):
        return _cpu_attention(call, shape)
    if not is_cuda and name in ("aten::convolution", "aten::convolution_backward"):  # in oneDNN's own layout
        is_forward = name == "aten::convolution"
        return _bytes(call.argument("input")) + _bytes(call.results[0] if is_forward else call.argument("grad_output"))
    if not is_cuda and name in _INDEXED:
        return _cpu_indexed(call, name)
    if not is_cuda:  # its mask is cast to a float first
        return _bytes(call.results[0]) if name == "aten::native_dropout_backward" else 0
    if name in attention.KERNELS and (shape := attention.shape_of(call)):
        return _attention(call, attention.KERNELS[name], shape)
    if name in ("aten::sort", "aten::argsort"):
        return _sort(call)
    if name in aten.GROUPED_MATMULS:  # each group's pointers and strides, and CUTLASS's descriptors
        offsets = call.argument("offs")
        return 256 * (call.inputs[0] if offsets is None else offsets).shape[0] + 512 * _MULTIPROCESSORS
    if name == "aten::multinomial":  # the probabilities as they are normalised, and their running sums
        return 3 * _bytes(call.inputs[0])
    if name in _INDEX_PUTS and call.argument("accumulate"):  # linear indices, sorted, and contiguous values
        indices, values = tensors_in(call.argument("indices")), call.argument("values")
        copy = 0 if is_surely_contiguous(values) else _bytes(values)
        return 52 * indices[0].numel() + copy if indices else 0
    if name == "aten::embedding_dense_backward":  # sorted indices, and an FP32 row for each partial sum of ten
        count, width = call.argument("indices").numel(), call.results[0].shape[-1]
        return 60 * count + 4 * width * (count // 10 + torch.sym_min(count, call.argument("num_weights")))
    return 0


def derivative_scratch_bytes(call: OpCall) -> Any:
    """The scratch memory that the backward of a forward call will take. Only attention's is known."""
    family = attention.KERNELS.get(name_of(call.op))
    if family is None or attention.is_backward(call) or not call.results[0].is_cuda:
        return 0
    return _attention_backward(call, family, shape, call.results[0]) if (shape := attention.shape_of(call)) else 0


def has_fixed_scratch(name: str) -> bool:
    """Whether a kernel's scratch memory is for its threads or its weight, so that a tile of its input needs it all."""
    return name.startswith(_CPU_ATTENTION) or name in PACKED_MATMUL_OPS


def _unpacked(call: OpCall) -> Any:
    """The weight in the dtype of the rows, and two FP32 copies of its scales if those are packed too."""
    scales = call.argument("absmax_8bit")
    return math.prod(call.args[2]) * call.results[0].itemsize + (0 if scales is None else 8 * scales.numel())


def _cpu_attention(call: OpCall, shape: AttentionShape) -> Any:
    """Each thread has a block of scores in FP32, with a copy in a narrower float, and in backward their gradients.

    For each row of the block it also has a sum, and in forward a maximum and the output so far.
    """
    queries, itemsize = shape.queries, call.results[0].itemsize
    rows = torch.sym_min(queries, 32 + 32 * torch.sym_min(1, queries // 192) + 192 * torch.sym_min(1, queries // 768))
    score_bytes = (itemsize if itemsize >= 4 else 4 + itemsize) * (2 if attention.is_backward(call) else 1)
    row_bytes = max(4, itemsize) * (1 if attention.is_backward(call) else 2 + shape.value_width)
    return torch.get_num_threads() * rows * (torch.sym_min(shape.keys, 512) * score_bytes + row_bytes)


def _cpu_indexed(call: OpCall, name: str) -> Any:
    """A narrow float's result is made in FP32 first. All but a plain scatter have another kernel for whole rows."""
    result, index = call.results[0], call.argument("index")
    has_rows = call.argument("dim") == 0 and result.dim() > 1
    if name in _ROW_KERNELS and has_rows and (index.dim() < 2 or is_surely_equal(index.stride(-1), 0)):
        return 0
    return 4 * result.numel() if result.is_floating_point() and result.itemsize == 2 else 0


def _attention(call: OpCall, family: KernelFamily, shape: AttentionShape) -> Any:
    if attention.is_backward(call):
        return _attention_backward(call, family, shape, attention.gradient(call))
    return _split_keys(call, shape) if family in (KernelFamily.FLASH, KernelFamily.SDPA_FLASH) else 0


def _attention_backward(call: OpCall, family: KernelFamily, shape: AttentionShape, gradient: Tensor) -> Any:
    rows = shape.heads * (shape.batch * _round_up(shape.queries, _TILE) + _TILE * shape.sequences)
    if family is KernelFamily.FLEX:  # a row sum for each query, and the base-2 gradient of the log-sum-exp
        return 8 * rows
    element = gradient.element_size()
    # The kernels read the gradient as (batch, sequence, heads, width), and copy one that is laid out otherwise.
    is_sdpa = family not in (KernelFamily.FLASH, KernelFamily.EFFICIENT)
    copy = 0 if is_surely_contiguous(gradient, swap=(1, 2) if is_sdpa else None) else _bytes(gradient)
    if family in (KernelFamily.EFFICIENT, KernelFamily.SDPA_EFFICIENT):
        # FP32 sums for the query's gradient and a row sum, which in FP32 passes through a product of the output's size
        product = _bytes(gradient) if element == 4 else 0
        sums = 4 * rows * _round_up(shape.width, 128)
        return sums + sums // 1024 + 4 * rows + product + copy  # each tile of the sums has a lock of 16 bytes
    # FP32 sums for the query's gradient and a row sum. cuDNN states no formula, and has the same two in its workspace.
    width = _round_up(shape.width, 32 if not isinstance(shape.width, int) or shape.width <= 128 else 64)
    is_ordered = call.argument("deterministic") or (is_sdpa and torch.are_deterministic_algorithms_enabled())
    sequences = shape.sequences if shape.is_packed else shape.batch
    copies = _divide_up(_MULTIPROCESSORS, sequences * shape.heads) if is_ordered else 1
    # Where heads share keys, the gradients of key and value are first made for each head.
    is_grouped = not is_surely_equal(shape.heads, shape.key_heads)
    keys = shape.queries if shape.is_packed else shape.batch * shape.keys
    expanded = element * keys * shape.heads * (shape.width + shape.value_width) if is_grouped else 0
    return 4 * rows * (width * copies + 1) + expanded + copy


def _split_keys(call: OpCall, shape: AttentionShape) -> Any:
    """With too few tiles to fill the device, flash attention splits the keys and keeps an FP32 result for each part."""
    sizes = [shape.batch, shape.heads, shape.queries, shape.keys, shape.width]
    if shape.is_packed or call.argument("dropout_p") or not all(isinstance(size, int) for size in sizes):
        return 0
    tiles = shape.batch * shape.heads * math.ceil(shape.queries / 64)
    key_tiles = math.ceil(shape.keys / (256 if shape.width <= 64 else 128 if shape.width <= 128 else 64))
    splits = min(128, key_tiles, math.ceil(4 * _MULTIPROCESSORS / max(tiles, 1)))
    if tiles >= 1.6 * _MULTIPROCESSORS or splits < 2:
        return 0
    return 4 * splits * shape.batch * shape.heads * shape.queries * (_round_up(shape.width, 32) + 1)


def _reduction(call: OpCall, is_generated: bool) -> Any:
    """With too few results to fill the device, a reduction first writes partial ones, in FP32 at least."""
    source, count = call.inputs[0], call.results[0].numel()
    if is_surely_equal(count, 0) or not source.dim():
        return 0
    length, element = source.numel() // torch.sym_max(count, 1), max(4, source.element_size())
    dimensions = call.argument("dim", "dims")
    dimensions = [dimensions] if isinstance(dimensions, int) else dimensions or range(source.dim())
    innermost = min(range(source.dim()), key=lambda at: not is_surely_equal(source.stride(at), 1))
    if innermost in [at % source.dim() for at in dimensions]:  # up to three statistics for each part of a row
        is_split = isinstance(count, int) and count < 2 * _MULTIPROCESSORS and not _is_at_most(length, _ROW_PART)
        return 3 * _round_up(element * count * _divide_up(length, _ROW_PART), 512) if is_split else 0
    if not is_generated:
        return _column_sums(length, count, element)
    if _is_at_most(length, 128):
        return 0
    if _is_at_most(length, 4095) or _is_at_most(source.numel(), (5 << 20) - 1):
        return element * count * _divide_up(length, 128)
    # Fused with a norm's own reduction along rows, it sums 16 to 128 rows at a time, and ATen adds those sums up.
    parts = torch.sym_min(_divide_up(length, 16), torch.sym_max(16 * _MULTIPROCESSORS, _divide_up(length, 128)))
    return element * count * parts + _column_sums(parts, count, element)


def _column_sums(rows: Any, columns: Any, element: int) -> Any:
    """ATen splits a long column among thread blocks, each of which stages 128 values for each column."""
    is_split = torch.sym_min(1, rows // 1021)  # 0 or 1, for a symbolic length too
    column_blocks = _divide_up(columns, 128)
    blocks = torch.sym_min(_divide_up(16 * _MULTIPROCESSORS, column_blocks), _divide_up(rows, 64))
    return is_split * (element * 128 * columns * torch.sym_max(blocks, _divide_up(rows, 1024)) + 512)


def _is_at_most(size: Any, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _sort(call: OpCall) -> Any:
    """A radix sort takes a second copy of the keys and of their indices, and segment numbers if there are many rows."""
    keys = call.argument("self")
    length = keys.shape[call.argument("dim") or 0] if keys.dim() else 1
    if isinstance(length, int) and length <= _SORTED_IN_PLACE:
        return 0
    return (24 + 2 * keys.element_size()) * keys.numel()


def _bytes(tensor: Tensor) -> Any:
    return tensor.element_size() * tensor.numel()


def _divide_up(size: Any, divisor: Any) -> Any:
    return (size + divisor - 1) // divisor


def _round_up(size: Any, multiple: int) -> Any:
    return _divide_up(size, multiple) * multiple


def uncompiled_scratch_bytes(call: OpCall, facts: OpFacts) -> int:
    """The scratch memory of a call on real tensors. A kernel with no formula is given room for a copy of its result."""
    tensors = [tensor for tensor in (*call.inputs, *call.results) if tensor.layout is torch.strided]
    known: int = scratch_bytes(call, facts, is_cuda=any(tensor.is_cuda for tensor in tensors))
    name, result_bytes = name_of(call.op), max(map(_bytes, call.results), default=0)
    if name in aten.RIGHT_OPERAND:  # BLAS takes a matrix or its transpose, and anything else is copied
        strided = (
            tensor
            for tensor in tensors
            if tensor.dim() > 1 and not tensor.is_contiguous() and not tensor.mT.is_contiguous()
        )
        widened = 2 * result_bytes if tensors[0].is_cpu and tensors[0].itemsize < 4 else 0
        return max(known, sum(map(_bytes, strided)) + widened)
    if torch.Tag.pointwise in getattr(call.op, "tags", ()):  # on the CPU, an operand of another dtype is cast first
        dtype = call.results[0].dtype if call.results else None
        return sum(
            dtype.itemsize * tensor.numel()
            for tensor in call.inputs
            if tensor.is_cpu and dtype and tensor.dtype != dtype
        )
    is_plain = facts.transport or name in aten.NO_SCRATCH or name in aten.ALLOCATIONS or name in aten.FILLS
    return known if is_plain else max(known, result_bytes)
