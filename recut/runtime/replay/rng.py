"""Replays each random draw from the state that it had in forward, since another thread may use the same generator.

A generator that is spared, as `generator_states.py` defines it, is not even touched if the operator can take a private
one in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.modes import schema_of
from recut.compat.tensors import host_bytes, is_capturing
from recut.ops import is_built_in
from recut.ops.generators import drew_alike, drew_otherwise, same_states
from recut.ops.schema import argument_names
from recut.runtime.snapshot.generator_states import GeneratorStates, left_as_found


@dataclass(frozen=True)
class DrawSource:
    """The generators from which one call in a replay may draw."""

    generators: Sequence[Any]
    snapshot: GeneratorStates

    def draw(self, call: functools.partial[Any], states: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """Makes the call from these states. Returns its result, and the states that it reached."""
        generators = self.generators
        spared = [it for it in generators if self.snapshot.spared_position(it) is not None]
        if spared and (overload := _taking_a_generator(call.func)) and not is_capturing(spared[0].device):
            generators, spared = [torch.Generator(spared[0].device)], []
            call = _with_generator(overload, call, generators[0])
        with left_as_found(spared):
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            result, reached = call(), _states(generators)
        for generator, state in zip(self.generators, reached, strict=True):
            if self.snapshot.spared_position(generator) is not None:
                self.snapshot.move(generator, state)
        return result, reached

    def draw_next(self, call: functools.partial[Any]) -> Any:
        """Makes a call that forward did not make from this line, as when a graph was compiled again."""
        positions = zip(self.generators, map(self.snapshot.spared_position, self.generators), strict=True)
        return self.draw(call, [it.get_state() if state is None else state for it, state in positions])[0]


@dataclass(frozen=True)
class RecordedDraw:
    """The RNG states before and after one operator. If it drew nothing, there are none."""

    before: Sequence[Tensor] = ()
    after: Sequence[Tensor] = ()

    @staticmethod
    def record(generators: Sequence[Any], call: Callable[[], Any]) -> tuple[RecordedDraw, Any]:
        before, result, after = _states(generators), call(), _states(generators)
        return RecordedDraw() if same_states(before, after) else RecordedDraw(before, after), result

    def repeat(self, source: DrawSource, call: functools.partial[Any], region: str) -> Any:
        if not self.before:
            return call()
        result, reached = source.draw(call, self.before)
        if not all(drew_alike(*map(host_bytes, it)) for it in zip(reached, self.before, self.after, strict=True)):
            raise drew_otherwise(region)
        return result


def _states(generators: Sequence[Any]) -> list[Tensor]:
    return [generator.get_state() for generator in generators]


@functools.cache
def _taking_a_generator(op: Any) -> Any:
    """The overload of one of PyTorch's operators that does the same with a given generator, if it has one."""
    if not is_built_in(op):
        return None
    overloads = (op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()))
    return next((it for it in overloads if "generator" in argument_names(it) and _others(it) == _others(op)), None)


def _others(op: Any) -> list[tuple[str, str]]:
    return [(formal.name, str(formal.type)) for formal in schema_of(op).arguments if formal.name != "generator"]


def _with_generator(overload: Any, call: functools.partial[Any], generator: torch.Generator) -> functools.partial[Any]:
    position = argument_names(overload).index("generator")
    if position < len(call.args):
        return functools.partial(
            overload, *call.args[:position], generator, *call.args[position + 1 :], **call.keywords
        )
    return functools.partial(overload, *call.args, **call.keywords | {"generator": generator})
