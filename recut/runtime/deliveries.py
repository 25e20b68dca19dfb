"""Counts the rows that each all-to-all or dispatch of a forward delivers, for a budget that wrappers hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from recut import compat
from recut.ops import Transport, is_discrete, name_of, tensors_in, transport_of
from recut.ops.libraries import direction
from recut.runtime.kinds import kind_of
from recut.runtime.transport_calls import TransportCalls

Delivered = Mapping[str, Sequence[int]]


class Deliveries(compat.Watcher):
    """`rows` holds each delivery in turn, under the name that `block` had at the time.

    An opaque transport's method returns out of sight. Its rows, or their FP8 data, are the largest matrix of floats
    that it is seen to make before the next combine. `entry` is the code that calls the model.
    """

    def __init__(self, declared: tuple[str, ...] = (), entry: Any = None) -> None:
        super().__init__()
        self.block = "the model"
        self.rows: dict[str, list[int]] = defaultdict(list)
        self._declared, self._calls = declared, TransportCalls(declared, entry)
        self._open: tuple[str, int] | None = None  # since the last combine: a dispatch's block, and its place in `rows`
        self._largest_bytes = 0

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, kind = op(*args, **kwargs), kind_of(op, self._declared)
        transport = transport_of(op, self._declared)
        if transport is Transport.COLLECTIVE:
            if "alltoall" in name_of(op).replace("_", ""):
                received = kind.targets(args, kwargs) or tensors_in([result])
                self.rows[self.block].append(sum(len(tensor) for tensor in received if tensor.dim()))
            return result
        if transport is None and (kind.allocates or self._declared) and (frame := self._calls.running()) is not None:
            transport = direction(frame.f_code.co_name)
        if transport is Transport.DISPATCH:
            given = set(map(compat.storage_key, tensors_in(args)))
            made = [tensor for tensor in tensors_in([result]) if compat.storage_key(tensor) not in given]
            self._dispatched([*made, *kind.targets(args, kwargs)])
        elif transport is Transport.COMBINE:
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
        """The first delivery that is over `imbalance` times that of the planned call, with both numbers."""
        for block, rows in self.rows.items():
            for got, learned in zip(rows, planned.get(block, ()), strict=False):
                if got > (assumed := int(imbalance * learned)):
                    return f"{block} received {got} rows, but the plan assumed {assumed}."
        return None
