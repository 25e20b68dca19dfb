"""Answers what autograd's engine asks of CUDA, from C++, on a machine with no driver.

The engine refuses a CUDA gradient, even a fake one, unless CUDA is built in, has a context and has a device guard that
names a stream. PyTorch lets Python supply those only for a custom backend. So a custom backend's guard goes into CUDA's
place in the table of guards, and two virtual methods of the CUDA hooks are replaced. It takes no compiler.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_KINDS: Any = torch._C._autograd.DeviceType
_ROOT = Path(torch.__file__).parent
_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry, by device type
_GET_HOOKS = "_ZN2at6detail12getCUDAHooksEv"  # at::detail::getCUDAHooks()
# The first virtual methods of the hooks. A destructor takes two slots.
_METHODS = ["~AcceleratorHooksInterface", "isBuilt", "isAvailable", "hasPrimaryContext"]
_IS_BUILT, _HAS_PRIMARY_CONTEXT = 2, 4
_PREFIX, _SLOTS = 2, 128  # the words before a table of virtual methods, and more than the hooks have in it
_YES = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)


@functools.cache
def is_supported() -> bool:
    """Whether this build has the symbols, and its own header lays the hooks out as `installed` expects."""
    if sys.platform not in ("linux", "darwin") or not hasattr(torch._C, "_acc") or torch.accelerator.is_available():
        return False
    try:
        header = (_ROOT / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
        is_free = _hooks() and not _guards()[int(_KINDS.PrivateUse1)]
    except (OSError, ValueError, AttributeError):
        return False
    return bool(is_free) and re.findall(r"\bvirtual [^(]*?([~\w]+)\(", header)[: len(_METHODS)] == _METHODS


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """CUDA is the accelerator, with one device and one stream. `is_supported` must hold."""
    with torch.enable_grad():  # the first backward starts a thread for each device, and this one must get none
        torch.zeros((), device="cpu", requires_grad=True).backward()
    guards, cuda, hooks = _guards(), int(_KINDS.CUDA), _hooks()
    real_guard, real_methods = guards[cuda], hooks.value
    word = ctypes.sizeof(ctypes.c_void_p)
    methods = (ctypes.c_void_p * (_PREFIX + _SLOTS))()
    ctypes.memmove(methods, real_methods - _PREFIX * word, ctypes.sizeof(methods))
    methods[_PREFIX + _IS_BUILT] = methods[_PREFIX + _HAS_PRIMARY_CONTEXT] = ctypes.cast(_YES, ctypes.c_void_p)
    guards[cuda], hooks.value = _idle_guard()[0], ctypes.addressof(methods) + _PREFIX * word
    try:
        yield
    finally:
        guards[cuda], hooks.value = real_guard, real_methods


@functools.cache
def _idle_guard() -> tuple[int, object]:
    """The address of a CUDA device guard that does nothing, and the object that owns it."""
    backend = torch._C._acc
    guard = type("IdleGuard", (backend.DeviceGuard,), {"type_": lambda self: _KINDS.CUDA})()
    backend.register_python_privateuseone_device_guard(guard)
    guards, custom = _guards(), int(_KINDS.PrivateUse1)
    address: int = guards[custom]
    guards[custom] = None
    return address, guard


def _guards() -> Any:
    count = int(_KINDS.PrivateUse1) + 1
    return (ctypes.c_void_p * count).in_dll(_library("c10"), _GUARDS)


def _hooks() -> Any:
    """The CUDA hooks' pointer to their virtual methods."""
    get_hooks = _library("torch_cpu")[_GET_HOOKS]
    get_hooks.restype = ctypes.c_void_p
    return ctypes.c_void_p.from_address(get_hooks())


def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_ROOT / "lib" / f"lib{name}.{'dylib' if sys.platform == 'darwin' else 'so'}"))
