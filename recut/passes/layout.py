"""How results lie in memory: their storage, which on a GPU can be more than their elements take, and their order."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from recut import compat
from recut.partitioner.sizes import Size, product
from recut.passes.nodes import name_of_node
from recut.passes.symbols import size_of


def storage_bytes(result: Tensor, pads: bool) -> Size:
    """With `pads`, Inductor lays the result out, and on a GPU it aligns every long stride of a static shape."""
    dense = product(result.element_size(), *map(size_of, result.shape))
    if result.is_cpu or not isinstance(dense, int) or not dense or not all(isinstance(n, int) for n in result.stride()):
        return dense
    threshold, alignment_bytes = compat.stride_padding()
    alignment, extent = max(1, alignment_bytes // result.element_size()), 1
    for stride, size in sorted((stride, size) for stride, size in zip(result.stride(), result.shape, strict=True)):
        if size > 1:
            if extent < stride < extent + alignment:  # a kernel of PyTorch's has aligned this stride itself
                extent = stride
            if pads and extent > threshold:
                extent = -(-extent // alignment) * alignment
            extent *= size
    return extent * result.element_size()


def aligned_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs that a fused node reads only at the offset that it writes."""
    result = node.meta.get("val")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not (is_pointwise or name_of_node(node) == "prims::convert_element_type") or not _is_dense(result, result):
        return []
    return [source for source in node.all_input_nodes if _is_dense(source.meta.get("val"), result)]


def _is_dense(value: object, like: object) -> bool:
    """Whether a value is contiguous, with as many elements as another tensor."""
    if not isinstance(value, Tensor) or not isinstance(like, Tensor):
        return False
    return compat.is_surely_contiguous(value) and compat.is_surely_equal(value.numel(), like.numel())
