"""torchao's operators."""

from __future__ import annotations

from recut.integrations.base import Integration


class Torchao(Integration):
    grouped_matmul_ops = ("torchao::emulated_blockwise_scaled_grouped_mm",)
