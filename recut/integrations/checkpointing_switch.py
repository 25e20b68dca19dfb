"""The gradient checkpointing of transformers and diffusers, which TRL and PEFT turn on through them.

Both set a flag on modules, with a function through which those call what is to be checkpointed. recut replaces the
function, and clears the flag except above the marked layers. There it stays, so that the library still sees its switch
as on and turns its cache off. PyTorch's `checkpoint_wrapper`, which Accelerate adds, has such a function too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from recut.compat.modules import is_checkpoint_wrapper
from recut.errors import OptionError
from recut.integrations.base import CheckpointMark, Integration

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
_WRAPPERS_FUNCTION = "checkpoint_fn"
_TAKEN = "_recut_checkpointing"  # the attributes as they were


def without_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What a module calls in place of the library's checkpoint. Pickled models hold this name."""
    return function(*args, **kwargs)


def _is_on(module: nn.Module) -> bool:
    """Older modelling code sets only the flag, and calls PyTorch's checkpoint itself."""
    own = vars(module)
    return own.get(_FLAG) is True and (own.get(_FUNCTION) is not without_checkpoint or not _stays_on(module))


def _stays_on(module: nn.Module) -> bool:
    return not _is_layer(module) and any(map(_is_layer, module.modules()))


def _is_layer(module: nn.Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


class CheckpointingSwitch(Integration):
    def has_checkpointing_switch(self, module: nn.Module) -> bool:
        return hasattr(type(module), _FLAG) or _FLAG in vars(module) or is_checkpoint_wrapper(module)

    def checkpoint_mark(self, module: nn.Module) -> CheckpointMark | None:
        if _is_layer(module):
            return CheckpointMark.LAYER
        return CheckpointMark.PARENT if _FLAG in vars(module) else None

    def take_over_checkpointing(self, module: nn.Module) -> bool:
        own = vars(module)
        if own.get(_WRAPPERS_FUNCTION, without_checkpoint) is not without_checkpoint and is_checkpoint_wrapper(module):
            taken: dict[str, Any] = {_WRAPPERS_FUNCTION: without_checkpoint}
        elif _is_on(module):
            taken = {_FUNCTION: without_checkpoint, _FLAG: _stays_on(module)}
        else:
            return False
        own.update({_TAKEN: {name: own.get(name) for name in taken}, **taken})
        return True

    def give_back(self, model: nn.Module) -> None:
        """If the library has since turned its switch off, it has set a function of its own, and that stays."""
        for own in map(vars, model.modules()):
            if any(own[name] is without_checkpoint for name in own.get(_TAKEN, ())):
                own.update(own[_TAKEN])
            own.pop(_TAKEN, None)

    def refuse_checkpointing(self, name: str, module: nn.Module) -> None:
        if _is_on(module) and module.training:
            raise OptionError(
                f"{name} has its own gradient checkpointing on, and would be recomputed twice. Turn that off, or set "
                "the model up with recut.apply, which takes it over."
            )
