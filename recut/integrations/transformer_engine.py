"""Transformer Engine: its FP8 autocast, its RNG states, and the bookkeeping of delayed scaling."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from recut.errors import ReplayError
from recut.integrations.base import StateHook, attribute_hook

_MANAGERS = tuple(f"transformer_engine.pytorch{name}" for name in (".quantization", ".fp8", ""))
_ACCESSORS = (("get_autocast_state", "set_autocast_state"), ("get_fp8_autocast_state", "set_fp8_autocast_state"))
_DEPTHS = ("autocast_depth", "AUTOCAST_DEPTH", "FP8_AUTOCAST_DEPTH")
# A module's first call under delayed scaling lists its scales in these.
_REGISTRIES = ("global_amax_buffer", "global_amax_history_buffer", "global_scale_buffer")
_OTHER_RECIPES = "use a recipe with no history, such as Float8CurrentScaling or MXFP8BlockScaling"


def state_hooks() -> Iterator[StateHook]:
    """The hooks for as much of Transformer Engine as is loaded."""
    distributed = sys.modules.get("transformer_engine.pytorch.distributed")
    if hasattr(distributed, "_ALL_ACTIVE_RNG_STATES"):
        yield attribute_hook(distributed, "_ALL_ACTIVE_RNG_STATES")
    if (manager := _manager()) is None:
        return
    fields = _fields(manager)
    accessors = next((pair for pair in _ACCESSORS if all(hasattr(manager, name) for name in pair)), None)
    if accessors is not None:
        yield StateHook(getattr(manager, accessors[0]), getattr(manager, accessors[1]))
    else:
        yield from (attribute_hook(fields, name) for name in _settings(fields))
    # Leaving the outermost autocast updates every scale, so one that a replay opens must not be the outermost.
    if (depth := _depth_name(fields)) is not None:
        yield dataclasses.replace(attribute_hook(fields, depth), for_replay=lambda count: count + 1)
    yield from (_empty_in_replay(fields, name) for name in _REGISTRIES if hasattr(fields, name))


def _manager() -> Any:
    found = (getattr(sys.modules.get(name), "FP8GlobalStateManager", None) for name in _MANAGERS)
    return next((manager for manager in found if manager is not None), None)


def _fields(manager: Any) -> Any:
    """What holds the manager's state: from release 2.15 an object of its own, and before that the class."""
    return getattr(manager, "quantization_state", manager)


def _depth_name(fields: Any) -> str | None:
    return next((name for name in _DEPTHS if hasattr(fields, name)), None)


def _settings(fields: Any) -> list[str]:
    """The plain attributes of a manager that has no accessors."""
    names = (name for name in dir(fields) if not name.startswith("__") and name not in (*_DEPTHS, *_REGISTRIES))
    return [name for name in names if not callable(getattr(fields, name))]


def _empty_in_replay(fields: Any, name: str) -> StateHook:
    """The state is a function, which hides the registry: it lists the scales of every layer, and none is rewound."""

    def get_state() -> Any:
        return {name: getattr(fields, name)}.get

    return StateHook(get_state, lambda get: setattr(fields, name, get(name)), lambda _: {name: {}}.get)


class DelayedScaling:
    """Refuses the regions in which delayed scaling cannot be replayed. It is made before forward.

    In any other region the scales and their history are small resident tensors, which a replay rewinds.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        manager = _manager()
        depth = _depth_name(fields := _fields(manager))
        self._is_outside_autocast = depth is not None and getattr(fields, depth) == 0
        layers = () if manager is None else (module for module in modules if "fp8_meta" in vars(module))
        self._histories = [(layer, _amax_history(layer)) for layer in layers]

    def check(self, region: str, is_reentrant: bool, rewound_bytes: int) -> None:
        """Called after forward. `rewound_bytes` is the size of the largest tensor that is rewound unasked."""
        for layer, before in self._histories:
            if (history := _amax_history(layer)) is None or not getattr(layer, "fp8", True):
                continue
            start = f"{region} uses Transformer Engine's delayed scaling, and"
            if self._is_outside_autocast:
                raise ReplayError(
                    f"{start} opens the outermost FP8 autocast itself, whose update of the scales cannot be replayed. "
                    f"Open the autocast around the model, or {_OTHER_RECIPES}."
                )
            if history.nbytes > rewound_bytes:
                raise ReplayError(
                    f"{start} an amax history of shape {tuple(history.shape)} is too large to rewind. "
                    f"Lower amax_history_len, or {_OTHER_RECIPES}."
                )
            if is_reentrant and history is not before:
                raise ReplayError(
                    f"{start} is reentrant, so the scales that this first call made would miss backward's amax. Call "
                    f"the model once under torch.no_grad() and the FP8 autocast before training, or {_OTHER_RECIPES}."
                )


def _amax_history(layer: nn.Module) -> Any:
    meta = vars(layer)["fp8_meta"]
    return getattr(meta.get("scaling_fwd"), "amax_history", None) if isinstance(meta, dict) else None
