"""Opaque transport, such as DeepEP: recognises it, and follows what derives from the rows that it delivers.

A second dispatch may deliver the same rows in another order, so no decision about them may be taken from forward.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from recut import compat
from recut.errors import ReplayError
from recut.passes.operators import name_of
from recut.runtime.attributes import Reach
from recut.runtime.kinds import tensors_in

_BUFFERS = ("ElasticBuffer", "EPBuffer", "HybridEPBuffer")
# torchtitan's and Megatron's holders of a buffer that is itself a global.
_HOLDERS = ("DeepEPTokenDispatcher", "_DeepepManager", "_DeepepV2Manager")
_OPERATORS = ("deepep::*", "deep_ep::*")


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def is_buffer(kind: type, declared: tuple[str, ...] = ()) -> bool:
    """Whether a class is a transport buffer. `declared` holds the user's globs."""
    return _is_buffer(kind.__mro__, declared)


@functools.lru_cache(maxsize=4096)
def _is_buffer(bases: tuple[type, ...], declared: tuple[str, ...]) -> bool:
    for base in bases:
        legacy = base.__name__ == "Buffer" and hasattr(base, "dispatch") and hasattr(base, "combine")
        if legacy or base.__name__ in _BUFFERS or _matches(base.__name__, declared):
            return True
    return False


@functools.cache
def is_opaque_op(op: Any, declared: tuple[str, ...] = ()) -> bool:
    """Whether an operator is an opaque transport's."""
    return _matches(name_of(op), (*_OPERATORS, *(glob.replace(".", "::", 1) for glob in declared)))


def uses_transport(owner: object, declared: tuple[str, ...] = ()) -> bool:
    """Whether a module or a helper object is known, before it runs, to call an opaque transport."""
    if any(base.__name__ in _HOLDERS for base in type(owner).__mro__) or is_buffer(type(owner), declared):
        return True
    own = getattr(owner, "__dict__", {})  # OLMo-core's block, which makes its buffer on first use
    return bool(own.get("ep_enabled") and getattr(own.get("ep"), "is_deepep", False))


def holds_transport(module: Any, declared: tuple[str, ...] = ()) -> bool:
    """Whether a module, or anything that it holds, is such a user."""
    found: list[type] = []

    def stops(kind: type) -> bool:
        found.extend(base for base in kind.__mro__ if base.__name__ in _HOLDERS)
        return is_buffer(kind, declared)

    reach = Reach(stops).add([module])
    return bool(found or reach.opaque) or any(uses_transport(inner, declared) for inner in reach.modules)


class Rows:
    """One pass's knowledge of which storages depend on a dispatch's row order."""

    def __init__(self, declared: tuple[str, ...], entry: Any) -> None:
        """`entry` is the code that calls the region."""
        self.dispatched = False
        self.buffers: list[object] = []
        self._declared, self._entry = declared, entry
        self._ordered: dict[int, bool] = {}
        self._is_open = False  # between a dispatch and its combine
        self._blank: set[int] = set()  # made in the likeness of a tensor in token order

    def call_site(self, op: Any) -> str | None:
        """The name of the transport call that is running this operator, if one is."""
        name = name_of(op) if is_opaque_op(op, self._declared) else None
        frames = [frame for frame in compat.callers(self._entry) if self._is_transport(frame)]
        if frames:
            name = frames[-1].f_code.co_name
            if "combine" not in name:  # a dispatch may fill, out of sight, any tensor that it is given
                self.note(tensors_in(frames[-1].f_locals.values()), True)
        self.dispatched |= name is not None
        self._is_open = self._is_open if name is None else "combine" not in name
        return name

    def _is_transport(self, frame: FrameType) -> bool:
        code = frame.f_code
        if self._declared and _matches(code.co_name, self._declared):
            return True
        # Reading a frame's locals is slow, and keeps them alive until the frame ends, so only likely methods are asked.
        likely = self._declared or "dispatch" in code.co_name or "combine" in code.co_name
        if not likely or "self" not in (*code.co_varnames, *code.co_cellvars) or code.co_name.startswith("__"):
            return False
        if (code, self._declared) not in _METHODS:
            _METHODS[code, self._declared] = is_buffer(type(frame.f_locals.get("self")), self._declared)
        if _METHODS[code, self._declared] and not self.buffers:
            self.buffers.append(frame.f_locals.get("self"))
        return _METHODS[code, self._declared]

    def note(self, results: Sequence[Tensor], ordered: bool) -> None:
        """Records whether some results depend on row order."""
        for tensor in results:
            self._ordered[compat.storage_key(tensor)] = ordered

    def note_blank(self, result: Any, like: Sequence[Tensor]) -> None:
        """Notes an allocation, such as the one that dropout fills."""
        keys = map(compat.storage_key, tensors_in([result]))
        (self._blank.difference_update if self._are_rows(like) else self._blank.update)(keys)

    def _are_rows(self, tensors: Sequence[Tensor]) -> bool:
        return any(self._ordered.get(key) and key not in self._blank for key in map(compat.storage_key, tensors))

    def refuse_draw(self, inputs: Sequence[Tensor], region: str) -> None:
        """A replay draws the same numbers, and would apply them to other rows."""
        is_sorted = any(getattr(buffer, "deterministic", False) for buffer in self.buffers)
        if self._is_open and not is_sorted and self._are_rows(inputs):
            raise ReplayError(
                f"{region} draws random numbers, as dropout does, for rows that DeepEP or another opaque transport may "
                'deliver in another order each time. Use policy="moe_expert", or a buffer with deterministic=True.'
            )

    def depend(self, tensors: Sequence[Tensor], known: Any) -> bool:
        """Whether any tensor does. One that no operator was seen to make, and that is not `known`, may."""
        keys = map(compat.storage_key, tensors)
        return any(self._ordered[key] if key in self._ordered else not known(key) for key in keys)


_METHODS: dict[tuple[Any, tuple[str, ...]], bool] = {}
