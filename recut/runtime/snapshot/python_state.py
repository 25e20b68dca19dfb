"""The Python state that a call can reach: attributes, containers and closures, recorded so that it can be put back."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from recut.compat.modules import MODULE_INTERNALS, MODULE_STATE, MODULE_WEIGHTS, is_fsdp_managed
from recut.compat.tensors import has_own_dispatch
from recut.integrations import BUFFER_ATTRIBUTES, SERVICE_ATTRIBUTES, SERVICE_MODULES, gathers_at_each_call
from recut.ops import SMALL_BYTES
from recut.runtime.snapshot.containers import ARRAYS, Slots, own_attribute, read_content

_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_IMMUTABLE = (tuple, frozenset)
_MUTABLE = (dict, list, set, collections.deque)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_WEAK = (weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes)
ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_STATE_AND_WEIGHTS = (*MODULE_STATE, MODULE_WEIGHTS)
_PASSED_OVER = MODULE_INTERNALS | BUFFER_ATTRIBUTES | SERVICE_ATTRIBUTES
# Their objects are services, such as loggers, queues and process groups, and not a model's state.
_SERVICES = (sys.stdlib_module_names - {"types", "argparse", "collections"}) | {"torch", "recut", "numpy", "sympy"}


@dataclass(frozen=True, slots=True)
class InputRef:
    """Stands for one of a region's inputs, which has an autograd graph that a snapshot must not keep alive."""

    index: int


class Proxy:
    """An object of recut's own that stands in front of a user's, and that the search looks through."""

    def wrapped(self) -> Iterable[Any]:
        raise NotImplementedError


