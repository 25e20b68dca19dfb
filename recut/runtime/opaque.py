"""Opaque transport, such as DeepEP: recognises it, and follows what derives from the rows that it delivers.

A second dispatch may deliver the same rows in another order, so no decision about them may be taken from forward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recut import compat
from recut.errors import ReplayError
from recut.ops import Transport, cached_until_declared, name_of, tensors_in, transport_of
from recut.ops.libraries import direction
from recut.runtime.attributes import Reach
from recut.runtime.transport_calls import TransportCalls
from recut.runtime.transport_calls import is_buffer as is_buffer

# torchtitan's and Megatron's holders of a buffer that is itself a global, or is made at each call.
_HOLDERS = (
    *("DeepEPTokenDispatcher", "HybridEPTokenDispatcher", "MinimalAsyncEPTokenDispatcher"),
    *("_DeepepManager", "_DeepepV2Manager", "_HybridEPManager", "_NCCLEPManager"),
)


@cached_until_declared
def is_opaque_op(op: Any, declared: tuple[str, ...] = ()) -> bool:
    """Whether an operator is an opaque transport's."""
    return transport_of(op, declared) in (Transport.DISPATCH, Transport.COMBINE)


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
        self._declared, self._calls = declared, TransportCalls(declared, entry)
        self.buffers = self._calls.buffers
        self._ordered: dict[int, bool] = {}
        self._is_open = False  # between a dispatch and its combine
        self._blank: set[int] = set()  # made in the likeness of a tensor in token order

    def call_site(self, op: Any) -> str | None:
        """The name of the transport call that is running this operator, if one is."""
        name = name_of(op) if is_opaque_op(op, self._declared) else None
        if (frame := self._calls.running()) is not None:
            name = frame.f_code.co_name
            if direction(name) is Transport.DISPATCH:  # which may fill, out of sight, any tensor that it is given
                self.note(tensors_in(frame.f_locals.values()), True)
        self.dispatched |= name is not None
        self._is_open = self._is_open if name is None else direction(name) is Transport.DISPATCH
        return name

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
