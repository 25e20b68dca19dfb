"""The MXFP8 save method: E4M3 data, with one power-of-two scale for every 32 values. See docs/budgets.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from recut.ir.graph import Value
from recut.ir.sizes import Size, product
from recut.save_methods.base import Layout, SaveMethod, StoreCost

if TYPE_CHECKING:
    import torch

BLOCK = 32  # values to a scale, by the MX format
_STORE_OPS, _LOAD_OPS = 12, 6  # additions' worth for each element; most of it is the conversion


class Mxfp8(SaveMethod):
    """Packs a float matrix along its last dimension, whose length must be a fixed multiple of the block's."""

    name = "mxfp8"
    description = "packed as MXFP8, which is lossy: it keeps a value to within 1 part in 16"
    is_lossy = True
    tolerance = 0.1  # packing nearly everything brings about half of it

    def accepts(self, value: Value) -> bool:
        width = value.shape[-1] if len(value.shape) > 1 else 0
        has_whole_blocks = isinstance(width, int) and width > 0 and width % BLOCK == 0
        return has_whole_blocks and value.dtype in ("float32", "bfloat16", "float16")

    def stand_in(self, value: Value) -> Value:
        return Value(f"{value.name}_packed", product(BLOCK + 1, *_blocks(value)), "float8_e4m3fn", value.shape)

    def cost(self, value: Value, is_compiled: bool) -> StoreCost:
        # Compiled, each block has an FP32 maximum and factor. Uncompiled, each element has two FP32 temporaries.
        scratch_bytes = product(8, *(_blocks(value) if is_compiled else value.shape))
        return StoreCost(product(_STORE_OPS, *value.shape), product(_LOAD_OPS, *value.shape), scratch_bytes)

    def store(self, tensor: torch.Tensor, is_compiled: bool) -> tuple[torch.Tensor, ...]:
        from recut.save_methods import mxfp8_kernels

        return mxfp8_kernels.pack(tensor, BLOCK, is_compiled)

    def load(self, parts: Sequence[torch.Tensor], like: Layout) -> torch.Tensor:
        from recut.save_methods import mxfp8_kernels

        data, scales = parts
        return like.arrange(mxfp8_kernels.unpack(data, scales, BLOCK))


def _blocks(value: Value) -> list[Size]:
    """The shape of a value's scales."""
    *rows, width = value.shape
    assert isinstance(width, int)
    return [*rows, width // BLOCK]
