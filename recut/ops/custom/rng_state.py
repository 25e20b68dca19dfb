"""Operators that make a graph's replay of an unknown operator draw the random numbers that its forward drew."""

from __future__ import annotations

import functools
import pickle
import random
import threading
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from recut.compat.autograd import when_backward_ends
from recut.compat.tensors import host_bytes
from recut.ops.generators import (
    TORCH_GENERATORS,
    default_generators,
    drew_alike,
    drew_otherwise,
    generator_state,
    set_generator_state,
)

RNG_STATE = "recut::rng_state"
RNG_STATE_BYTES = 1 << 14  # PyTorch's CPU generator takes 5,056, Python's about 3,800 and NumPy's about 2,700
_ON_HOST = (torch.Tag.cudagraph_unsafe,)
_rewound = threading.local()


@torch.library.custom_op(RNG_STATE, mutates_args=(), tags=_ON_HOST)
def _rng_state(on: str) -> Tensor:
    """The states of the default generators that an operator on a device can reach, as bytes on the host."""
    content = pickle.dumps(list(map(generator_state, _generators(on)))).ljust(RNG_STATE_BYTES)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()  # a copy is aligned as Inductor expects


@torch.library.custom_op("recut::rewind_rng", mutates_args=(), tags=_ON_HOST)
def _rewind_rng(before: Tensor, after: Tensor, on: str) -> Tensor:
    """Sets each generator that moved in forward to the state that forward found. Its result orders `resume_rng`."""
    generators, pairs = _generators(on), zip(*(pickle.loads(host_bytes(x)) for x in (before, after)), strict=True)
    moved = [(generator, *states) for generator, states in zip(generators, pairs, strict=True) if len(set(states)) > 1]
    present = [(generator, generator_state(generator)) for generator, _, _ in moved]
    # The replay may raise, and then `resume_rng` never runs.
    _rewound.undo, _rewound.moved = when_backward_ends(functools.partial(_restore, present)), moved
    _restore([(generator, state) for generator, state, _ in moved])
    return torch.empty(0, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("recut::resume_rng", mutates_args=["rewound"], tags=_ON_HOST)
def _resume_rng(rewound: Tensor, name: str) -> None:
    """Undoes `rewind_rng`, and checks that the replay drew what forward did. The declared write keeps it alive."""
    # Libraries draw from Python's and NumPy's on threads of their own, as for a retry's delay.
    checked = (entry for entry in _rewound.moved if isinstance(entry[0], TORCH_GENERATORS))
    is_same = all(drew_alike(generator_state(generator), *states) for generator, *states in checked)
    _rewound.undo()
    if not is_same:
        raise drew_otherwise(name)


_rng_state.register_fake(lambda on: torch.empty(RNG_STATE_BYTES, dtype=torch.uint8, device="cpu"))
_rewind_rng.register_fake(lambda before, after, on: torch.empty(0, dtype=torch.uint8, device="cpu"))


def _generators(on: str) -> list[Any]:
    return [*default_generators(torch.device(on)), random, numpy.random]


def _restore(states: Sequence[tuple[Any, bytes]]) -> None:
    for generator, state in states:
        set_generator_state(generator, state)