class ReachableState:
    """The Python objects that can be reached from some roots, with a shallow copy of each container among them.

    Globals and class attributes are left to `NamedState`. `is_opaque` picks the classes whose objects are listed and
    not entered.
    """

    def __init__(self, is_opaque: Callable[[type], bool] = lambda _: False) -> None:
        self.copies: list[tuple[Any, Any]] = []  # each container with its content
        self.empty_dicts: list[dict[Any, Any]] = []  # most of a module's are, and need no copy
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self.opaque: list[object] = []
        self.code: list[Any] = []  # functions, Python modules, and classes, with those of the objects
        self.services: list[object] = []  # the other objects that were not entered
        self.is_opaque = is_opaque
        self.seen: set[int] = set()

    @property
    def contents(self) -> list[tuple[Any, Any]]:
        """Every container with its content."""
        return [*self.copies, *((container, {}) for container in self.empty_dicts)]

    def add(self, roots: Iterable[Any]) -> ReachableState:
        worklist, seen = list(roots), self.seen
        while worklist:
            value = worklist.pop()
            if (kind := type(value)) not in ATOMS and (key := id(value)) not in seen:
                seen.add(key)
                worklist += self.record(value) if kind is dict or kind is list else self._enter(value)
        return self

    def record(self, container: Any) -> Iterable[Any]:
        """Copies a container's content, and returns the objects in it."""
        if type(container) is dict and not container:
            self.empty_dicts.append(container)
            return ()
        content = read_content(container)
        self.copies.append((container, content))
        return content.values() if isinstance(content, dict) else content

    def _enter(self, value: Any) -> Iterable[Any]:
        """Goes by the object's class alone, since even `isinstance` may run a proxy's code."""
        kind: Any = type(value)
        if issubclass(kind, nn.Module):
            return self._module(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if kind in _WEAK:
            return _referent(value)
        if issubclass(kind, _IMMUTABLE):
            return value  # type: ignore[no-any-return]
        if issubclass(kind, _MUTABLE):
            return [*self.record(value), own_attribute(value, "__dict__") or None]
        if kind in ARRAYS:
            if _may_be_state(value):
                self.record(value)
        elif issubclass(kind, threading.local):
            return self.record(value) if is_users_local(kind) else ()
        elif issubclass(kind, _GENERATORS):
            self.generators.append(value)
        elif issubclass(kind, _FUNCTIONS):
            return self._function(value)
        elif issubclass(kind, types.CellType):
            return self.record(Slots(value, ("cell_contents",)))
        elif issubclass(kind, Proxy):
            return value.wrapped()  # type: ignore[no-any-return]
        elif issubclass(kind, type | types.ModuleType):
            self.code.append(value)
        elif self.is_opaque(kind):
            self.opaque.append(value)
        elif (slots := _state_slots(kind)) is not None:
            self.code.append(kind)
            return [own_attribute(value, "__dict__"), *(self.record(Slots(value, slots)) if slots else ())]
        else:
            self.services.append(value)
        return ()

    def _tensor(self, tensor: Tensor) -> Iterable[Any]:
        self.tensors.append(tensor)
        if (attributes := attributes_of(tensor)) is None:
            return ()
        values = self.record(attributes)
        # A weight's own tensors and objects are its optimizer's: a backward may be adding to `main_grad`.
        return [value for value in values if type(value) in _MUTABLE] if isinstance(tensor, nn.Parameter) else values

    def _module(self, module: nn.Module) -> Iterable[Any]:
        self.modules.append(module)
        self.code.append(type(module))
        own = vars(module)
        if _is_within(type(module).__module__, SERVICE_MODULES):  # an engine, of which only the model is state
            return list(module.children())
        self.seen.add(id(own))
        self.copies.append((own, own.copy()))
        found = [value for name, value in own.items() if name not in _PASSED_OVER]
        if self.is_opaque(type(module)):
            self.opaque.append(module)
        # FSDP swaps parameters between the passes, and has put the right ones back by the time of a replay.
        for held in map(own.get, MODULE_STATE if is_fsdp_managed(module) else _STATE_AND_WEIGHTS):
            if isinstance(held, dict):
                if held:
                    found += self.record(held)
                else:
                    self.empty_dicts.append(held)
        return found

    def _function(self, function: Any) -> Iterable[Any]:
        if isinstance(function, functools.partial):
            return function.func, function.args, function.keywords
        if isinstance(function, types.MethodType):
            return function.__self__, function.__func__
        if is_service(str(function.__globals__.get("__name__"))):
            return (getattr(function, "__wrapped__", None),)
        self.code.append(function)
        return [*(function.__closure__ or ()), function.__defaults__]


def attributes_of(tensor: Tensor) -> dict[str, Any] | None:
    """A tensor's `__dict__`, unless that holds its data, as a wrapper subclass's does, or an engine's records."""
    attributes = vars(tensor)
    return None if has_own_dispatch(type(tensor)) or (attributes and gathers_at_each_call(tensor)) else attributes


def share_attributes(substitute: Tensor, attributes: dict[str, Any] | None) -> None:
    """Gives a tensor that takes another's place what `attributes_of` gave for that one."""
    if attributes is not None:
        substitute.__dict__ = attributes


def _referent(weak: Any) -> list[Any]:
    """What a weak reference or proxy leads to, if that lives. A tensor is left out, since it would be kept."""
    with contextlib.suppress(ReferenceError):
        referent = weak.__getattribute__.__self__ if type(weak) in weakref.ProxyTypes else weak()
        return [] if issubclass(type(referent), Tensor) else [referent]
    return []


def _may_be_state(values: Any) -> bool:
    """Whether an array can be written, and is small enough to copy at each call."""
    if isinstance(values, numpy.ndarray):
        return values.flags.writeable and values.nbytes <= SMALL_BYTES
    return memoryview(values).nbytes <= SMALL_BYTES


@functools.lru_cache(maxsize=4096)
def is_service(module: str) -> bool:
    """Whether a Python module's objects are services, and not a model's state."""
    return module.partition(".")[0] in _SERVICES or _is_within(module, SERVICE_MODULES)


@functools.lru_cache(maxsize=4096)
def _is_within(module: str, packages: frozenset[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def is_users_local(kind: type) -> bool:
    """Whether a class is `threading.local`, or a subclass that is no service's."""
    return kind is threading.local or (issubclass(kind, threading.local) and not is_service(kind.__module__))


@functools.lru_cache(maxsize=4096)
def _state_slots(kind: type) -> tuple[str, ...] | None:
    """The slots of a class whose instances hold state; None for any other class."""
    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing", "collections.abc")]
    if issubclass(kind, type | enum.Enum) or not bases or any(is_service(base.__module__) for base in bases):
        return None
    members = ((name, member) for base in bases for name, member in vars(base).items())
    return tuple(
        name for name, member in members if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"
    )
