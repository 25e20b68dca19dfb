"""The class attributes and globals that a region's code names.

The search starts from the functions and classes that a call can reach, and follows names: a global to its value, and an
attribute's name into every class and Python module that it has met. It runs no code of the user's.

A class attribute is state like an instance's. Of a global, only the binding is: a global container or object is as
likely to be a log, a registry or another thread's queue, so it is not entered.
"""

from __future__ import annotations

import dis
import enum
import functools
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from recut.compat.tensors import is_tensor
from recut.integrations import HOOKED_PACKAGES
from recut.runtime.snapshot.containers import Globals, Slots, own_attribute
from recut.runtime.snapshot.python_state import ATOMS, ReachableState, is_service

# Methods that run without being named.
_IMPLICIT = frozenset(
    {"forward", "setup_context", "__call__", "__enter__", "__exit__", "__iter__", "__getitem__", "__setitem__"}
    | {"__getattr__", "__torch_function__", "__torch_dispatch__"}
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")  # these run only if the code names the class
_ALWAYS_ENTERED = (Tensor, nn.Module, threading.local)
_STATELESS = (enum.Enum, BaseException)
_CACHED_FUNCTION = type(functools.cache(len))
_CODE = (types.FunctionType, type, types.ModuleType, staticmethod, classmethod, property, _CACHED_FUNCTION)


class _CodeNames(NamedTuple):
    """The names in a function's code, and in that of the functions inside it."""

    every: frozenset[str]  # with the strings that `getattr` could be given
    globals: frozenset[str]
    imports: frozenset[str]


class NamedState:
    """Adds to `reach` what its code names. With `enters_globals`, the values of all those globals too."""

    def __init__(self, reach: ReachableState, enters_globals: bool = False) -> None:
        self.names = set(_IMPLICIT)  # all that the code uses
        self._reach, self._enters_globals = reach, enters_globals
        self._seen: set[int] = set()
        self._unnamed: list[tuple[Any, set[str]]] = []  # each class and module, with the attributes not yet named
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        while reach.code:
            while reach.code:
                if id(code := reach.code.pop()) not in self._seen:
                    self._seen.add(id(code))
                    self._enter(code)
            self._follow_attributes()
        for namespace, names in self._globals.values():
            if names:
                reach.record(Globals(namespace, tuple(names)))

    def may_draw_on_host(self) -> bool:
        """Whether the code may draw from a generator of Python or NumPy."""
        origins = map(_origin, (*self._reach.services, *self._reach.generators))
        return "random" in self.names or self.has_hidden_code() or any("random" in origin for origin in origins)

    def has_hidden_code(self) -> bool:
        """Whether it may run an extension's function, or resume a Python generator."""
        return any(
            type(value) is types.GeneratorType or (callable(value) and not is_service(_origin(value)))
            for value in self._reach.services
        )

    def _enter(self, code: Any) -> None:
        kind = type(code)
        if kind is types.FunctionType:
            self._function(code)
        elif issubclass(kind, type):
            self._class(code)
        elif issubclass(kind, types.ModuleType):
            if _is_searched(str((namespace := _namespace(code)).get("__name__"))):
                self._unnamed.append((code, set(namespace)))
            else:
                self._reach.services.append(code)
        elif issubclass(kind, property):
            self._follow((code.fget, code.fset))
        else:
            self._follow([getattr(code, "__wrapped__", None)])

    def _function(self, function: types.FunctionType) -> None:
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            self._follow([wrapped])
        if not _is_searched(str(function.__globals__.get("__name__"))):
            self._reach.services.append(function)
            return
        names = _names_in(function.__code__)
        self.names |= names.every
        self._bind(function.__globals__, names.globals)
        if names.imports:
            self._follow(map(sys.modules.get, names.imports))
        for cell in function.__closure__ or ():
            if id(cell) not in self._reach.seen:
                self._reach.seen.add(id(cell))
                self._follow(self._reach.record(Slots(cell, ("cell_contents",))))

    def _class(self, kind: type) -> None:
        if self._reach.is_opaque(kind) or issubclass(kind, _STATELESS):
            return
        self._reach.code += kind.__bases__
        if _is_searched(str(kind.__module__)):
            # Named or not, a tensor is noted, since the copy must hold none that has a graph.
            self._reach.add(filter(is_tensor, self._reach.record(kind)))
            self._unnamed.append((kind, vars(kind).keys() - _CONSTRUCTORS))

    def _follow_attributes(self) -> None:
        for owner, unnamed in self._unnamed:
            if named := unnamed & self.names:
                unnamed -= named
                if isinstance(owner, type):
                    self._follow(map(vars(owner).get, named), enters=True)
                else:
                    self._bind(_namespace(owner), named)

    def _bind(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._globals.setdefault(id(namespace), (namespace, set()))[1].update(names)
        self._follow(map(namespace.get, names))

    def _follow(self, values: Iterable[Any], enters: bool = False) -> None:
        for value in values:
            if (kind := type(value)) in ATOMS:
                continue
            if issubclass(kind, _CODE):
                self._reach.code.append(value)
                if issubclass(kind, type) and not issubclass(value, (nn.Module, *_STATELESS)):
                    self._follow_constructors(value)
            elif enters or self._enters_globals or issubclass(kind, _ALWAYS_ENTERED):
                self._reach.add([value])
            elif kind is types.MethodType:
                self._follow((value.__func__, value.__self__))
            elif kind is functools.partial:
                self._follow((value.func, *value.args))
            elif issubclass(kind, tuple):
                self._follow(filter(is_tensor, value))

    def _follow_constructors(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_searched(str(base.__module__)):
                self._follow(map(vars(base).get, _CONSTRUCTORS))


def _origin(value: Any) -> str:
    """The name of the Python module that an object comes from."""
    if isinstance(value, types.BuiltinFunctionType) and value.__self__ is not None:
        value = value.__self__
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str((callable(value) and own_attribute(value, "__module__")) or type(value).__module__)


def _namespace(module: types.ModuleType) -> Any:
    """A lazy module would load itself for `vars`."""
    return object.__getattribute__(module, "__dict__")


@functools.lru_cache(maxsize=4096)
def _is_searched(module: str) -> bool:
    package = module.partition(".")[0]
    return not (is_service(module) or package in sys.stdlib_module_names or package in HOOKED_PACKAGES)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _CodeNames:
    steps = list(dis.get_instructions(code))
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    own = _CodeNames(
        frozenset([*code.co_names, *filter(str.isidentifier, strings)]),
        frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
    )
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return _CodeNames(*(frozenset().union(*names) for names in zip(own, *inner, strict=True)))
