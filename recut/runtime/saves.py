"""The one place where recut packs and unpacks what autograd saves outside a compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recut import compat


class Saved:
    """A tensor that backward will read. Autograd checks no version under hooks, so this does."""

    __slots__ = ("__weakref__", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, compat.version(tensor)

    def settle(self, is_passing: Callable[[Tensor], bool] | None = None) -> Saved:
        """Lets go of the tensor's graph, which may hold this very object. Copies a tensor that `is_passing`."""
        self._tensor = self._tensor.detach()
        if is_passing is not None and compat.version(self._tensor) == self._version and is_passing(self._tensor):
            self._tensor = self._tensor.clone()
            self._version = compat.version(self._tensor)
        return self

    def unpack(self) -> Tensor:
        if compat.version(self._tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._tensor.dtype} tensor of shape {tuple(self._tensor.shape)} is at version "
                f"{compat.version(self._tensor)}; expected version {self._version} instead."
            )
        return self._tensor


class Kept:
    """A tensor that is kept from forward to backward, through the saved-tensor hooks that are in force, if any."""

    __slots__ = ("_packed", "_unpack")

    def __init__(self, tensor: Tensor, hooks: Any, checked: bool = True) -> None:
        """`hooks` is what `compat.saved_tensor_hooks` gave. Unless `checked`, the caller sees to later writes."""
        if hooks is not None:
            with torch.no_grad():
                alias = tensor.detach() if checked else tensor.data  # `data` has a version counter of its own
                compat.set_version(alias, compat.version(tensor))
                self._packed, self._unpack = hooks[0](alias), hooks[1]
        elif checked:
            self._packed, self._unpack = Saved(tensor).settle(), Saved.unpack
        else:
            self._packed, self._unpack = tensor.detach(), Tensor.detach

    def unpack(self) -> Tensor:
        return self._unpack(self._packed)  # type: ignore[no-any-return]


def replace_save(handle: Any, substitute: Any) -> None:
    """Makes autograd drop a tensor that it has already saved, and ask `substitute.unpack()` for it instead."""
    handle.register_hooks(lambda _: substitute, unpack)


@compat.never_compiled
def unpack(saved: Any) -> Tensor:
    """The unpack hook for anything here."""
    return saved.unpack()  # type: ignore[no-any-return]
