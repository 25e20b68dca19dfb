"""The random generators that a region may use, and which of them its replay has to rewind.

Another thread may be drawing from the same generator, and would get repeated numbers from one that is rewound. So a
generator is *spared* if forward moved it only through operators that recut saw, since a replay can repeat each of
those by itself, or if only another thread can have moved it.
"""

from __future__ import annotations

import contextlib
import random
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from recut.compat.tensors import generator_key, host_bytes
from recut.ops.generators import DeviceGenerator
from recut.runtime.snapshot.containers import own_attribute
from recut.runtime.snapshot.python_state import is_service

# Code that calls these sees or sets a generator's state, perhaps with no net change.
_TORCH_STATE_CALLS = frozenset(
    {"manual_seed", "manual_seed_all", "initial_seed", "fork_rng"}
    | {"get_rng_state", "set_rng_state", "get_state", "set_state"}
)
_HOST_STATE_CALLS = frozenset({"seed", "getstate", "setstate", "get_state", "set_state"})


def generator_state(generator: Any) -> Any:
    """The state of a generator of PyTorch, NumPy or Python, or of a module that stands for a default one."""
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """The inverse of `generator_state`."""
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@dataclass(frozen=True)
class CodeSurvey:
    """What a region's code is seen to use."""

    names: set[str]
    services: list[object]  # the objects, functions and modules that the search did not enter

    def may_draw_on_host(self) -> bool:
        """Whether it may draw from the default generator of Python or NumPy."""
        return "random" in self.names or self.has_hidden_code() or any("random" in _origin(it) for it in self.services)

    def has_hidden_code(self) -> bool:
        """Whether it may run an extension's function, or resume a Python generator."""
        return any(
            type(it) is types.GeneratorType or (callable(it) and not is_service(_origin(it))) for it in self.services
        )


@dataclass(slots=True)
class _Tracked:
    generator: Any
    start: Any  # its state when forward began
    position: Any  # and after the present pass's latest draw
    is_rewound: bool = False


class GeneratorStates:
    """A snapshot of the default generators of the host and of some devices, and of some others."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device]) -> None:
        self._tracked: dict[Hashable, _Tracked] = {}
        self._has_gaps: set[Hashable] = set()  # those that moved between the draws that recut saw
        self._is_sealed = False
        accelerators = (DeviceGenerator(device) for device in devices if device.type not in ("cpu", "meta"))
        self.include([torch.default_generator, random, numpy.random, *accelerators, *generators])

    def include(self, generators: Iterable[Any]) -> None:
        """Adds generators that are about to draw. If one is here already, the earlier state counts."""
        for generator in generators:
            if (key := _key(generator)) not in self._tracked:
                state = generator_state(generator)
                self._tracked[key] = _Tracked(generator, state, state)

    def drew(self, generators: Sequence[Any], before: Sequence[Any], after: Sequence[Any], is_nested: bool) -> None:
        """Notes a draw in forward. If it `is_nested` in another checkpoint, that has read the generators' states."""
        for key, old, new in zip(map(_key, generators), before, after, strict=True):
            tracked = self._tracked[key]
            if not _same_state(tracked.position, old):
                self._has_gaps.add(key)
            tracked.position = new
            tracked.is_rewound |= is_nested

    def seal(self, code: CodeSurvey, survey_deeply: Callable[[], CodeSurvey | None], hides_kernels: bool) -> None:
        """Ends the record. `survey_deeply` looks inside globals too, and gives None if it cannot find all the code."""
        self._is_sealed = True
        for key, tracked in self._tracked.items():
            generator = tracked.generator
            if _handles_state(generator, code):
                tracked.is_rewound = True
            elif key in self._has_gaps or not _same_state(tracked.position, generator_state(generator)):
                tracked.is_rewound |= not _moved_by_another_thread(generator, survey_deeply, hides_kernels)

    def spared_position(self, generator: Any) -> Any:
        """The state that a spared generator would have at this point of a replay. None for any other."""
        tracked = self._tracked.get(_key(generator))
        return tracked.position if tracked is not None and self._is_spared(tracked) else None

    def move(self, generator: Any, state: Any) -> None:
        """Brings a generator to a state, as far as the replay is concerned."""
        tracked = self._tracked.get(_key(generator))
        if tracked is not None and self._is_spared(tracked):
            tracked.position = state
        else:
            set_generator_state(generator, state)

    def present(self) -> list[tuple[Any, Any]]:
        """Each generator with the state that it has now."""
        return [(it.generator, generator_state(it.generator)) for it in self._tracked.values()]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to forward's start. Afterwards the generators are as they were found."""
        tracked = self._tracked.values()
        with left_as_found(it.generator for it in tracked if not self._is_spared(it)):
            for it in reversed(tracked):
                self.move(it.generator, it.start)
            yield

    def _is_spared(self, tracked: _Tracked) -> bool:
        return self._is_sealed and not tracked.is_rewound


@contextlib.contextmanager
def left_as_found(generators: Iterable[Any]) -> Iterator[None]:
    """Puts the generators' states back afterwards."""
    found = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in found:
            set_generator_state(generator, state)


def _handles_state(generator: Any, code: CodeSurvey) -> bool:
    if isinstance(generator, torch.Generator | DeviceGenerator):
        return not _TORCH_STATE_CALLS.isdisjoint(code.names)
    is_default = isinstance(generator, types.ModuleType)
    return not _HOST_STATE_CALLS.isdisjoint(code.names) and (not is_default or code.may_draw_on_host())


def _moved_by_another_thread(generator: Any, survey: Callable[[], CodeSurvey | None], hides_kernels: bool) -> bool:
    """A state does not tell who drew. Only the host's default generators are ever taken to be another thread's."""
    is_torch = generator is torch.default_generator
    if threading.active_count() == 1 or not (isinstance(generator, types.ModuleType) or is_torch):
        return False
    if (code := survey()) is None or _handles_state(generator, code):
        return False
    return not (hides_kernels or code.has_hidden_code()) if is_torch else not code.may_draw_on_host()


def _origin(value: Any) -> str:
    """The name of the Python module that an object comes from."""
    if isinstance(value, types.BuiltinFunctionType) and value.__self__ is not None:
        value = value.__self__
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str((callable(value) and own_attribute(value, "__module__")) or type(value).__module__)


def _key(generator: Any) -> Hashable:
    if isinstance(generator, DeviceGenerator):
        return generator.device
    return generator_key(generator) if isinstance(generator, torch.Generator) else id(generator)


def _same_state(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return host_bytes(one) == host_bytes(other)
    if isinstance(one, numpy.ndarray):
        return bool(one.tobytes() == other.tobytes())
    if isinstance(one, dict):
        return all(map(_same_state, one.values(), other.values()))
    is_numpys = isinstance(one, tuple) and isinstance(one[0], str)
    return all(map(_same_state, one, other)) if is_numpys else bool(one == other)
