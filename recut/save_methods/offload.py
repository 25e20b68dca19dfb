"""The offload save method: the tensor waits for backward in the host's memory. See docs/offload.md."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from recut.ir.graph import Value
from recut.ir.sizes import product
from recut.save_methods.base import Layout, SaveMethod, StoreCost

if TYPE_CHECKING:
    import torch


class Offload(SaveMethod):
    """Its stand-in is a ticket for some pinned memory. `host_bytes` bounds the pool that it comes from."""

    name = "offload"
    description = "offloaded to the host"
    is_lossy = False
    is_asynchronous = True

    def __init__(self, host_bytes: int = 0) -> None:
        self.host_bytes = host_bytes

    def accepts(self, value: Value) -> bool:
        if value.dtype == "object" or not value.shape:
            return False
        # Inductor would give the operator a dense copy of a buffer that it has padded, and both would be held.
        count, bits = product(*value.shape), re.search(r"\d+", value.dtype)
        dense_bytes = product(count, max(1, int(bits[0]) // 8) if bits else 1)
        return not (isinstance(value.bytes, int) and isinstance(dense_bytes, int) and value.bytes > dense_bytes)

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
