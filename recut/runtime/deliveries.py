"""Counts the rows that each all-to-all of a forward delivers, for a budget that wrappers hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from recut import compat
from recut.passes.operators import name_of
from recut.runtime.kinds import kind_of, tensors_in

Delivered = Mapping[str, Sequence[int]]


class Deliveries(compat.Watcher):
    """`rows` holds each delivery in turn, under the name that `block` had at the time."""

    def __init__(self) -> None:
        super().__init__()
        self.block = "the model"
        self.rows: dict[str, list[int]] = defaultdict(list)

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if "alltoall" in name_of(op).replace("_", ""):
            received = kind_of(op).targets(args, kwargs) or tensors_in([result])
            self.rows[self.block].append(sum(len(tensor) for tensor in received if tensor.dim()))
        return result

    def excess(self, planned: Delivered, imbalance: float) -> str | None:
        """The first delivery that is over `imbalance` times that of the planned call, with both numbers."""
        for block, rows in self.rows.items():
            for got, learned in zip(rows, planned.get(block, ()), strict=False):
                if got > (assumed := int(imbalance * learned)):
                    return f"{block} received {got} rows, but the plan assumed {assumed}."
        return None
