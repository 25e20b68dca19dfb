"""The insides of nn.Module, and of the wrappers that FSDP and checkpointing put around one."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

from torch import nn

# What nn.Module keeps in every instance. Only those in MODULE_STATE bear on what forward computes.
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
MODULE_WEIGHTS = "_parameters"
# The attributes through which Dynamo spells a submodule, and that are no part of its path.
PATH_DETOURS = ("_modules", "_orig_mod")
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)
MODULE_STATE = ("_buffers", "_modules", *_HOOKS)
# The dicts of the hooks that every module runs.
GLOBAL_HOOKS = tuple(getattr(nn.modules.module, f"_global{name}", None) for name in _HOOKS)


def weight_tables(model: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a model's modules keep their parameters. To read these is far quicker than `parameters()`."""
    return [module._parameters for module in model.modules() if module._parameters]


def forward_hooks(module: nn.Module) -> list[object]:
    """The hooks that see a module's arguments or its result."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def children_by_name(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children, with a shared one under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    """Whether a module is what PyTorch's `checkpoint_wrapper` returns."""
    return any(kind.__name__ == "CheckpointWrapper" for kind in type(module).__mro__)


def is_fsdp_managed(module: object) -> bool:
    """Whether FSDP gathers and frees a module's parameters."""
    return "_is_fsdp_managed_module" in vars(module)


def has_fsdp_hooks(module: object) -> bool:
    """Whether FSDP's hooks are on this very module."""
    return _is_fsdp_class(type(module).__mro__)


@functools.lru_cache(maxsize=4096)
def _is_fsdp_class(bases: tuple[type, ...]) -> bool:
    return any(base.__module__.startswith("torch.distributed.fsdp") for base in bases)


def is_fsdp_code(frame: FrameType) -> bool:
    """Whether a frame is FSDP's own, which keeps track of its state across passes itself."""
    return str(frame.f_globals.get("__name__")).startswith("torch.distributed.fsdp._")


def is_framework_state(value: object) -> bool:
    """Whether an object is a process group, a device mesh, or one of FSDP's or Dynamo's own records."""
    return type(value).__module__.startswith(("torch.distributed.", "torch._dynamo."))
