"""The thread's context during a forward: RNG states, autocast, dispatch and function modes, and the default dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import attention

from recut.compat.modes import attention_backends, mode_handler, mode_resumed, users_modes
from recut.integrations.base import StateHook
from recut.runtime.snapshot.containers import put_back
from recut.runtime.snapshot.generator_states import GeneratorStates
from recut.runtime.snapshot.python_state import ReachableState
from recut.runtime.snapshot.state_hooks import states_after_effect


class RngAndModes:
    """A snapshot of that context. `devices` are those of the tensors that the region can reach."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device], hooks: Sequence[StateHook]) -> None:
        self._hooks = hooks
        accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        self.generators = GeneratorStates(generators, accelerators)
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in accelerators)})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._attention = attention_backends()
        self.modes, self._dtype = users_modes(), torch.get_default_dtype()

    def advance(self) -> Callable[[], None]:
        """A function that brings the generators, and the state behind the hooks, to what they are now."""
        states = self.generators.present()
        repeat_hooks = states_after_effect(self._hooks)

        def repeat() -> None:
            for generator, state in states:
                self.generators.move(generator, state)
            repeat_hooks()

        return repeat

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Enters the recorded context. Afterwards the generators are as they were found."""
        with self.generators.restored(), contextlib.ExitStack() as undo:
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    undo.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            if self._attention != attention_backends():
                undo.enter_context(attention.sdpa_kernel(self._attention, set_priority=True))
            if self._dtype != torch.get_default_dtype():
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            present = users_modes() if self.modes else []
            for mode in (mode for mode in self.modes if not any(mode is it for it in present)):
                # One that only counts must not count the replay, which it would not have seen.
                undo.callback(put_back, ReachableState(lambda _: False).add([vars(mode), mode_handler(mode)]).contents)
                undo.enter_context(mode_resumed(mode))
            yield
