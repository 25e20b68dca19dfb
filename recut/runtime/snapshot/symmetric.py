"""Decides whether a replay can do without the old values of a buffer in symmetric memory.

Other ranks may be reading such a buffer, so recut never writes old values back. A region that fills the buffer before
it reads it needs none.
"""

from __future__ import annotations

from typing import Any

import torch

from recut.runtime.snapshot.storage import Extent

aten = torch.ops.aten
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten._foreach_copy_, aten._foreach_zero_}
# These collectives read the tensors that they write.
_IN_PLACE = ("c10d.allreduce_", "c10d.allreduce_coalesced_", "c10d.reduce_")


class SymmetricUse:
    """One forward's visible reads and writes of one buffer. `op` is None for a compiled graph."""

    def __init__(self) -> None:
        self.reads_old_values = False
        self._filled: list[Extent] = []

    def read(self, extent: Extent, op: Any) -> None:
        # A library's kernel is given a whole buffer with a count of rows, and is trusted to stay within those filled.
        is_trusted = bool(self._filled) and op is not None and not _is_aten(op)
        self.reads_old_values |= not (is_trusted or self._is_filled(extent))

    def write(self, extent: Extent, op: Any, is_out: bool) -> None:
        """A library's kernel is taken to fill what it writes, and so is any operator its `out` argument."""
        packet = getattr(op, "overloadpacket", None)
        if is_out or packet in _OVERWRITES or not (op is None or _is_aten(op) or str(packet) in _IN_PLACE):
            self._filled.append(extent)
        else:
            self.read(extent, op)

    def _is_filled(self, extent: Extent) -> bool:
        if any(filled.layout == extent.layout for filled in self._filled):
            return True
        reached = extent.span.start
        dense = (filled.span for filled in self._filled if len(filled.span) == filled.view_bytes)
        for span in sorted(dense, key=lambda span: span.start):
            if span.start <= reached:
                reached = max(reached, span.stop)
        return reached >= extent.span.stop


def _is_aten(op: Any) -> bool:
    return getattr(op, "namespace", None) == "aten"
