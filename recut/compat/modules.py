"""The insides of nn.Module, and of the wrappers that FSDP and checkpointing put around one."""

from __future__ import annotations

from types import FrameType

from torch import nn

# What nn.Module keeps in every instance. Only those in MODULE_STATE bear on what forward computes.
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
MODULE_WEIGHTS = "_parameters"
MODULE_STATE = ("_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children, with a shared one under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    """Whether a module is what PyTorch's `checkpoint_wrapper` returns."""
    return any(kind.__name__ == "CheckpointWrapper" for kind in type(module).__mro__)


def is_sharded(module: object) -> bool:
    """Whether FSDP gathers and frees a module's parameters."""
    return "_is_fsdp_managed_module" in vars(module)


def is_shard_root(module: object) -> bool:
    """Whether FSDP's hooks are on this very module."""
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)


def is_sharding_code(frame: FrameType) -> bool:
    """Whether a frame is FSDP's own, which keeps track of its state across passes itself."""
    return str(frame.f_globals.get("__name__")).startswith("torch.distributed.fsdp._")
