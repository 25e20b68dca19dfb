"""Follows the rows that each all-to-all or dispatch of a forward delivers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from recut.distributed.imbalance import Delivery, excess_rows
from recut.ops import OpCall, is_discrete, name_of
from recut.ops.routes import holds_decisions

Place = tuple[str, int]  # a block's name and how often it was called before, or a stretch outside the blocks


class Delivered(NamedTuple):
    """One delivery of routed rows. A balanced one would have `balanced_rows`."""

    place: Place
    rows: int
    balanced_rows: int

    def assumed_rows(self, imbalance: float) -> int:
        """What a plan that is made from this delivery allows for."""
        return max(self.rows, math.ceil(imbalance * self.balanced_rows))


class Deliveries:
    """Pairs each dispatch with its combine. `is_open` is true between the two, for the last of `all`.

    An opaque transport's method returns out of sight. Its rows, or their FP8 data, are the largest matrix of floats
    that it is seen to make before the next combine. What a rank sends says little of those, so they count as balanced.
    """

    def __init__(self) -> None:
        self.all: list[Delivered] = []
        self.is_open = False
        self._has_counts: Place | None = None  # where counts were last exchanged
        self._largest_bytes = 0

    def exchanged(self, place: Place, call: OpCall) -> None:
        """Notes a collective."""
        if any(map(holds_decisions, call.results)):
            self._has_counts = place
        elif "alltoall" in name_of(call.op).replace("_", ""):
            sent = [tensor for tensor in call.inputs if not any(tensor is result for result in call.results)]
            rows, sent_rows = (sum(len(part) for part in some if part.dim()) for some in (call.results, sent))
            if self.is_open and self.all[-1].place == place and sent_rows == self.all[-1].rows:
                self.is_open = False
            elif self._has_counts == place or rows != sent_rows:
                self.all.append(Delivered(place, rows, sent_rows))
                self.is_open = True

    def dispatched(self, place: Place, tensors: Sequence[Tensor]) -> None:
        """Notes what an opaque dispatch has made."""
        if not self.is_open or self.all[-1].place != place:
            self.all.append(Delivered(place, 0, 0))
            self.is_open, self._largest_bytes = True, 0
        for tensor in tensors:
            if tensor.dim() > 1 and not is_discrete(tensor) and tensor.nbytes > self._largest_bytes:
                rows, self._largest_bytes = tensor.shape[:-1].numel(), tensor.nbytes
                self.all[-1] = Delivered(place, rows, rows)

    def excess(self, planned: Sequence[Delivered], imbalance: float) -> str | None:
        """How far a delivery is over what the plan allowed for it, if any is."""
        waiting = defaultdict(list)
        for got in reversed(planned):
            waiting[got.place].append(got.assumed_rows(imbalance))
        pairs = [Delivery(got.place[0], got.rows, waiting[got.place].pop()) for got in self.all if waiting[got.place]]
        return excess_rows(pairs, imbalance)
