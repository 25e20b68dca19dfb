"""How results lie in memory: their storage, which on a GPU can be more than their elements take, and their order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recut.compat.compilers import RESHAPES_PADDED_ROWS, stride_padding
from recut.compat.nodes import sympy_expression
from recut.compat.operators import is_surely_contiguous, is_surely_equal
from recut.ir.sizes import Size, product
from recut.passes.nodes import name_of_node, tensors
from recut.passes.symbols import size_of

_SAMPLE = 1 << 20  # stands for every symbol, to tell strides apart, even of a size such as s // 256


def dense_bytes(tensor: Tensor) -> Size:
    """The bytes of a tensor's elements, whatever its strides are."""
    return product(tensor.element_size(), *map(size_of, tensor.shape))


def storage_bytes(result: Tensor, pads: bool) -> Size:
    """With `pads`, Inductor lays the result out, and on a GPU it aligns every long stride of a static shape."""
    dense = dense_bytes(result)
    is_cpu = result.device.type == "cpu"  # on a fake tensor, `is_cpu` would go through the dispatcher
    if is_cpu or not isinstance(dense, int) or not dense or not all(isinstance(n, int) for n in result.stride()):
        return dense
    threshold, alignment_bytes = stride_padding()
    alignment, extent = max(1, alignment_bytes // result.element_size()), 1
    for stride, size in sorted((stride, size) for stride, size in zip(result.stride(), result.shape, strict=True)):
        if size > 1:
            if extent < stride < extent + alignment:  # a kernel of PyTorch's has aligned this stride itself
                extent = stride
            if pads and extent > threshold:
                extent = -(-extent // alignment) * alignment
            extent *= size
    return extent * result.element_size()


def is_pointwise(node: fx.Node) -> bool:
    """Whether a node computes each element of its one result from the same element of its inputs."""
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_tagged or name_of_node(node) == "prims::convert_element_type") and len(tensors(node)) == 1


def all_contiguous_alike(nodes: Sequence[fx.Node]) -> bool:
    """Whether some nodes are contiguous tensors with equal numbers of elements. Padded ones must have like rows."""
    values = tensors(nodes)
    is_padded = any(storage_bytes(value, pads=True) != storage_bytes(value, pads=False) for value in values)
    rows = {tuple(map(size_of, value.shape[-1:] if RESHAPES_PADDED_ROWS else value.shape)) for value in values}
    if is_padded and len(rows) > 1:
        return False
    are_alike = all(is_surely_equal(value.numel(), values[0].numel()) for value in values)
    return len(values) == len(nodes) and are_alike and all(map(is_surely_contiguous, values))


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """A dense tensor's dimensions, outermost first. None if its elements leave gaps in memory or overlap."""
    if tensor.layout != torch.strided:
        return None
    return _dense_order(*(tuple(map(sympy_expression, numbers)) for numbers in (tensor.shape, tensor.stride())))


@functools.lru_cache(maxsize=1 << 12)
def _dense_order(*layout: tuple[Any, ...]) -> tuple[int, ...] | None:
    shape, strides = ([_sampled(number) for number in numbers] for numbers in layout)
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    expected = 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != expected:
            return None
        expected *= shape[dim]
    return tuple(order)


def _sampled(number: Any) -> int:
    return number if isinstance(number, int) else int(number.xreplace(dict.fromkeys(number.free_symbols, _SAMPLE)))
