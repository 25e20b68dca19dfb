"""Keeps the source of a cheap tensor instead of the tensor, in uncompiled code around a router and its experts.

That covers the router's FP32 cast and the unpermute, which have no module of their own for a wrapper to go around.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import (
    current_saved_tensors_hooks,
    next_sequence_number,
    nodes_since,
    retains_graph,
    saved_tensors_of,
)
from recut.compat.frames import never_compiled
from recut.compat.modes import ObserverMode
from recut.compat.tensors import storage_key, version_of
from recut.ops.call import tensors_in
from recut.runtime.replay.region_call import link_to
from recut.runtime.saved_tensors import HookedTensor, RemadeView, replace_save, unpack_hook

_CAST = torch.ops.aten._to_copy.default
_GATHERS = (torch.ops.aten.index.Tensor, torch.ops.aten.index_select.default, torch.ops.aten.gather.default)


class _Derived:
    """A tensor that backward computes from what was kept, once for all of its readers."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute = compute
        self._value: Tensor | None = None

    def get(self) -> Tensor:
        value = self._compute() if self._value is None else self._value
        self._value = None if retains_graph() else value
        return value


class Rederiver(ObserverMode):
    """Watches one call of a routed layer for casts to derive again.

    With `unpermutes`, gathers after the experts too.
    """

    def __init__(self, unpermutes: bool) -> None:
        super().__init__()
        self._unpermutes, self._after_experts = unpermutes, False
        self._hooks = current_saved_tensors_hooks()
        self._recipes: dict[int, tuple[weakref.ref[Any], torch.dtype, Callable[[], _Derived | None]]] = {}

    def run(self, call: Callable[[], Any]) -> Any:
        """Hooks on every save would break a Function that reads `.grad` from a leaf that it saved.

        So unless hooks are in force already, they are set afterwards, on just the saves that they replace.
        """
        began = next_sequence_number()
        hooks = saved_tensors_hooks(self._pack, unpack_hook) if self._hooks else contextlib.nullcontext()
        try:
            with scope.entered(rederiver=self), hooks, self:
                result = call()
            if self._recipes and not self._hooks:
                for node in nodes_since(tensors_in(tree_leaves(result)), began):
                    for tensor, handle in saved_tensors_of(node):
                        if (view := self._view(tensor)) is not None:
                            replace_save(handle, view)
            return result
        finally:
            self._recipes.clear()

    def experts_returned(self, result: Any) -> None:
        """From here on, gathers unpermute. Wrapped experts give their output again when they replay."""
        self._after_experts = self._unpermutes
        for tensor in tensors_in([result]) if self._unpermutes else ():
            if (link := link_to(tensor)) is not None and tensor.untyped_storage().nbytes() == tensor.nbytes:
                self._remember(tensor, functools.partial(_Derived, link.unpack))

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        # Grad mode is off inside an autograd Function or a compiled graph, whose kernels may overwrite their inputs.
        if (op is _CAST or (self._after_experts and op in _GATHERS)) and torch.is_grad_enabled():
            source = args[0]
            widens = source.is_floating_point() and result.is_floating_point() and result.itemsize > source.itemsize
            gathers = op is not _CAST and source.is_floating_point() and source.nbytes <= result.nbytes
            if (widens or gathers) and source.device == result.device and scope.current.rederiver is self:
                versions = [version_of(tensor) for tensor in tensors_in(args)]
                self._remember(result, functools.partial(self._derive, op, args, kwargs, versions))
        return result

    def _remember(self, tensor: Tensor, recipe: Callable[[], _Derived | None]) -> None:
        key, recipes = storage_key(tensor), self._recipes
        recipes[key] = (
            weakref.ref(tensor.untyped_storage(), lambda _: recipes.pop(key, None)),
            tensor.dtype,
            functools.cache(recipe),
        )

    def _derive(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], versions: list[int]) -> _Derived | None:
        if versions != [version_of(tensor) for tensor in tensors_in(args)]:
            return None
        packed = tree_map_only(Tensor, self._pack, args)

        def compute() -> Tensor:
            unpacked = tree_map_only((HookedTensor, RemadeView), unpack_hook, packed)
            with torch.no_grad():
                return op(*unpacked, **kwargs)  # type: ignore[no-any-return]

        return _Derived(compute)

    @never_compiled
    def _pack(self, tensor: Tensor) -> HookedTensor | RemadeView:
        return self._view(tensor) or HookedTensor(tensor, self._hooks)

    def _view(self, tensor: Tensor) -> RemadeView | None:
        if tensor.requires_grad and tensor.is_leaf:
            return None
        known = self._recipes.get(storage_key(tensor)) if type(tensor) is Tensor else None
        as_made = known and version_of(tensor) == 0 and tensor.dtype == known[1]
        derived = known[2]() if known and as_made else None
        return None if derived is None else RemadeView(derived.get, tensor)


def may_cast(args: Any, kwargs: Any) -> bool:
    """Whether a call's activations may be narrower than FP32."""
    tensors = tensors_in([*args, *kwargs.values()])
    autocast = (
        torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type) for x in tensors
    )
    return any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors) or any(autocast)
