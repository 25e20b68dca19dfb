"""Operators that make a graph's replay of an unknown operator draw the random numbers that its forward drew."""

from __future__ import annotations

import functools
import itertools
import pickle
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from recut.compat.autograd import when_backward_ends
from recut.compat.tensors import host_bytes
from recut.ops.generators import default_generators, drew_alike, drew_otherwise

RNG_STATE = "recut::rng_state"
RNG_STATE_BYTES = 1 << 14  # PyTorch's CPU generator takes 5,056, Python's about 3,800 and NumPy's about 2,700
_ON_HOST = (torch.Tag.cudagraph_unsafe,)
_rewound = threading.local()


@torch.library.custom_op(RNG_STATE, mutates_args=(), tags=_ON_HOST)
def _rng_state(on: str) -> Tensor:
    """The states of the default generators that an operator on a device can reach, as bytes on the host."""
    return _capture(on)


@torch.library.custom_op("recut::rewind_rng", mutates_args=(), tags=_ON_HOST)
def _rewind_rng(before: Tensor, after: Tensor, on: str) -> Tensor:
    """Sets each generator that moved in forward to the state that forward found. Its result orders `resume_rng`."""
    generators, pairs = _generators(on), zip(_read(before), _read(after), strict=True)
    moved = [(generator, *states) for generator, states in zip(generators, pairs, strict=True) if len(set(states)) > 1]
    present = [(generator, generator.get()) for generator, _, _ in moved]
    # The replay may raise, and then `resume_rng` never runs.
    _rewound.undo, _rewound.moved = when_backward_ends(functools.partial(_restore, present)), moved
    _restore([(generator, state) for generator, state, _ in moved])
    return torch.empty(0, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("recut::resume_rng", mutates_args=["rewound"], tags=_ON_HOST)
def _resume_rng(rewound: Tensor, name: str) -> None:
    """Undoes `rewind_rng`, and checks that the replay drew what forward did. The declared write keeps it alive."""
    is_same = all(drew_alike(generator.get(), *states) for generator, *states in _rewound.moved if generator.is_checked)
    _rewound.undo()
    if not is_same:
        raise drew_otherwise(name)


_rng_state.register_fake(lambda on: torch.empty(RNG_STATE_BYTES, dtype=torch.uint8, device="cpu"))
_rewind_rng.register_fake(lambda before, after, on: torch.empty(0, dtype=torch.uint8, device="cpu"))


class _ByteGenerator(NamedTuple):
    """A generator whose state is read and written as bytes."""

    get: Callable[[], bytes]
    set: Callable[[bytes], None]
    is_checked: bool  # it is PyTorch's. Libraries draw from the others on threads of their own, as for a retry's delay


def _generators(on: str) -> list[_ByteGenerator]:
    pickled = [(random.getstate, random.setstate), (numpy.random.get_state, numpy.random.set_state)]
    return [*map(_torch_generator, default_generators(torch.device(on))), *itertools.starmap(_host_generator, pickled)]


def _torch_generator(generator: Any) -> _ByteGenerator:
    return _ByteGenerator(
        lambda: host_bytes(generator.get_state()), lambda state: generator.set_state(_as_tensor(state)), True
    )


def _host_generator(get: Callable[[], Any], put: Callable[[Any], None]) -> _ByteGenerator:
    return _ByteGenerator(lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)), False)


def _capture(on: str) -> Tensor:
    return _as_tensor(pickle.dumps([generator.get() for generator in _generators(on)]).ljust(RNG_STATE_BYTES))


def _read(captured: Tensor) -> Any:
    return pickle.loads(host_bytes(captured))


def _restore(states: Sequence[tuple[_ByteGenerator, bytes]]) -> None:
    for generator, state in states:
        generator.set(state)


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()  # a copy is aligned as Inductor expects
