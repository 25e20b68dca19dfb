"""flash-attn's kernels, versions 2 and 3."""

from __future__ import annotations

from recut.integrations.base import Integration


class FlashAttn(Integration):
    flash_attention_ops = (
        "flash_attn::_flash_attn_forward",
        "flash_attn::_flash_attn_varlen_forward",
        "flash_attn_3::_flash_attn_forward",
    )
