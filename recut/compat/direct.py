"""Sends recut's own operators straight to their kernels."""

from __future__ import annotations

import functools

import torch

_SKIPPED_KEYS = "Python PythonTLSSnapshot AutocastCPU AutocastCUDA AutogradFunctionality AutogradOther ADInplaceOrView"
_SKIPPED = functools.reduce(
    torch._C.DispatchKeySet.add,
    (getattr(torch._C.DispatchKey, name) for name in _SKIPPED_KEYS.split()),
    torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined),
)


class DirectDispatch:
    """A context in which operators reach no mode, autocast or autograd. It is cheap enough for every saved tensor."""

    __slots__ = ("_dispatch", "_functions")

    def __enter__(self) -> None:
        self._functions, self._dispatch = torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_SKIPPED)
        self._functions.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *error: object) -> None:
        self._dispatch.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)
