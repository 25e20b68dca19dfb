"""Replays each random draw from the state that it had in forward, since another thread may use the same generator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import compat
from recut.errors import ReplayError
from recut.runtime.ambient import default_generator


def generator_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: Sequence[Tensor]) -> Any:
    """The generator from which a seeded operator draws; None for attention without dropout."""
    given = compat.named_arguments(op, args, kwargs)
    if given.get("dropout_p") == 0:
        return None
    device = torch.device(given.get("device") or (inputs[0].device if inputs else "cpu"))
    return given.get("generator") or default_generator(device)


@dataclass(frozen=True)
class Draw:
    """A generator's states on either side of one operator."""

    before: Tensor
    after: Tensor

    @staticmethod
    def record(generator: Any, call: Callable[[], Any]) -> tuple[Draw, Any]:
        before, result = generator.get_state(), call()
        return Draw(before, generator.get_state()), result

    def repeat(self, generator: Any, call: Callable[[], Any], region: str) -> Any:
        generator.set_state(self.before)
        result = call()
        if not torch.equal(generator.get_state(), self.after):
            raise ReplayError(
                f"the replay of {region} did not draw the random numbers that its forward drew. If another thread "
                "draws at the same time, give that thread a torch.Generator of its own."
            )
        return result
