"""torchtitan's counts of tokens for each expert."""

from __future__ import annotations

from torch import nn

from recut.compat.modules import is_checkpoint_wrapper
from recut.errors import OptionError


def refuse_halved_counts(name: str, module: nn.Module) -> None:
    """recut counts each token once, yet torchtitan's optimizer hook halves the counts under its own wrapper."""
    if is_checkpoint_wrapper(module) and any("tokens_per_expert" in path for path, _ in module.named_buffers()):
        raise OptionError(
            f"{name} is in torchtitan's checkpoint wrapper, so its optimizer hook would halve token counts that "
            "recut makes once. Turn its activation checkpointing off, and give recut a policy."
        )
