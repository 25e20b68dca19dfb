"""Counts the rows that each all-to-all or dispatch of a forward delivers, for a budget that wrappers hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from recut.compat.modes import ObserverMode
from recut.compat.tensors import storage_key
from recut.distributed.imbalance import Delivery, excess_rows
from recut.ops import TransportKind, is_discrete, name_of, tensors_in, transport_of
from recut.ops.transport import transport_direction
from recut.runtime.replay.op_handling import handling_of
from recut.runtime.replay.transport_calls import TransportCalls

Delivered = Mapping[str, Sequence[int]]


class Deliveries(ObserverMode):
    """`rows` holds each delivery in turn, under the name that `block` had at the time.

    An opaque transport's method returns out of sight. Its rows, or their FP8 data, are the largest matrix of floats
    that it is seen to make before the next combine. `entry` is the code that calls the model.
    """

    def __init__(self, transport_globs: tuple[str, ...] = (), entry: Any = None) -> None:
        super().__init__()
        self.block = "the model"
        self.rows: dict[str, list[int]] = defaultdict(list)
        self._transport_globs, self._calls = transport_globs, TransportCalls(transport_globs, entry)
        self._open: tuple[str, int] | None = None  # since the last combine: a dispatch's block, and its place in `rows`
        self._largest_bytes = 0

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, handling = op(*args, **kwargs), handling_of(op, self._transport_globs)
        transport = transport_of(op, self._transport_globs)
        if transport is TransportKind.COLLECTIVE:
            if "alltoall" in name_of(op).replace("_", ""):
                received = handling.targets(args, kwargs) or tensors_in([result])
                self.rows[self.block].append(sum(len(tensor) for tensor in received if tensor.dim()))
            return result
        if (
            transport is None
            and (handling.allocates or self._transport_globs)
            and (frame := self._calls.running()) is not None
        ):
            transport = transport_direction(frame.f_code.co_name)
        if transport is TransportKind.DISPATCH:
            given = set(map(storage_key, tensors_in(args)))
            made = [tensor for tensor in tensors_in([result]) if storage_key(tensor) not in given]
            self._dispatched([*made, *handling.targets(args, kwargs)])
        elif transport is TransportKind.COMBINE:
            self._open = None
        return result

    def _dispatched(self, tensors: Sequence[Tensor]) -> None:
        rows = self.rows[self.block]
        if self._open is None or self._open[0] != self.block:
            self._open, self._largest_bytes = (self.block, len(rows)), 0
            rows.append(0)
        for tensor in tensors:
            if tensor.dim() > 1 and not is_discrete(tensor) and tensor.nbytes > self._largest_bytes:
                rows[self._open[1]], self._largest_bytes = tensor.shape[:-1].numel(), tensor.nbytes

    def excess(self, planned: Delivered, imbalance: float) -> str | None:
        """How far a delivery is over `imbalance` times that of the planned call, if any is."""
        pairs = (
            (block, *pair)
            for block, rows in self.rows.items()
            for pair in zip(rows, planned.get(block, ()), strict=False)
        )
        return excess_rows((Delivery(block, got, int(imbalance * first)) for block, got, first in pairs), imbalance)
