"""Saved-tensor hooks: how recut holds what autograd saves outside a compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recut.compat.frames import never_compiled
from recut.compat.tensors import set_version_counter, version_of


class SavedTensor:
    """A tensor that backward will read. Autograd checks no version under hooks, so this does."""

    __slots__ = ("__weakref__", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, version_of(tensor)

    def settle(self, is_passing: Callable[[Tensor], bool] | None = None) -> SavedTensor:
        """Detaches the tensor from its graph, which may hold this very object. Copies it if `is_passing` says so."""
        self._tensor = self._tensor.detach()
        if is_passing is not None and version_of(self._tensor) == self._version and is_passing(self._tensor):
            self._tensor = self._tensor.clone()
            self._version = version_of(self._tensor)
        return self

    def unpack(self) -> Tensor:
        if version_of(self._tensor) != self._version:
            raise modified_in_place(self._tensor, self._version)
        return self._tensor


def modified_in_place(tensor: Tensor, version: int) -> RuntimeError:
    """Autograd's own error for a saved tensor that has been written since."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {version_of(tensor)}; "
        f"expected version {version} instead."
    )


class HookedTensor:
    """A tensor that is kept from forward to backward, through the saved-tensor hooks that are in force, if any."""

    __slots__ = ("_packed", "_unpack")

    def __init__(self, tensor: Tensor, hooks: Any, checked: bool = True) -> None:
        """`hooks` is what `current_saved_tensors_hooks` gave. Unless `checked`, the caller sees to later writes."""
        if hooks is not None:
            with torch.no_grad():
                alias = tensor.detach() if checked else tensor.data  # `data` has a version counter of its own
                set_version_counter(alias, version_of(tensor))
                self._packed, self._unpack = hooks[0](alias), hooks[1]
        elif checked:
            self._packed, self._unpack = SavedTensor(tensor).settle(), SavedTensor.unpack
        else:
            self._packed, self._unpack = tensor.detach(), Tensor.detach

    def unpack(self) -> Tensor:
        return self._unpack(self._packed)  # type: ignore[no-any-return]


class RemadeView:
    """Stands for a saved tensor whose whole storage `remake` gives again in backward."""

    def __init__(self, remake: Callable[[], Tensor], like: Tensor) -> None:
        self._remake, self._layout = remake, (like.shape, like.stride(), like.storage_offset())

    def unpack(self) -> Tensor:
        return self._remake().as_strided(*self._layout)


def replace_save(handle: Any, substitute: Any) -> None:
    """Makes autograd drop a tensor that it has already saved, and ask `substitute.unpack()` for it instead."""
    handle.register_hooks(lambda _: substitute, unpack_hook)


@never_compiled
def unpack_hook(saved: Any) -> Tensor:
    """The unpack hook for anything here."""
    return saved.unpack()  # type: ignore[no-any-return]
