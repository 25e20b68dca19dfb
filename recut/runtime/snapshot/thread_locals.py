"""Finds the `threading.local` objects that globals and classes hold.

CUDA runs backward, and so each replay, on a thread of its own, where such an object is empty. Which of them a region
reads cannot be told from its code, so all those outside PyTorch and the standard library are recorded with it.
"""

from __future__ import annotations

import gc
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from recut.runtime.snapshot.containers import own_attribute
from recut.runtime.snapshot.python_state import is_service, is_users_local

_DEPTH = 4  # references from a global: enough for a class's or an object's attribute, or a function's closure
_LONGEST = 1024  # a longer container holds data
_CONTAINERS = (dict, list, tuple)

_FOUND: weakref.WeakValueDictionary[int, threading.local] = weakref.WeakValueDictionary()
_SEARCHED: dict[str, int] = {}  # each module that was searched, with the number of globals that it then had
_KNOWN_CALLERS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # with the size of sys.modules


def global_thread_locals(function: Any, modules: Iterable[nn.Module]) -> tuple[threading.local, ...]:
    """For a call of `function`, which reaches `modules`. Only a first call, or one after an import, searches."""
    caller = getattr(function, "__self__", function)
    caller = caller.__code__ if isinstance(caller, types.FunctionType) else caller
    caller = caller if isinstance(caller, types.CodeType) or _is_plain_module(caller) else type(caller)
    if _KNOWN_CALLERS.get(caller) != len(sys.modules):
        functions = [function, *{type(module).forward for module in modules}]
        _search([space for own in functions if isinstance(space := getattr(own, "__globals__", None), dict)])
        _KNOWN_CALLERS[caller] = len(sys.modules)
    return tuple(_FOUND.values())


def _is_plain_module(value: object) -> bool:
    return isinstance(value, nn.Module) and type(value).__hash__ is object.__hash__


def _search(nearest: list[dict[str, Any]]) -> None:
    """Searches the region's own globals, and those of each module that is new or has grown."""
    loaded = (pair for pair in sys.modules.copy().items() if issubclass(type(pair[1]), types.ModuleType))
    spaces = {name: own_attribute(module, "__dict__") for name, module in loaded}
    changed = {name: own for name, own in spaces.items() if _SEARCHED.get(name) != len(own) and not is_service(name)}
    _SEARCHED.update({name: len(space) for name, space in changed.items()})
    own = {id(space): space for space in nearest if not is_service(str(space.get("__name__")))}
    seen, level = {*map(id, spaces.values()), *own}, [*changed.values(), *own.values()]
    for _ in range(_DEPTH):
        # The collector's view of an object runs none of its code, as a lazy module's attributes would.
        fresh = {id(value): value for value in gc.get_referents(*level) if id(value) not in seen}
        seen.update(fresh)
        _FOUND.update({key: value for key, value in fresh.items() if is_users_local(type(value))})
        level = list(filter(_may_hold_one, fresh.values()))


def _may_hold_one(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS:
        return len(value) <= _LONGEST
    if kind is types.FunctionType:
        return value.__closure__ is not None and not is_service(str(value.__globals__.get("__name__")))
    if issubclass(kind, types.ModuleType | threading.local):
        return False
    owner = value if issubclass(kind, type) else kind
    return kind is types.CellType or not is_service(str(type.__getattribute__(owner, "__module__")))
