"""Fake tensors that uncompiled code can run on, because the small ones know their values.

Between its blocks a model reads token ids, positions and masks, and chooses its path by them. So a small result that
follows from known values alone is computed on the CPU as well. A read of any other tensor finds zeros.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from recut.compat.modes import FakingMode
from recut.compat.tensors import PLAIN_TYPES

_MOST_INTEGERS = 1 << 24  # enough for the token ids of a batch
_MOST_FLOATS = 1 << 17
_TENSOR, _TOLIST = torch.tensor, FakeTensor.tolist
_CPU = torch.device("cpu")


class ValuedFakeMode(FakeTensorMode):
    """The mode of such tensors."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.has_guessed = False  # whether anything has read a tensor whose values are not known
        self._data: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by fake storage: a real one

    def copy_of(self, tensor: Tensor, device: torch.device) -> FakeTensor:
        """A fake leaf like a tensor, with its values if it has any."""
        with _disable_current_modes():
            blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            copy = FakeTensor(self, blank.requires_grad_(tensor.requires_grad), device)
            if tensor.is_cpu and not isinstance(tensor, FakeTensor) and _is_small(copy):
                self._remember(copy, tensor)
        return copy

    def dispatch(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self.in_kernel_invocation or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        try:
            result = super().dispatch(func, types, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            deciding = [tensor for tensor in inputs if not tensor.is_floating_point()] or inputs
            self.has_guessed |= any(tensor.untyped_storage() not in self._data for tensor in deciding)
            real = self._on_cpu(func, args, kwargs)
            return tree_map_only(Tensor, lambda tensor: self.copy_of(tensor, inputs[0].fake_device), real)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor)]
        if (func.is_view and inputs) or not made:
            return result
        is_computable = func.namespace == "aten" and "empty" not in func.__name__ and all(map(_is_small, made))
        if is_computable and all(tensor.untyped_storage() in self._data for tensor in inputs):
            values = (leaf for leaf in tree_leaves(self._on_cpu(func, args, kwargs)) if isinstance(leaf, Tensor))
            for fake, real in zip(made, values, strict=True):
                self._remember(fake, real)
        elif func._schema.is_mutable:
            for fake in made:
                self._data.pop(fake.untyped_storage(), None)
        return result

    def _on_cpu(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def real(leaf: Any) -> Any:
            if isinstance(leaf, FakeTensor):
                return self._values_of(leaf)
            return _CPU if isinstance(leaf, torch.device) else leaf

        with _disable_current_modes(), torch.no_grad():
            return func(*tree_map(real, args), **tree_map(real, dict(kwargs)))

    def _values_of(self, fake: FakeTensor) -> Tensor:
        zero = torch.zeros((), dtype=fake.dtype, device=_CPU)
        if (data := self._data.get(fake.untyped_storage())) is None:
            return zero.expand(fake.shape)
        return zero.set_(data, fake.storage_offset(), fake.shape, fake.stride())

    def _remember(self, fake: FakeTensor, real: Tensor) -> None:
        """A storage that is known already has just been written in place."""
        if (storage := fake.untyped_storage()) not in self._data:
            self._data[storage] = torch.UntypedStorage(storage.nbytes(), device=_CPU)
            with _disable_current_modes(), torch.no_grad():
                self._values_of(fake).copy_(real)

    @contextlib.contextmanager
    def beneath_observers(self) -> Iterator[None]:
        """Every new tensor is fake. Unlike under the mode itself, recut's own modes still see each operator."""
        trace_rules.get_torch_obj_rule_map()  # as in `fake_gpu`, before `torch.tensor` has a stand-in
        lifted_on_cpu = torch._C._only_lift_cpu_tensors()
        torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would copy to the device by itself
        PLAIN_TYPES.add(FakeTensor)
        try:
            with (
                FakingMode(self),
                torch.autograd.set_multithreading_enabled(False),  # an absent device has no thread
                mock.patch.object(torch, "tensor", _tensor),
                mock.patch.object(FakeTensor, "tolist", _tolist),
            ):
                yield
        finally:
            PLAIN_TYPES.discard(FakeTensor)
            torch._C._set_only_lift_cpu_tensors(lifted_on_cpu)


def _tolist(tensor: FakeTensor) -> Any:
    """PyTorch's own takes an operator for each element, and a model may ask for every token."""
    mode = tensor.fake_mode
    if not isinstance(mode, ValuedFakeMode) or tensor.untyped_storage() not in mode._data:
        return _TOLIST(tensor)
    with _disable_current_modes():
        return mode._values_of(tensor).tolist()


def _tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor` reads the tensors in a list out of every mode's sight."""
    if isinstance(data, list | tuple) and not torch.compiler.is_compiling():
        data = tree_map_only(FakeTensor, FakeTensor.item, data)
    return _TENSOR(data, *args, **kwargs)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS)
