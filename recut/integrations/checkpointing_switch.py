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
    return not is_layer(module) and any(map(is_layer, module.modules()))


def is_layer(module: nn.Module) -> bool:
    """Whether the library's checkpointing, be it on or off, would checkpoint a module whole."""
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def is_parent(module: nn.Module) -> bool:
    """Whether it would checkpoint the layers that a module holds in lists."""
    return _FLAG in vars(module) and not is_layer(module)


def modules_with_switch(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules on which a library could turn its own checkpointing on after the set-up, deepest first."""
    found = [
        (path or type(module).__name__, module)
        for path, module in model.named_modules()
        if hasattr(type(module), _FLAG) or _FLAG in vars(module) or is_checkpoint_wrapper(module)
    ]
    return sorted(found, key=lambda pair: -pair[0].count("."))


def take_over(module: nn.Module) -> bool:
    """Keeps a module from checkpointing, and says whether it had been told to. Called at every step."""
    own = vars(module)
    if own.get(_WRAPPERS_FUNCTION, without_checkpoint) is not without_checkpoint and is_checkpoint_wrapper(module):
        taken: dict[str, Any] = {_WRAPPERS_FUNCTION: without_checkpoint}
    elif _is_on(module):
        taken = {_FUNCTION: without_checkpoint, _FLAG: _stays_on(module)}
    else:
        return False
    own.update({_TAKEN: {name: own.get(name) for name in taken}, **taken})
    return True


def give_back(model: nn.Module) -> None:
    """Undoes `take_over`. If the library has since turned its switch off, the function that it then set stays."""
    for own in map(vars, model.modules()):
        if any(own[name] is without_checkpoint for name in own.get(_TAKEN, ())):
            own.update(own[_TAKEN])
        own.pop(_TAKEN, None)


def refuse_if_on(name: str, module: nn.Module) -> None:
    """Raises if a module's own checkpointing is on, and has not been taken over."""
    if _is_on(module) and module.training:
        raise OptionError(
            f"{name} has its own gradient checkpointing on, and would be recomputed twice. Turn that off, or set "
            "the model up with recut.apply, which takes it over."
        )
