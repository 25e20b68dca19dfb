"""What a leaf tensor has besides its storage: whether it needs a gradient, that gradient, and the hooks on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from recut.compat.autograd import accumulation_hooks, gradient_hooks
from recut.compat.tensors import may_step_in_backward, version_of
from recut.errors import ReplayError


class LeafState:
    """A record of the leaves among some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._flags = [(tensor, tensor.requires_grad) for tensor in tensors if tensor.grad_fn is None]
        self._sparse = [(leaf, version_of(leaf)) for leaf, _ in self._flags if leaf.layout is not torch.strided]
        self._accumulating = [(leaf, _gradient_state(leaf)) for leaf, flag in self._flags if flag]

    def seal(self) -> None:
        """Ends the record. Only the leaves whose `.grad` forward has changed, as a backward inside it does, stay."""
        self._accumulating = [(leaf, state) for leaf, state in self._accumulating if _gradient_state(leaf) != state]

    def with_new_history(self) -> list[Tensor]:
        """Those that a write in place has since given an autograd graph, as one does a cache that is filled."""
        return [tensor for tensor, _ in self._flags if tensor.grad_fn is not None]

    def may_step(self) -> bool:
        """Whether a hook may change any of the leaves when its gradient arrives."""
        return any(flag and may_step_in_backward(leaf) for leaf, flag in self._flags)

    @contextlib.contextmanager
    def restored(self, region: str, later: contextlib.ExitStack | None) -> Iterator[None]:
        """Freezes what was frozen, until `later` closes if it is given. Drops the gradients and hooks of a replay."""
        if any(version_of(leaf) != version for leaf, version in self._sparse):
            raise ReplayError(
                f"{region} can reach a sparse tensor that was modified in place, which a replay cannot rewind. "
                "Write to a copy (`x = x + y`, not `x += y`)."
            )
        with contextlib.ExitStack() as undo:
            undo.callback(_keep_only, [(leaf, [*map(set, _hooks(leaf))]) for leaf, flag in self._flags if flag])
            for leaf, flag in self._flags:
                if leaf.requires_grad != flag and leaf.is_leaf:
                    (later or undo).callback(leaf.requires_grad_, leaf.requires_grad)
                    leaf.requires_grad_(flag)
            for leaf, _ in self._accumulating:
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            yield


def _gradient_state(leaf: Tensor) -> tuple[int, int] | None:
    return None if (grad := leaf.grad) is None else (id(grad), version_of(grad))


def _keep_only(known: Iterable[tuple[Tensor, list[set[int]]]]) -> None:
    for leaf, keys_by_kind in known:
        for hooks, keys in zip(_hooks(leaf), keys_by_kind, strict=True):
            for key in hooks.keys() - keys:
                del hooks[key]


def _hooks(leaf: Tensor) -> tuple[dict[int, Any], ...]:
    return gradient_hooks(leaf), accumulation_hooks(leaf)
