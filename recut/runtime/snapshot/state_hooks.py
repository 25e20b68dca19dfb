"""State that a replay must restore and that recut cannot reach by itself, such as an RNG tracker in a global."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch.utils.hooks import RemovableHandle

from recut.compat.modes import without_dispatch_modes
from recut.integrations import megatron, transformer_engine
from recut.integrations.base import StateHook

_State = TypeVar("_State")

_REGISTERED: collections.OrderedDict[int, StateHook] = collections.OrderedDict()


def register_replay_state(get_state: Callable[[], _State], set_state: Callable[[_State], object]) -> RemovableHandle:
    """Makes every replay see some state as its forward saw it, and leave it as it was found. See docs/runtime.md.

    The handle's `remove` ends that for later forwards. The handle is also a context manager.
    """
    for name, function in (("get_state", get_state), ("set_state", set_state)):
        if not callable(function):
            raise TypeError(f"recut.register_replay_state takes a function as {name}, not {function!r}.")
    handle = RemovableHandle(_REGISTERED)
    _REGISTERED[handle.id] = StateHook(get_state, set_state)
    return handle


def state_hooks() -> list[StateHook]:
    """All the hooks that apply now, in order: Megatron's tracker may rebind Transformer Engine's RNG states."""
    return [*transformer_engine.state_hooks(), *megatron.state_hooks(), *_REGISTERED.values()]


def read_states(hooks: Sequence[StateHook]) -> tuple[Any, ...]:
    """Each hook's present state."""
    with without_dispatch_modes():
        return tuple(hook.get_state() for hook in hooks)


@contextlib.contextmanager
def states_restored(hooks: Sequence[StateHook], states: Sequence[Any]) -> Iterator[None]:
    """Sets the states that forward saw, and afterwards those that were there before."""
    with contextlib.ExitStack() as undo:
        for hook, state, present in zip(hooks, states, read_states(hooks), strict=True):
            undo.callback(hook.set_state, present)
            hook.set_state(hook.for_replay(state))
        yield


def states_after_effect(hooks: Sequence[StateHook]) -> list[tuple[StateHook, Any]]:
    """The present states, for a replay that skips the effect which has just ended."""
    hooks = [hook for hook in hooks if hook.follows_effects]
    return list(zip(hooks, map(_own_copy, read_states(hooks)), strict=True))


def set_states(states: Sequence[tuple[StateHook, Any]]) -> None:
    """Gives a replay what `states_after_effect` returned."""
    for hook, state in states:
        hook.set_state(hook.for_replay(_own_copy(state)))


def _own_copy(state: Any) -> Any:
    """A setter may adopt the container that it is given, and the rest of the pass would then change it."""
    return copy.copy(state) if isinstance(state, dict | list | set) else state
