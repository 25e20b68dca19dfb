"""The operators that recut adds to a graph."""

from __future__ import annotations

import functools
import pickle
import random
import threading
from typing import Any

import numpy
import torch
from torch import Tensor

from recut import compat
from recut.errors import ReplayError
from recut.ops.facts import COPY, ROUTE
from recut.ops.generators import default_generators, drew_otherwise

RNG_STATE_BYTES = 1 << 14  # PyTorch's CPU generator takes 5,056, Python's about 3,800 and NumPy's about 2,700
_ON_HOST = (torch.Tag.cudagraph_unsafe,)
_rewound = threading.local()


@torch.library.custom_op(ROUTE, mutates_args=())
def _route(decision: Tensor) -> Tensor:
    """A copy that no compiler sees through. A wrapper records it in forward, and answers for it in a replay."""
    return decision.clone()


@torch.library.custom_op(COPY, mutates_args=())
def _copy(borrowed: Tensor) -> Tensor:
    """A copy that no compiler removes."""
    return borrowed.clone()


@torch.library.custom_op("recut::overwrite", mutates_args=())
def _overwrite(result: Tensor, old: Tensor) -> Tensor:
    """A pointwise result that Inductor may store over `old`, a dying tensor that it derives from."""
    return result.clone()


@torch.library.custom_op("recut::rng_state", mutates_args=(), tags=_ON_HOST)
def _rng_state(on: str) -> Tensor:
    """The states of the default generators that an operator on a device can reach, as bytes on the host."""
    return _capture(on)


@torch.library.custom_op("recut::rewind_rng", mutates_args=(), tags=_ON_HOST)
def _rewind_rng(before: Tensor, on: str) -> Tensor:
    """Sets the generators to the states that forward found, and returns those that they had."""
    present = _capture(on)
    # The replay may raise, and then `resume_rng` never runs.
    _rewound.undo = compat.when_backward_ends(functools.partial(_restore, present, on))
    _restore(before, on)
    return present


@torch.library.custom_op("recut::resume_rng", mutates_args=["present"], tags=_ON_HOST)
def _resume_rng(present: Tensor, after: Tensor, on: str, name: str) -> None:
    """Undoes `rewind_rng`, and checks that the replay drew what forward did. The declared write keeps it alive."""
    reached = _torch_states(on)
    _rewound.undo()
    if reached != _read(after)[0]:
        raise drew_otherwise(name)


@torch.library.custom_op("recut::check_repeats", mutates_args=["replayed"])
def _check_repeats(replayed: Tensor, recorded: Tensor, name: str) -> None:
    """Runs `check_repeats`. The declared write keeps it alive."""
    check_repeats(replayed, recorded, name)


_route.register_fake(torch.empty_like)
_copy.register_fake(torch.empty_like)
_overwrite.register_fake(lambda result, old: torch.empty_like(result))
_rng_state.register_fake(lambda on: torch.empty(RNG_STATE_BYTES, dtype=torch.uint8, device="cpu"))
_rewind_rng.register_fake(lambda before, on: torch.empty_like(before))


def check_repeats(replayed: Tensor, recorded: Tensor, name: str) -> None:
    """Fails unless an unknown operator gave the same integers again, since its float results may follow from them."""
    message = (
        f"the replay of {name} gave other integers than its forward, so its other results may not match them. "
        f'To keep all its results from forward, call recut.declare_op("{name}", results="route").'
    )
    if replayed.shape != recorded.shape:
        raise ReplayError(message)
    try:
        compat.fail_if((replayed != recorded).any(), message)
    except AssertionError:
        raise ReplayError(message) from None


def _torch_states(on: str) -> list[bytes]:
    return [compat.host_bytes(generator.get_state()) for generator in default_generators(torch.device(on))]


def _capture(on: str) -> Tensor:
    states = pickle.dumps((_torch_states(on), random.getstate(), numpy.random.get_state()))
    return _as_tensor(states.ljust(RNG_STATE_BYTES))


def _read(captured: Tensor) -> Any:
    return pickle.loads(compat.host_bytes(captured))


def _restore(captured: Tensor, on: str) -> None:
    states, python_state, numpy_state = _read(captured)
    for generator, state in zip(default_generators(torch.device(on)), states, strict=True):
        generator.set_state(_as_tensor(state))
    random.setstate(python_state)
    numpy.random.set_state(numpy_state)


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()  # a copy is aligned as Inductor expects
