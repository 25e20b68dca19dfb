"""Computes the fake results of the nodes that a rewrite adds, once for all blocks that are alike.

An operator takes milliseconds on a fake tensor whose size depends on data. PyTorch's own cache does not help, since
each routed block has symbols of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import is_symbolic_tensor, sympy_expression
from recut.compat.operators import computing_fakes, fake_without_storage
from recut.passes.signatures import Signatures


class _Given(NamedTuple):
    """A symbolic size of a result, by its position among those of the call's arguments."""

    position: int


class _ResultLayout(NamedTuple):
    shape: tuple[int | _Given, ...]
    strides: tuple[int | _Given, ...]
    dtype: torch.dtype
    device: torch.device


class FakeResults:
    """The fake results of calls on the nodes of one graph."""

    def __init__(self, mode: Any, signatures: Signatures) -> None:
        self._mode, self._signatures = mode, signatures
        self._layouts: dict[Hashable, _ResultLayout | None] = {}
        self._tensors: dict[Hashable, Tensor] = {}

    def computed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A result with a storage of its own. AOTAutograd reads that of a tensor which forward saves."""
        values, named = fx.map_arg((args, kwargs), lambda source: source.meta[FAKE_VALUE])
        with computing_fakes(self._mode):
            return op(*values, **named)

    def described(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: fx.Node | None = None) -> Any:
        """A result that is right in all but its storage and its offset there, and that other nodes may share.

        `like` is a node whose result has some of the same sizes, which the arguments may only add up to.
        """
        key, sizes = self._signatures.of_arguments((args, kwargs, like)).key, _symbolic_sizes((args, kwargs, like))
        if (layout := self._layouts.get((op, key))) is None:
            result = self.computed(op, args, kwargs)
            self._layouts[op, key] = _layout_of(result, sizes)
            return result
        shape, strides = (
            [sizes[size.position] if isinstance(size, _Given) else size for size in some] for some in layout[:2]
        )
        signature = layout.dtype, layout.device, *map(sympy_expression, shape + strides)
        if signature not in self._tensors:
            self._tensors[signature] = fake_without_storage(self._mode, shape, strides, layout.dtype, layout.device)
        return self._tensors[signature]


def _symbolic_sizes(arguments: Any) -> list[torch.SymInt]:
    """Those that a signature counts as symbolic too, which leaves out one that has been specialised to a number."""
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    values = (node.meta[FAKE_VALUE] for node in nodes)
    numbers = ((*value.shape, *value.stride()) if is_symbolic_tensor(value) else (value,) for value in values)
    symbolic = (number for some in numbers for number in some if isinstance(number, torch.SymInt))
    return [number for number in symbolic if not isinstance(sympy_expression(number), int)]


def _layout_of(result: Any, sizes: Sequence[torch.SymInt]) -> _ResultLayout | None:
    """None unless the result is one tensor that starts its storage, and whose symbolic sizes are all among `sizes`."""
    if not isinstance(result, Tensor) or sympy_expression(result.storage_offset()) != 0:
        return None
    given = {sympy_expression(size): _Given(position) for position, size in enumerate(sizes)}
    shape, strides = (tuple(map(sympy_expression, some)) for some in (result.shape, result.stride()))
    if not all(isinstance(size, int) or size in given for size in (*shape, *strides)):
        return None
    shape, strides = (
        tuple(size if isinstance(size, int) else given[size] for size in some) for some in (shape, strides)
    )
    return _ResultLayout(shape, strides, result.dtype, result.device)
