"""The thread's modes during a forward: autocast, attention backends, the default dtype, and PyTorch's mode stacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn import attention

from recut.compat.modes import attention_backends, mode_handler, mode_resumed, users_modes
from recut.runtime.snapshot.containers import put_back
from recut.runtime.snapshot.python_state import ReachableState


class ThreadModes:
    """A snapshot of those modes. `devices` are those of the tensors that the region can reach."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._attention = attention_backends()
        self.stack, self._dtype = users_modes(), torch.get_default_dtype()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Enters the recorded modes."""
        with contextlib.ExitStack() as undo:
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    undo.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            if self._attention != attention_backends():
                undo.enter_context(attention.sdpa_kernel(self._attention, set_priority=True))
            if self._dtype != torch.get_default_dtype():
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            present = set(map(id, users_modes() if self.stack else ()))
            for mode in (mode for mode in self.stack if id(mode) not in present):
                # One that only counts must not count the replay, which it would not have seen.
                undo.callback(put_back, ReachableState().add([vars(mode), mode_handler(mode)]).contents)
                undo.enter_context(mode_resumed(mode))
            yield
