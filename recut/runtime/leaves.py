"""What a leaf tensor has besides its values: whether it needs a gradient, and the hooks on that gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from recut import compat


class Leaves:
    """A record of the leaves among some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._flags = [(tensor, tensor.requires_grad) for tensor in tensors if tensor.grad_fn is None]

    @contextlib.contextmanager
    def as_forward_saw(self, later: contextlib.ExitStack | None) -> Iterator[None]:
        """Freezes what was frozen, until `later` closes if it is given. Drops the hooks that a replay adds again."""
        trained = [(leaf, {key for hooks in _hooks(leaf) for key in hooks}) for leaf, flag in self._flags if flag]
        with contextlib.ExitStack() as undo:
            for leaf, flag in self._flags:
                if leaf.requires_grad != flag and leaf.grad_fn is None:
                    (later or undo).callback(leaf.requires_grad_, leaf.requires_grad)
                    leaf.requires_grad_(flag)
            try:
                yield
            finally:
                for leaf, known in trained:
                    for hooks in filter(None, _hooks(leaf)):
                        for key in hooks.keys() - known:
                            del hooks[key]


def _hooks(leaf: Tensor) -> tuple[dict[int, Any], ...]:
    return compat.gradient_hooks(leaf), compat.accumulation_hooks(leaf)
