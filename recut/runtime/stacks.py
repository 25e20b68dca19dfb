"""Refuses a training stack's own recompute where it would repeat recut's, or spoil a metric. None is imported."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from recut import compat
from recut.errors import OptionError

Named = tuple[tuple[str, nn.Module], ...]

_SWITCH = "gradient_checkpointing"


def checkpointing_layers(model: nn.Module) -> Named:
    """The modules that have transformers' switch, deepest first."""
    found = ((path, it) for path, it in model.named_modules() if hasattr(type(it), _SWITCH) or _SWITCH in vars(it))
    return tuple(sorted(((path or type(it).__name__, it) for path, it in found), key=lambda it: -it[0].count(".")))


def refuse_own_checkpointing(layers: Iterable[tuple[str, nn.Module]]) -> None:
    """transformers' Trainer turns its own recompute on late, so this is asked at every call."""
    for name, module in layers:
        if getattr(module, _SWITCH, False) is True and module.training:
            raise OptionError(
                f"{name} has its own gradient checkpointing on, and would be recomputed twice. Call "
                "model.gradient_checkpointing_disable(), or give the Trainer gradient_checkpointing=False."
            )


def refuse_wrapped_modules(model: nn.Module) -> None:
    """PyTorch's checkpoint_wrapper would replay around our wrappers, and repeat the effects inside them."""
    for path, module in model.named_modules():
        if compat.is_checkpoint_wrapper(module):
            raise OptionError(
                f"{path} is in PyTorch's checkpoint_wrapper, and would be recomputed twice. "
                "Turn the stack's own activation checkpointing off, then call recut.apply."
            )


def refuse_halved_counts(model: nn.Module) -> None:
    """A graph counts each token once, yet torchtitan's optimizer hook halves the counts under its own wrapper."""
    for path, module in model.named_modules():
        if compat.is_checkpoint_wrapper(module) and any("tokens_per_expert" in it for it, _ in module.named_buffers()):
            raise OptionError(
                f"{path or 'this block'} is in torchtitan's checkpoint wrapper, so its optimizer hook would halve "
                "token counts that recut makes once. Turn its activation checkpointing off, and give recut a policy."
            )
