"""Sends recut's own operators straight to their kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
_SKIPPED_KEYS = "Python PythonTLSSnapshot AutocastCPU AutocastCUDA AutogradFunctionality AutogradOther ADInplaceOrView"
_SKIPPED = functools.reduce(
    torch._C.DispatchKeySet.add,
    (getattr(torch._C.DispatchKey, name) for name in _SKIPPED_KEYS.split()),
    torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined),
)
_without_functions, _without_keys = torch._C.DisableTorchFunction, torch._C._ExcludeDispatchKeyGuard

# Joins tensors of one dtype into a vector, with no Python for each.
flatten_together: Callable[[list[Tensor]], Tensor] = torch._C._nn.flatten_dense_tensors


def call_directly(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls a function whose operators reach no mode, autocast or autograd."""
    with _without_functions(), _without_keys(_SKIPPED):
        return function(*args)
