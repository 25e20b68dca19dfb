"""The RNG states of a region: those before each draw, and which generators its replay has to rewind.

Another thread may be drawing from the same generator, and would get repeated numbers from one that is rewound. So a
generator is *spared* if forward moved it only through operators that recut saw, or if only another thread can have
moved it. A replay repeats each of those operators from its recorded state, with a private generator where it can.
"""

from __future__ import annotations

import contextlib
import functools
import random
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from recut.compat.frames import calling_frames
from recut.compat.modes import is_checkpoint_code, schema_of
from recut.compat.tensors import generator_key, is_capturing
from recut.ops import is_built_in
from recut.ops.generators import (
    TORCH_GENERATORS,
    DeviceGenerator,
    drew_alike,
    drew_otherwise,
    generator_state,
    set_generator_state,
)
from recut.ops.schema import argument_names
from recut.runtime.snapshot.named_state import NamedState

# Code that calls these sees or sets a generator's state, perhaps with no net change.
_TORCH_STATE_CALLS = frozenset(
    {"manual_seed", "manual_seed_all", "initial_seed", "fork_rng"}
    | {"get_rng_state", "set_rng_state", "get_state", "set_state"}
)
_HOST_STATE_CALLS = frozenset({"seed", "getstate", "setstate", "get_state", "set_state"})
_Call = functools.partial[Any]  # of an operator


class Draw(NamedTuple):
    """The states of some generators before and after one operator. If it drew nothing, there are none."""

    before: Sequence[bytes] = ()
    after: Sequence[bytes] = ()


@dataclass(slots=True)
class _Tracked:
    generator: Any
    start: bytes  # its state when forward began
    position: bytes  # and after the present pass's latest draw
    has_gaps: bool = False  # it moved between the draws that recut saw
    is_read: bool = False  # an inner `torch.utils.checkpoint` has read its state
    is_spared: bool = False  # decided as forward ends


class GeneratorStates:
    """A snapshot of the default generators of the host and of some devices, and of some others."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device]) -> None:
        self._tracked: dict[Hashable, _Tracked] = {}
        accelerators = (DeviceGenerator(device) for device in devices if device.type not in ("cpu", "meta"))
        for generator in (torch.default_generator, random, numpy.random, *accelerators, *generators):
            self._track(generator, generator_state(generator))

    def _track(self, generator: Any, state: bytes) -> _Tracked:
        return self._tracked.setdefault(_key(generator), _Tracked(generator, state, state))

    def record_draw(self, generators: Sequence[Any], call: Callable[[], Any], entry: Any) -> tuple[Draw, Any]:
        """Calls an operator in forward. `entry` is the code that called the region."""
        before = list(map(generator_state, generators))
        tracked, result = list(map(self._track, generators, before)), call()
        if (after := list(map(generator_state, generators))) == before:
            return Draw(), result
        is_nested = any(map(is_checkpoint_code, calling_frames(entry)))
        for one, old, new in zip(tracked, before, after, strict=True):
            one.has_gaps |= one.position != old
            one.is_read |= is_nested
            one.position = new
        return Draw(before, after), result

    def seal(self, code: NamedState, search_deeply: Callable[[], NamedState | None], hides_kernels: bool) -> None:
        """Ends the record. `search_deeply` looks inside globals too, and gives None if it cannot find all the code."""
        for one in self._tracked.values():
            if not (one.is_read or _handles_state(one.generator, code)):
                has_moved = one.has_gaps or one.position != generator_state(one.generator)
                one.is_spared = not has_moved or _moved_by_another_thread(one.generator, search_deeply, hides_kernels)

    def repeat_draw(self, generators: Sequence[Any], call: _Call, draw: Draw | None, region: str) -> Any:
        """Calls an operator in a replay. With no `draw`, as when a graph was compiled again, it draws what is next."""
        if draw is not None and not draw.before:
            return call()
        spared = list(map(self._spared, generators))
        following = (one.position if one else generator_state(own) for one, own in zip(spared, generators, strict=True))
        states = list(following) if draw is None else draw.before
        shared = [one.generator for one in spared if one]
        if shared and (overload := _taking_a_generator(call.func)) and not is_capturing(shared[0].device):
            generators, shared = [torch.Generator(shared[0].device)], []
            call = _with_generator(overload, call, generators[0])
        with _left_as_found(shared):
            for generator, state in zip(generators, states, strict=True):
                set_generator_state(generator, state)
            result, reached = call(), list(map(generator_state, generators))
        for one, state in zip(spared, reached, strict=True):
            if one is not None:
                one.position = state
        if draw is not None and not all(map(drew_alike, reached, draw.before, draw.after)):
            raise drew_otherwise(region)
        return result

    def present(self) -> list[tuple[Any, bytes]]:
        """Each generator with the state that it has now."""
        return [(one.generator, generator_state(one.generator)) for one in self._tracked.values()]

    def move(self, states: Iterable[tuple[Any, bytes]]) -> None:
        """Brings each generator to a state, as far as the replay is concerned."""
        for generator, state in states:
            if (spared := self._spared(generator)) is not None:
                spared.position = state
            else:
                set_generator_state(generator, state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to forward's start. Afterwards the generators are as they were found."""
        tracked = self._tracked.values()
        with _left_as_found(one.generator for one in tracked if not one.is_spared):
            self.move((one.generator, one.start) for one in reversed(tracked))
            yield

    def _spared(self, generator: Any) -> _Tracked | None:
        tracked = self._tracked.get(_key(generator))
        return tracked if tracked is not None and tracked.is_spared else None


