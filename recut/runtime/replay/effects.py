"""Records all that a marked effect gives and changes, so that a replay can have that without calling it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.tensors import storage_key
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.runtime.snapshot import containers
from recut.runtime.snapshot.python_state import InputRef
from recut.runtime.snapshot.state import RegionState


@dataclass(frozen=True)
class _Copy:
    """The values of a tensor that the pass made. Each replay gets its own, since it may write to them."""

    values: Tensor
    has_graph: bool

    def give(self, region: str) -> Tensor:
        values = self.values.clone()
        return _Skipped.apply(values.requires_grad_(), region) if self.has_graph else values


class _Skipped(torch.autograd.Function):
    """Stands for an effect's graph, so that later ops save what they saved in forward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, region: str) -> Tensor:
        ctx.region = region
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise ReplayError(
            f"{ctx.region} is reentrant, and its gradient passes through a recut.effect, which a replay skips. "
            "Compute that tensor outside the effect, and pass it in."
        )


@dataclass(frozen=True)
class _Change:
    """What an effect did to one container. The rest of its content is the replay's own, which may have a graph."""

    container: Any
    added: Any  # a dict's new or changed entries, or the items that follow `kept`
    kept: int = 0  # how many of a sequence's first items stay
    removed: Set[Any] = frozenset()  # the keys that a dict lost

    @staticmethod
    def between(container: Any, old: Any, new: Any, keep: Callable[[Tensor], Any]) -> _Change:
        """`old` and `new` are its content before and after. `keep` gives what to record for a tensor."""
        if isinstance(new, dict):
            added = {key: value for key, value in new.items() if key not in old or old[key] is not value}
            return _Change(container, containers.substitute(added, Tensor, keep), removed=old.keys() - new.keys())
        # A set that has been rewound may list its items in another order.
        kept = 0 if isinstance(container, set) else [*map(operator.is_, old, new), False].index(False)
        return _Change(container, containers.substitute(new[kept:], Tensor, keep), kept)

    def repeat(self, give: Callable[[Any], Any]) -> None:
        """`give` is the inverse of `keep`."""
        now, added = containers.read_content(self.container), containers.substitute(self.added, (InputRef, _Copy), give)
        if isinstance(added, dict):
            content = {key: value for key, value in now.items() if key not in self.removed} | added
        else:
            content = now[: self.kept] + added
        containers.write_content(self.container, content)


class RecordedEffect:
    """One call of a function that `recut.effect` marks.

    It is made just before the call, during which its pass fills in `targets` and `made`. `is_local` says whether a
    storage is one that the pass has made.
    """

    def __init__(self, state: RegionState, region: str, arguments: Any, is_local: Callable[[int], bool]) -> None:
        self.targets: list[Tensor] = []
        self.made: set[int] = set()
        self._region = region
        self._running: Any = state, tensors_in(tree_leaves(arguments)), is_local
        self._before = [(container, containers.read_content(container)) for container, _ in state.contents()]

    def end(self, result: Any) -> None:
        """Completes the record, which from here on holds no tensor with a graph."""
        (state, given, is_local), self._running = self._running, None
        places = {id(tensor): InputRef(index) for index, tensor in enumerate(given)}

        def keep(tensor: Tensor) -> Any:
            is_own = tensor.grad_fn is not None or is_local(storage_key(tensor))
            return places.get(id(tensor)) or (_copy(tensor) if is_own else tensor)

        written = {storage_key(tensor) for tensor in self.targets} - self.made
        arguments = [tensor for tensor in given if storage_key(tensor) in written]
        written.difference_update(map(storage_key, arguments))
        if any(map(is_local, written)):
            raise ReplayError(
                f"an effect in {self._region} writes a tensor of that call which it was not given, so a replay could "
                "not repeat the write. Pass the tensor as an argument."
            )
        resident = [tensor for tensor in self.targets if storage_key(tensor) in written]
        self._writes = [(keep(tensor), _copy(tensor)) for tensor in (*arguments, *resident)]
        self.targets.clear()
        self._result, self._repeat_draws = tree_map_only(Tensor, keep, result), state.advance()
        after = ((container, old, containers.read_content(container)) for container, old in self._before)
        self._changes = [
            _Change.between(container, old, new, keep)
            for container, old, new in after
            if not containers.same_content(old, new)
        ]
        self._before.clear()

    def repeat(self, arguments: Any) -> Any:
        """Does to a replay what the call did to forward, and returns its result."""
        given = tensors_in(tree_leaves(arguments))

        def give(kept: Any) -> Any:
            if isinstance(kept, InputRef):
                return given[kept.index]
            return kept.give(self._region) if isinstance(kept, _Copy) else kept

        for target, value in self._writes:
            with torch.set_grad_enabled(value.has_graph and torch.is_grad_enabled()):
                give(target).copy_(give(value))
        for change in self._changes:
            change.repeat(give)
        self._repeat_draws()
        return tree_map_only((InputRef, _Copy), give, self._result)


def _copy(tensor: Tensor) -> _Copy:
    return _Copy(tensor.detach().clone(), tensor.grad_fn is not None)
