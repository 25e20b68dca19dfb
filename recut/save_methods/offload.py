"""The offload save method: the tensor waits for backward in the host's memory. See docs/budgets.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from recut.ir.graph import Value
from recut.ir.sizes import product
from recut.save_methods.base import Layout, SaveMethod, StoreCost

if TYPE_CHECKING:
    import torch

# Any other dtype is taken to have one byte. If it has more, its values pass for padded, and stay on the device.
_ITEM_BYTES = {
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "complex32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "complex64", "int64", "uint64"), 8),
    "complex128": 16,
}


def _is_padded(value: Value) -> bool:
    """Whether a value's storage is more than its elements take. Inductor pads only a static shape."""
    element_bytes = product(_ITEM_BYTES.get(value.dtype, 1), *value.shape)
    return isinstance(value.bytes, int) and isinstance(element_bytes, int) and value.bytes > element_bytes


class Offload(SaveMethod):
    """Its stand-in is a ticket for some pinned memory. `host_bytes` bounds the pool that it comes from."""

    name = "offload"
    description = "offloaded to the host"
    is_lossy = False
    is_asynchronous = True

    def __init__(self, host_bytes: int = 0) -> None:
        self.host_bytes = host_bytes

    def accepts(self, value: Value) -> bool:
        # Inductor would give the operator a dense copy of a buffer that it has padded, and both would be held.
        return value.dtype != "object" and bool(value.shape) and not _is_padded(value)

    def stand_in(self, value: Value) -> Value:
        return Value(f"{value.name}_on_host", 0, "object")

    def cost(self, value: Value, is_compiled: bool) -> StoreCost:
        return StoreCost(0, 0, 0)

    def store(self, tensor: torch.Tensor, is_compiled: bool) -> tuple[torch.Tensor, ...]:
        import torch

        return (torch.ops.recut.offload.default(tensor, self.host_bytes),)

    def load(self, parts: Sequence[torch.Tensor], like: Layout) -> torch.Tensor:
        import torch

        return torch.ops.recut.reload.default(parts[0], like.dtype, like.device, like.order)  # type: ignore[no-any-return]
