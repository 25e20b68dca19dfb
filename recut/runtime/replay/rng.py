"""Replays each random draw from the state that it had in forward, since another thread may use the same generator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from recut.compat.tensors import host_bytes
from recut.ops.generators import drew_alike, drew_otherwise, same_states


@dataclass(frozen=True)
class RecordedDraw:
    """The RNG states before and after one operator. If it drew nothing, there are none."""

    before: Sequence[Tensor] = ()
    after: Sequence[Tensor] = ()

    @staticmethod
    def record(generators: Sequence[Any], call: Callable[[], Any]) -> tuple[RecordedDraw, Any]:
        before, result, after = _states(generators), call(), _states(generators)
        return RecordedDraw() if same_states(before, after) else RecordedDraw(before, after), result

    def repeat(self, generators: Sequence[Any], call: Callable[[], Any], region: str) -> Any:
        if not self.before:
            return call()
        for generator, state in zip(generators, self.before, strict=True):
            generator.set_state(state)
        result = call()
        reached = zip(_states(generators), self.before, self.after, strict=True)
        if not all(drew_alike(*map(host_bytes, states)) for states in reached):
            raise drew_otherwise(region)
        return result


def _states(generators: Sequence[Any]) -> list[Tensor]:
    return [generator.get_state() for generator in generators]
