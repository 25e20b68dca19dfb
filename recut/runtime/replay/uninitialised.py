"""Follows the tensors that may hold uninitialised memory, which differs from pass to pass and means nothing.

Such memory comes from `torch.empty`, from a kernel that recut does not know, and from the rows of a grouped matmul
that lie past its last offset. It spreads to whatever is computed from it. It ends at a dense matmul with a
trained weight, since one NaN in any row would ruin that weight's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import OpOverload
from recut.compat.direct import call_directly
from recut.compat.modes import named_arguments, schema_of
from recut.compat.tensors import storage_key
from recut.ir.graph import Work
from recut.ops import aten, is_built_in, name_of
from recut.ops.custom.offload import OFFLOAD
from recut.ops.custom.rng_state import RNG_STATE
from recut.runtime.replay.op_handling import ObservedCall, OpHandling, ReplayAction
from recut.runtime.replay.routes import with_targets


@dataclass(slots=True, eq=False)
class Gap:
    """Some elements that may be uninitialised, in one tensor and in all that are computed from the whole of it."""

    is_padding: bool = False  # there are none unless a grouped matmul was given rows past its last offset
    is_likely: bool = False  # an operator was seen to fill only a part
    is_ruled_out: bool = False


Gaps = Collection[Gap]


def open_gaps(gaps: Iterable[Gap]) -> list[Gap]:
    """Those that have not been ruled out so far."""
    return [gap for gap in gaps if not gap.is_ruled_out]


class UninitialisedMemory:
    """The gaps of one forward, by storage."""

    def __init__(self) -> None:
        self.is_unpadded: Tensor | None = None  # whether every grouped matmul so far computed all its rows
        self._gaps: dict[int, Gaps] = {}
        self._by_rows: dict[int, Gap] = {}  # by number of rows, for what a compiled graph computes out of sight
        # These mean nothing as they stand, though what an operator computes from them does: a kernel's workspace or
        # padded statistics, a handle, and the target of a collective that may still be running.
        self._meaningless: set[int] = set()

    def is_meaningless(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._meaningless

    def gaps_of(self, tensor: Tensor, is_fused: bool = False) -> Gaps:
        """`is_fused`: a compiled graph made the tensor, from tensors that recut cannot name."""
        gaps = self._gaps.get(storage_key(tensor), ())
        if is_fused and self._by_rows:
            counts = (math.prod(tensor.shape[: dim + 1]) for dim in range(tensor.dim()))
            gaps = [*gaps, *filter(None, map(self._by_rows.get, counts))]
        return gaps and open_gaps(gaps)

    def suspect(self, tensor: Tensor) -> None:
        """Notes a buffer that holds whatever its last user left in it."""
        self._gaps[storage_key(tensor)] = [Gap(is_likely=True)]

    def trust(self, tensor: Tensor, is_sure: bool) -> None:
        """Notes a tensor that a dense matmul reads or the region returns, which is seldom uninitialised anywhere.

        `is_sure`: if it were, the step would be wrong with no recompute too.
        """
        gaps = list(own) if (own := self._gaps.get(storage_key(tensor))) and _is_whole(tensor) else []
        if self._by_rows and (gap := self._by_rows.get(_rows_of(tensor))) is not None:
            gaps.append(gap)
        for gap in gaps:
            gap.is_ruled_out |= not gap.is_padding and (is_sure or not gap.is_likely)

    def follow(self, seen: ObservedCall, result: Any) -> Tensor | None:
        """Notes a call that has just run. For a grouped matmul, it returns which rows of the first operand count."""
        op, _, _, handling, inputs, targets, _ = seen
        is_plain = handling.is_simple and type(result) is Tensor
        if handling.is_costly:
            is_plain = is_plain and handling.facts.work is Work.MATMUL and not self._by_rows
        if is_plain and (not self._gaps or self._gaps.keys().isdisjoint(map(storage_key, inputs))):  # the fast path
            self._gaps.pop(key := storage_key(result), None)
            self._meaningless.discard(key)
            return None
        results = with_targets(result, targets)
        is_grouped = handling.facts.work is Work.GROUPED_MATMUL
        rows = self._computed_rows(*seen[:3]) if is_grouped else None
        is_source = _may_leave_gaps(op, handling) or (is_grouped and rows is None)
        gaps: Gaps = [Gap(is_padding=True)] if rows is not None else ()
        if rows is None and not is_source:
            gaps = self._passed_on(seen)
        is_sent = handling.action is ReplayAction.TRANSPORT  # so any gaps may be another rank's
        # The bytes of a token or an RNG state differ from pass to pass. A higher-order operator may return either.
        gives_handles = not isinstance(op, OpOverload) or name_of(op) in (OFFLOAD, RNG_STATE)
        for position, tensor in enumerate(results):
            self._gaps.pop(key := storage_key(tensor), None)
            if is_source or gaps:
                self._gaps[key] = [Gap(is_likely=any(gap.is_likely for gap in gaps))] if is_source or is_sent else gaps
            is_meaningless = is_sent or gives_handles or (position and len(schema_of(op).returns) > 1)
            (self._meaningless.add if is_meaningless else self._meaningless.discard)(key)
        if results and (rows is not None or (is_source and not handling.allocates)):
            self._by_rows[_rows_of(results[0])] = Gap(is_padding=rows is not None)
        return rows

    def _passed_on(self, seen: ObservedCall) -> Gaps:
        """The gaps in the results of a call that initialises all that it writes."""
        op, _, kwargs, handling, inputs, targets, _ = seen
        if handling.facts.work is Work.MATMUL:
            inputs = inputs[handling.adds_first :][:2]  # a term that is scaled by zero may be empty
            for operand, other in zip(inputs, reversed(inputs), strict=True):
                self.trust(operand, is_sure=other.requires_grad)
            return [gap for tensor in inputs for gap in self.gaps_of(tensor) if gap.is_likely and _is_whole(tensor)]
        if handling.is_costly or handling.is_fresh:
            return ()
        receives = handling.action is ReplayAction.TRANSPORT and len(inputs) > len(targets)
        if (name_of(op) in aten.OVERWRITES or "out" in kwargs or receives) and all(map(_is_whole, targets)):
            inputs = [tensor for tensor in inputs if not any(tensor is target for target in targets)]
        passed: set[Gap] = set()
        for tensor in inputs:
            if gaps := self.gaps_of(tensor):
                # What is picked from a tensor may be sound when the rest is not.
                is_filled_in_part = not _reads_all(op) and any(tensor is target for target in targets)
                is_likely = is_filled_in_part or any(gap.is_likely for gap in gaps)
                picked = Gap(all(gap.is_padding for gap in gaps), is_likely)
                passed.update(gaps if _reads_all(op) and _is_whole(tensor) else [picked])
        return passed

    def _computed_rows(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        offsets = named_arguments(op, args, kwargs).get("offs") if is_built_in(op) else None
        if offsets is None or args[0].dim() != 2 or args[1].dim() != 3 or not (offsets.numel() and len(args[0])):
            return None
        return call_directly(self._note_padding, len(args[0]), offsets)

    def _note_padding(self, count: int, offsets: Tensor) -> Tensor:
        rows = torch.arange(count, device=offsets.device, dtype=offsets.dtype) < offsets[-1]
        self.is_unpadded = rows[-1].clone() if self.is_unpadded is None else rows[-1] & self.is_unpadded
        return rows


def _may_leave_gaps(op: Any, handling: OpHandling) -> bool:
    """Whether a part of an operator's results may stay uninitialised."""
    is_foreign = isinstance(op, OpOverload) and not (is_built_in(op) or name_of(op).startswith("recut::"))
    return handling.allocates or (is_foreign and handling.facts.work not in (Work.TRANSPORT, Work.ATTENTION))


def _reads_all(op: Any) -> bool:
    """Whether a NaN in any element of an input would reach the result."""
    is_pointwise = isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags
    return name_of(op) not in aten.MASKS if is_pointwise else name_of(op) in aten.READING_ALL


def _is_whole(tensor: Tensor) -> bool:
    """Whether a tensor covers its storage."""
    return tensor.layout is torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()


def _rows_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])
