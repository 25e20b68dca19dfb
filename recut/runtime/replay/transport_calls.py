"""Finds, on the Python stack, the call of an opaque transport's method or function that is running an operator."""

from __future__ import annotations

import fnmatch
import functools
import inspect
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from recut.compat.dynamo import only_forwards_calls
from recut.compat.frames import calling_frames
from recut.integrations import BUFFER_QUERIES, is_buffer_class

# The one class that defines a method's code; None if that code may be in unrelated classes, as a decorator's is.
_DEFINED_IN: dict[tuple[CodeType, str], type | None] = {}


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def is_buffer(kind: type, transport_globs: tuple[str, ...] = ()) -> bool:
    """Whether a class is a transport buffer. `transport_globs` holds the user's globs."""
    return _is_buffer(kind.__mro__, transport_globs)


@functools.lru_cache(maxsize=4096)
def _is_buffer(bases: tuple[type, ...], transport_globs: tuple[str, ...]) -> bool:
    for base in bases:
        if is_buffer_class(base) or _matches(base.__name__, transport_globs):
            for function in filter(inspect.isfunction, (member for kind in bases for member in vars(kind).values())):
                _DEFINED_IN[function.__code__, function.__code__.co_filename] = None  # it may be borrowed
            return True
    return False


@functools.lru_cache(maxsize=4096)
def _moves_no_rows(code: CodeType) -> bool:
    return only_forwards_calls(code) or _matches(code.co_name, BUFFER_QUERIES)


class TransportCalls:
    """Serves one pass. `entry` is the code at which a search ends; `buffers` gains the first buffer that is called."""

    def __init__(self, transport_globs: tuple[str, ...], entry: Any) -> None:
        self.buffers: list[object] = []
        self._transport_globs, self._entry = transport_globs, entry
        self._families: dict[type, bool] = {}  # whether a class or any subclass is a buffer

    def running(self) -> FrameType | None:
        """The outermost frame of a transport's call, if one is running."""
        frames = [frame for frame in calling_frames(self._entry) if self._is_transport(frame)]
        return frames[-1] if frames else None

    def _is_transport(self, frame: FrameType) -> bool:
        code, name = frame.f_code, frame.f_code.co_name
        if self._transport_globs and _matches(name, self._transport_globs):
            return True
        likely = self._transport_globs or "dispatch" in name or "combine" in name
        if not likely or "self" not in (*code.co_varnames, *code.co_cellvars) or name.startswith("__"):
            return False
        # Reading a frame's locals is slow, and keeps them alive until the frame ends, so most methods are not asked.
        key = code, code.co_filename
        if (base := _DEFINED_IN.get(key)) is not None and not self._has_buffers(base):
            return False
        if _moves_no_rows(code):
            return False
        owner = frame.f_locals.get("self")
        if key not in _DEFINED_IN:
            _DEFINED_IN[key] = _defining_class(type(owner), code)
        if not is_buffer(type(owner), self._transport_globs):
            return False
        self.buffers[:] = self.buffers or [owner]
        return True

    def _has_buffers(self, base: type) -> bool:
        if base not in self._families:
            subclasses: list[type] = type.__subclasses__(base)
            self._families[base] = is_buffer(base, self._transport_globs) or any(map(self._has_buffers, subclasses))
        return self._families[base]


def _defining_class(kind: type, code: CodeType) -> type | None:
    for base in kind.__mro__:
        function = vars(base).get(code.co_name)
        if inspect.isfunction(function) and getattr(inspect.unwrap(function), "__code__", None) is code:
            # A class may borrow another's function, and each call of a factory makes a new class of the same code.
            is_own = function.__qualname__ == f"{base.__qualname__}.{code.co_name}"
            return base if is_own and "<locals>" not in base.__qualname__ else None
    return None
