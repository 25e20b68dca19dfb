"""The bytes of a result's storage, which on a GPU can be more than its elements take."""

from __future__ import annotations

from torch import Tensor

from recut import compat
from recut.partitioner.sizes import Size, product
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