@contextlib.contextmanager
def _left_as_found(generators: Iterable[Any]) -> Iterator[None]:
    """Puts the generators' states back afterwards."""
    found = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in found:
            set_generator_state(generator, state)


def _handles_state(generator: Any, code: NamedState) -> bool:
    if isinstance(generator, TORCH_GENERATORS):
        return not _TORCH_STATE_CALLS.isdisjoint(code.names)
    is_default = isinstance(generator, types.ModuleType)
    return not _HOST_STATE_CALLS.isdisjoint(code.names) and (not is_default or code.may_draw_on_host())


def _moved_by_another_thread(generator: Any, search: Callable[[], NamedState | None], hides_kernels: bool) -> bool:
    """A state does not tell who drew. Only the host's default generators are ever taken to be another thread's."""
    is_torch = generator is torch.default_generator
    if threading.active_count() == 1 or not (isinstance(generator, types.ModuleType) or is_torch):
        return False
    if (code := search()) is None or _handles_state(generator, code):
        return False
    return not (hides_kernels or code.has_hidden_code()) if is_torch else not code.may_draw_on_host()


def _key(generator: Any) -> Hashable:
    if isinstance(generator, DeviceGenerator):
        return generator.device
    return generator_key(generator) if isinstance(generator, torch.Generator) else id(generator)


@functools.cache
def _taking_a_generator(op: Any) -> Any:
    """The overload of one of PyTorch's operators that does the same with a given generator, if it has one."""
    if not is_built_in(op):
        return None
    overloads = (op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()))
    taking = (overload for overload in overloads if "generator" in argument_names(overload))
    return next((overload for overload in taking if _others(overload) == _others(op)), None)


def _others(op: Any) -> list[tuple[str, str]]:
    return [(formal.name, str(formal.type)) for formal in schema_of(op).arguments if formal.name != "generator"]


def _with_generator(overload: Any, call: _Call, generator: torch.Generator) -> _Call:
    args, position = call.args, argument_names(overload).index("generator")
    if position < len(args):
        return functools.partial(overload, *args[:position], generator, *args[position + 1 :], **call.keywords)
    return functools.partial(overload, *args, **call.keywords | {"generator": generator})
