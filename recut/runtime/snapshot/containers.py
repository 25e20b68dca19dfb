"""Reads, compares and writes the content of anything that holds Python state: a dict, a list, a class, a cell."""

from __future__ import annotations

import array
import collections
import copy
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
from torch import Tensor

ARRAYS = (numpy.ndarray, array.array, bytearray)
_ACTIVATION_TYPES = (Tensor, tuple)
_COMMON_TYPES = frozenset({dict, collections.OrderedDict, list, set, bool, int, float, str, type(None)})


@dataclass(frozen=True, slots=True)
class Slots:
    """An object's `__slots__`, or a closure's cell, as a container."""

    owner: object
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Globals:
    """Some of a Python module's globals, as a container."""

    namespace: dict[str, Any]
    names: tuple[str, ...]


def own_attribute(owner: object, name: str, default: Any = None) -> Any:
    """As `getattr`, but runs no `__getattr__` or `__getattribute__` of the object's class."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty cell raises the latter
        return default


def read_content(container: Any) -> Any:
    """A shallow copy of a container's content: a dict or a list. An array's content is one copy of it."""
    if type(container) is dict or type(container) is list:
        return container.copy()
    if isinstance(container, collections.OrderedDict):
        return dict(collections.OrderedDict.items(container))
    if isinstance(container, dict):
        return dict.copy(container)
    if isinstance(container, Globals):
        return {name: container.namespace[name] for name in container.names if name in container.namespace}
    if isinstance(container, type | threading.local):  # a local's is this thread's, which may not be forward's
        return vars(container).copy()
    if isinstance(container, Slots):
        values = ((name, own_attribute(container.owner, name, Slots)) for name in container.names)
        return {name: value for name, value in values if value is not Slots}
    return [copy.copy(container)] if isinstance(container, ARRAYS) else list(container)


def same_content(one: Any, other: Any) -> bool:
    """Whether two contents hold the very same objects."""
    if len(one) != len(other) or not all(map(operator.is_, one, other)):
        return False
    return not isinstance(one, dict) or all(map(operator.is_, one.values(), other.values()))


def holds(container: Any, content: Any) -> bool:
    """Whether a container has this very content."""
    return same_content(container if type(container) is dict else read_content(container), content)


def holds_activation(content: Any) -> bool:
    """Whether a content has a tensor with an autograd graph, directly or inside tuples."""
    values = content.values() if type(content) is dict else content
    for value in () if _COMMON_TYPES.issuperset(map(type, values)) else values:
        if issubclass(kind := type(value), _ACTIVATION_TYPES) and (
            holds_activation(value) if issubclass(kind, tuple) else value.grad_fn is not None
        ):
            return True
    return False


def put_back(contents: Iterable[tuple[Any, Any]]) -> None:
    """Gives each container its content, unless it has it."""
    for container, content in contents:
        if not holds(container, content):
            write_content(container, content)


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
    elif isinstance(container, Globals):
        for name in read_content(container).keys() - content.keys():
            del container.namespace[name]
        container.namespace.update(content)
    elif isinstance(container, type):
        _write_class(container, content)
    elif isinstance(container, Slots):
        for name in read_content(container).keys() - content.keys():
            object.__delattr__(container.owner, name)
        for name, value in content.items():
            object.__setattr__(container.owner, name, value)
    elif isinstance(container, ARRAYS):
        whole: Any = ... if isinstance(container, numpy.ndarray) else slice(None)
        container[whole] = content[0]
    else:
        container.clear()
        refill = container.update if isinstance(container, set) else container.extend
        refill(content)


def _write_class(kind: type, content: dict[str, Any]) -> None:
    """Python and Dynamo add special names to a class as they go, and those stay."""
    now = vars(kind)
    for name in [name for name in now if name not in content and not name.startswith("__")]:
        type.__delattr__(kind, name)
    for name, value in content.items():
        if name not in now or now[name] is not value:
            type.__setattr__(kind, name, value)


def substitute(content: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """A content in which `replace` has mapped each object of one kind, inside tuples too."""
    if isinstance(content, dict):
        return {key: _substituted(value, kind, replace) for key, value in content.items()}
    return [_substituted(value, kind, replace) for value in content]


def replace_tensors(content: Any, by_id: Mapping[int, Any]) -> Any:
    """A content in which some tensors have their replacements."""
    return substitute(content, Tensor, lambda tensor: by_id.get(id(tensor), tensor))


def _substituted(value: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    if issubclass(type(value), kind):
        return replace(value)
    if issubclass(type(value), tuple) and not same_content(parts := substitute(value, kind, replace), value):
        return type(value)(*parts) if hasattr(type(value), "_fields") else type(value)(parts)
    return value
