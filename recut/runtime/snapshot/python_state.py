"""The Python state that a call can reach: attributes, containers and closures, recorded so that it can be put back."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import enum
import functools
import operator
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
from recut.compat.tensors import PLAIN_TYPES
from recut.integrations import BUFFER_ATTRIBUTES
from recut.ops import SMALL_BYTES

_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_ARRAYS = (numpy.ndarray, array.array, bytearray)
_WEAK = (weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes)
_ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_PASSED_OVER = MODULE_INTERNALS | BUFFER_ATTRIBUTES
# Their objects are services, such as loggers, queues and process groups, and not a model's state.
_SERVICES = (sys.stdlib_module_names - {"types", "argparse", "collections"}) | {"torch", "recut", "numpy", "sympy"}


@dataclass(frozen=True, slots=True)
class InputRef:
    """Stands for one of a region's inputs, which has an autograd graph that a snapshot must not keep alive."""

    index: int


@dataclass(frozen=True, slots=True)
class _Slots:
    """An object's `__slots__`, or a closure's cell, as a container."""

    owner: object
    names: tuple[str, ...]


class Proxy:
    """An object of recut's own that stands in front of a user's, and that the search looks through."""

    def wrapped(self) -> Iterable[Any]:
        raise NotImplementedError


def read_content(container: Any) -> Any:
    """A shallow copy of a container's content: a dict or a list. An array's content is one copy of it."""
    if isinstance(container, dict):
        if not dict.__len__(container):
            return {}
        return dict(container.items()) if isinstance(container, collections.OrderedDict) else dict.copy(container)
    if isinstance(container, threading.local):  # what it holds for this thread, which may not be forward's
        return dict(vars(container))
    if isinstance(container, _Slots):
        return {name: value for name in container.names if (value := _slot(container.owner, name)) is not _Slots}
    return [copy.copy(container)] if isinstance(container, _ARRAYS) else list(container)


def _slot(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # unset
        return _Slots


def same_content(one: Any, other: Any) -> bool:
    """Whether two contents hold the very same objects."""
    if not one and not other:  # as most of a module's containers are
        return True
    if len(one) != len(other) or not all(map(operator.is_, one, other)):
        return False
    return not isinstance(one, dict) or all(map(operator.is_, one.values(), other.values()))


def write_content(container: Any, content: Any) -> None:
    """Gives a container this content, past any checks of its subclass."""
    if isinstance(container, dict):
        base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        for key in [key for key in base.keys(container) if key not in content]:
            base.__delitem__(container, key)
        if not all(map(operator.is_, base.keys(container), content)):
            base.clear(container)
        for key, value in content.items():
            base.__setitem__(container, key, value)
    elif isinstance(container, threading.local):
        write_content(vars(container), content)
    elif isinstance(container, _Slots):
        for name in read_content(container).keys() - content.keys():
            object.__delattr__(container.owner, name)
        for name, value in content.items():
            object.__setattr__(container.owner, name, value)
    elif isinstance(container, _ARRAYS):
        whole: Any = ... if isinstance(container, numpy.ndarray) else slice(None)
        container[whole] = content[0]
    else:
        container.clear()
        container.update(content) if isinstance(container, set) else container.extend(content)


def substitute(content: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """A content in which `replace` has mapped each object of one kind, inside tuples too."""
    if isinstance(content, dict):
        return {key: _substituted(value, kind, replace) for key, value in content.items()}
    return [_substituted(value, kind, replace) for value in content]


def _substituted(value: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, tuple) and not same_content(parts := substitute(value, kind, replace), value):
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


class ReachableState:
    """The Python objects that can be reached from some roots, with a shallow copy of each container among them.

    Globals and classes are out of reach, apart from modules and thread locals. `is_opaque` picks the classes whose
    objects are listed and not entered.
    """

    def __init__(self, is_opaque: Callable[[type], bool]) -> None:
        self.contents: list[tuple[Any, Any]] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self.opaque: list[object] = []
        self.is_opaque = is_opaque
        self._seen: set[int] = set()

    def add(self, roots: Iterable[Any]) -> ReachableState:
        worklist, seen = list(roots), self._seen
        while worklist:
            value = worklist.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                worklist += self._enter(value)
        return self

    def _record(self, container: Any) -> Iterable[Any]:
        content = read_content(container)
        self.contents.append((container, content))
        return content.values() if isinstance(content, dict) else content

    def _enter(self, value: Any) -> Iterable[Any]:
        kind: type = type(value)
        if kind in _WEAK:
            return _referent(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if vars(value) and kind in PLAIN_TYPES and value.grad_fn is None:
                self._record(vars(value))  # and no further: a backward may be adding to a weight's `main_grad`
        elif isinstance(value, nn.Module):
            return self._module(value)
        elif isinstance(value, tuple | frozenset):
            return value
        elif isinstance(value, dict | list | set | collections.deque):
            return [*self._record(value), getattr(value, "__dict__", None) or None]
        elif kind in _ARRAYS:
            if _may_be_state(value):
                self._record(value)
        elif isinstance(value, threading.local):
            return self._record(value) if is_users_local(kind) else ()
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            return self._function(value)
        elif isinstance(value, types.CellType):
            return self._record(_Slots(value, ("cell_contents",)))
        elif isinstance(value, Proxy):
            return value.wrapped()
        elif self.is_opaque(kind):
            self.opaque.append(value)
        elif (slots := _state_slots(kind)) is not None:
            return [getattr(value, "__dict__", None), *(self._record(_Slots(value, slots)) if slots else ())]
        return ()

    def _module(self, module: nn.Module) -> Iterable[Any]:
        self.modules.append(module)
        own = vars(module)
        self._seen.add(id(own))
        self._record(own)
        found = [value for name, value in own.items() if name not in _PASSED_OVER]
        if self.is_opaque(type(module)):
            self.opaque.append(module)
        # FSDP swaps parameters between the passes, and has put the right ones back by the time of a replay.
        for name in MODULE_STATE if is_fsdp_managed(module) else (*MODULE_STATE, MODULE_WEIGHTS):
            if isinstance(own.get(name), dict):
                found += self._record(own[name])
        return found

    def _function(self, function: Any) -> Iterable[Any]:
        if isinstance(function, functools.partial):
            return function.func, function.args, function.keywords
        if isinstance(function, types.MethodType):
            return function.__self__, function.__func__
        if is_service(str(function.__globals__.get("__name__"))):
            return (getattr(function, "__wrapped__", None),)
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        followed = (value for value in named if isinstance(value, nn.Module | threading.local))
        return [*(function.__closure__ or ()), function.__defaults__, *followed]


def put_back(contents: Iterable[tuple[Any, Any]]) -> None:
    """Gives each container its content, unless it has it."""
    for container, content in contents:
        if not same_content(read_content(container), content):
            write_content(container, content)


def _referent(weak: Any) -> list[Any]:
    """What a weak reference or proxy leads to, if that lives. A tensor is left out, since it would be kept."""
    with contextlib.suppress(ReferenceError):
        referent = weak.__getattribute__.__self__ if type(weak) in weakref.ProxyTypes else weak()
        return [] if isinstance(referent, Tensor) else [referent]
    return []


def _may_be_state(values: Any) -> bool:
    """Whether an array can be written, and is small enough to copy at each call."""
    if isinstance(values, numpy.ndarray):
        return values.flags.writeable and values.nbytes <= SMALL_BYTES
    return memoryview(values).nbytes <= SMALL_BYTES


def is_service(module: str) -> bool:
    """Whether a Python module's objects are services, and not a model's state."""
    return module.partition(".")[0] in _SERVICES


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
