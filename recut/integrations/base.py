"""The form in which a library or a user describes state that a replay must restore."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StateHook:
    """A pair of accessors. The containers, generators and small tensors in a state are also rewound in place."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    for_replay: Callable[[Any], Any] = lambda state: state  # what a replay gets, given what forward saw
    follows_effects: bool = True  # whether a replay that skips an effect gets the state that the effect left


def attribute_hook(owner: object, name: str, follows_effects: bool = True) -> StateHook:
    """The hook for one global of a module, or one attribute of a class."""
    return StateHook(
        lambda: getattr(owner, name), lambda value: setattr(owner, name, value), follows_effects=follows_effects
    )
