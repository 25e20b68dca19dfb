"""Opaque transport, such as DeepEP: recognises it, and follows what derives from the rows that it delivers.

A second dispatch may deliver the same rows in another order, so no decision about them may be taken from forward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from recut.compat.tensors import storage_key
from recut.errors import ReplayError
from recut.integrations import DISPATCHER_CLASSES, olmo_core
from recut.ops import TransportKind, cached_until_declared, name_of, tensors_in, transport_of
from recut.ops.transport import transport_direction
from recut.runtime.replay.transport_calls import TransportCalls, is_buffer
from recut.runtime.snapshot.python_state import ReachableState


@cached_until_declared
def is_opaque_op(op: Any, transport_globs: tuple[str, ...] = ()) -> bool:
    """Whether an operator is an opaque transport's."""
    return transport_of(op, transport_globs) in (TransportKind.DISPATCH, TransportKind.COMBINE)


def holds_transport(module: nn.Module, transport_globs: tuple[str, ...] = ()) -> bool:
    """Whether a module, or anything that it holds, is known to call an opaque transport before it has run."""

    def is_holder_or_buffer(kind: type) -> bool:
        return any(base.__name__ in DISPATCHER_CLASSES for base in kind.__mro__) or is_buffer(kind, transport_globs)

    reach = ReachableState(is_holder_or_buffer).add([module])
    return bool(reach.opaque) or any(map(olmo_core.calls_transport, reach.modules))


class RowOrder:
    """Tracks, within one pass, which storages derive from rows that a dispatch may reorder."""

    def __init__(self, transport_globs: tuple[str, ...], entry: Any) -> None:
        """`entry` is the code that calls the region."""
        self.dispatched = False
        self._transport_globs, self._calls = transport_globs, TransportCalls(transport_globs, entry)
        self.buffers = self._calls.buffers
        self._ordered: dict[int, bool] = {}
        self.is_open = False  # between a dispatch and its combine
        self._blank: set[int] = set()  # made in the likeness of a tensor in token order

    def call_site(self, op: Any) -> str | None:
        """The name of the transport call that is running this operator, if one is."""
        name = name_of(op) if is_opaque_op(op, self._transport_globs) else None
        if (frame := self._calls.running()) is not None:
            name = frame.f_code.co_name
            # A dispatch may fill, out of sight, any tensor that it is given.
            if transport_direction(name) is TransportKind.DISPATCH:
                self.note(tensors_in(frame.f_locals.values()), True)
        self.dispatched |= name is not None
        self.is_open = self.is_open if name is None else transport_direction(name) is TransportKind.DISPATCH
        return name

    def note(self, results: Sequence[Tensor], ordered: bool) -> None:
        """Records whether some results depend on row order."""
        for tensor in results:
            self._ordered[storage_key(tensor)] = ordered

    def note_blank(self, result: Any, like: Sequence[Tensor]) -> None:
        """Notes an allocation, such as the one that dropout fills."""
        keys = map(storage_key, tensors_in([result]))
        (self._blank.difference_update if self._are_rows(like) else self._blank.update)(keys)

    def _are_rows(self, tensors: Sequence[Tensor]) -> bool:
        return any(self._ordered.get(key) and key not in self._blank for key in map(storage_key, tensors))

    def refuse_draw(self, inputs: Sequence[Tensor], region: str) -> None:
        """Raises for a random draw on dispatched rows, since a replay would apply the same numbers to other rows."""
        is_sorted = any(getattr(buffer, "deterministic", False) for buffer in self.buffers)
        if self.is_open and not is_sorted and self._are_rows(inputs):
            raise ReplayError(
                f"{region} draws random numbers, as dropout does, for rows that DeepEP or another opaque transport may "
                'deliver in another order each time. Use policy="moe_expert", or a buffer with deterministic=True.'
            )

    def depends_on_row_order(self, tensors: Sequence[Tensor], is_known: Callable[[int], bool]) -> bool:
        """True if any tensor derives from rows that a dispatch may reorder.

        One that no operator was seen to make is assumed to, unless `is_known` is true of its storage.
        """
        keys = map(storage_key, tensors)
        return any(self._ordered[key] if key in self._ordered else not is_known(key) for key in keys)
