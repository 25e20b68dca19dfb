"""Hugging Face transformers: its grouped matmul, and its own gradient checkpointing."""

from __future__ import annotations

from torch import nn

from recut.errors import OptionError
from recut.integrations.base import Integration

_SWITCH = "gradient_checkpointing"


class Transformers(Integration):
    grouped_matmul_ops = ("transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")

    def has_checkpointing_switch(self, module: nn.Module) -> bool:
        """The Trainer turns it on when training begins."""
        return hasattr(type(module), _SWITCH) or _SWITCH in vars(module)

    def refuse_checkpointing(self, name: str, module: nn.Module) -> None:
        if getattr(module, _SWITCH, False) is True and module.training:
            raise OptionError(
                f"{name} has its own gradient checkpointing on, and would be recomputed twice. Call "
                "model.gradient_checkpointing_disable(), or turn the Trainer's "
                "gradient_checkpointing or activation_checkpointing off."
            )
