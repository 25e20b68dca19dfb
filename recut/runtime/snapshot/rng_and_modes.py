"""The thread's context during a forward: RNG states, autocast, dispatch and function modes, and the default dtype."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.nn import attention

from recut.compat.modes import attention_backends, mode_handler, mode_resumed, users_modes
from recut.integrations.base import StateHook
from recut.ops.generators import DeviceGenerator
from recut.runtime.snapshot.python_state import ReachableState, put_back
from recut.runtime.snapshot.state_hooks import states_after_effect


def generator_state(generator: Any) -> Any:
    """The state of a generator of PyTorch, NumPy or Python, or of a module that stands for a default one."""
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_rng_state() if hasattr(generator, "get_rng_state") else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """The inverse of `generator_state`."""
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_rng_state"):
        generator.set_rng_state(state)
    else:
        generator.set_state(state)


class RngAndModes:
    """A snapshot of that context. `devices` are those of the tensors that the region can reach."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device], hooks: Sequence[StateHook]) -> None:
        self._hooks = hooks
        accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        defaults = [torch.default_generator, random, numpy.random, *map(DeviceGenerator, accelerators)]
        self.states = [(generator, generator_state(generator)) for generator in (*defaults, *generators)]
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in accelerators)})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._attention = attention_backends()
        self._modes, self._dtype = users_modes(), torch.get_default_dtype()

    def include(self, generator: torch.Generator) -> None:
        """Adds a generator that is about to draw. If it is here already, the earlier state counts."""
        if all(known is not generator for known, _ in self.states):
            self.states.append((generator, generator.get_state()))

    def advance(self) -> Callable[[], None]:
        """A function that brings the generators, and the state behind the hooks, to what they are now."""
        states = [(generator, generator_state(generator)) for generator, _ in self.states]
        repeat_hooks = states_after_effect(self._hooks)

        def repeat() -> None:
            for generator, state in states:
                set_generator_state(generator, state)
            repeat_hooks()

        return repeat

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Enters the recorded context. Afterwards the generators are as they were found."""
        with contextlib.ExitStack() as undo:
            for generator, state in reversed(self.states):
                undo.callback(set_generator_state, generator, generator_state(generator))
                set_generator_state(generator, state)
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    undo.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            if self._attention != attention_backends():
                undo.enter_context(attention.sdpa_kernel(self._attention, set_priority=True))
            if self._dtype != torch.get_default_dtype():
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            present = users_modes() if self._modes else []
            for mode in (mode for mode in self._modes if not any(mode is it for it in present)):
                # One that only counts must not count the replay, which it would not have seen.
                undo.callback(put_back, ReachableState(lambda _: False).add([vars(mode), mode_handler(mode)]).contents)
                undo.enter_context(mode_resumed(mode))
            yield
