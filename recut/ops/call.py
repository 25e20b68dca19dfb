"""One call of an operator, on a graph's fake tensors or on the real ones that a wrapper sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import OpOverload
from recut.compat.modes import named_arguments
from recut.compat.nodes import size_hint

_UNKNOWN_SIZE = 1 << 12  # taken for a size that depends on data


@dataclass
class OpCall:
    """An operator with its arguments and what it made. Nothing here reads a tensor's values."""

    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    returned: Any = None  # what the operator returned, as it is
    inputs: Sequence[Tensor] = ()  # the tensors whose values it reads
    results: Sequence[Tensor] = ()  # the tensors that it returns, then any others that it writes
    unread: Collection[int] = ()  # the positions of results that nothing reads, where that is known

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments by their names in the schema, with defaults. A higher-order operator has only keywords."""
        if not isinstance(self.op, OpOverload):
            return dict(self.kwargs)
        return named_arguments(self.op, self.args, dict(self.kwargs))

    def argument(self, *spellings: str) -> Any:
        """The first of these arguments that the call has, or None."""
        return next((self.arguments[name] for name in spellings if self.arguments.get(name) is not None), None)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, dict):  # as a Triton kernel takes and returns them
            found += tensors_in(value.values())
    return found


def is_discrete(tensor: Tensor) -> bool:
    """Whether a tensor holds integers or booleans."""
    return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def element_count(tensor: Tensor) -> int:
    """A tensor's elements, with each symbolic size at its traced value, or at a guess if it depends on data."""
    sizes = (size if isinstance(size, int) else size_hint(size) for size in tensor.shape)
    return math.prod(_UNKNOWN_SIZE if size is None else size for size in sizes)


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as the planner's graph spells it."""
    return str(dtype).removeprefix("torch.")
