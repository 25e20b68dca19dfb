"""Follows the tensors that may hold uninitialised memory, which differs from pass to pass and means nothing.

Such memory comes from `torch.empty`, from a kernel that recut does not know, and from the rows of a grouped matmul
that lie past its last offset. It spreads to whatever is computed from it. It ends at a dense matmul, since one NaN in
any row of that would ruin the weight's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import OpOverload
from recut.compat.direct import call_directly
from recut.compat.modes import named_arguments
from recut.compat.tensors import storage_key
from recut.ir.graph import Work
from recut.ops import tensors_in
from recut.runtime.replay.op_handling import OpHandling, ReplayAction


@dataclass(slots=True, eq=False)
class Doubt:
    """The chance that a tensor is not initialised throughout. Tensors that are so in the same places share one."""

    is_padding: bool = False  # it holds only if a grouped matmul was given rows past its last offset
    is_cleared: bool = False


# For a result that means nothing as it stands, though what an operator computes from it does: a kernel's workspace or
# statistics, and the target of a collective that may still be running.
NOT_A_VALUE = Doubt()


class UninitialisedMemory:
    """The doubts of one forward, by storage."""

    def __init__(self) -> None:
        self.is_unpadded: Tensor | None = None  # whether every grouped matmul so far computed all its rows
        self._doubts: dict[int, Doubt] = {}
        self._by_rows: dict[int, Doubt] = {}  # by number of rows, for what a compiled graph computes out of sight

    def doubt_of(self, tensor: Tensor, is_fused: bool = False) -> Doubt | None:
        """`is_fused`: a compiled graph made the tensor, from tensors that recut cannot name."""
        doubt = self._doubts.get(storage_key(tensor))
        if is_fused and self._by_rows and doubt is not NOT_A_VALUE:
            counts = (math.prod(tensor.shape[:stop]) for stop in range(1, tensor.dim() + 1))
            candidates = filter(None, map(self._by_rows.get, counts))
            doubt = next((candidate for candidate in candidates if not candidate.is_cleared), doubt)
        return None if doubt is None or doubt.is_cleared else doubt

    def trust(self, tensor: Tensor) -> None:
        """Notes a tensor that must be initialised throughout, or the step would be wrong with no recompute too."""
        doubt = self.doubt_of(tensor)
        if doubt is not None and doubt is not NOT_A_VALUE and not doubt.is_padding and _is_whole(tensor):
            doubt.is_cleared = True
        doubt = self._by_rows.get(_rows_of(tensor)) if self._by_rows else None
        if doubt is not None and not doubt.is_padding:
            doubt.is_cleared = True

    def follow(
        self, op: Any, args: Any, kwargs: Any, handling: OpHandling, inputs: Sequence[Tensor], result: Any
    ) -> Tensor | None:
        """Notes a call that has just run. For a grouped matmul, it returns which rows of the first operand count."""
        facts, rows = handling.facts, None
        is_plain = handling.is_simple and not handling.is_costly and type(result) is Tensor
        if is_plain and self._doubts.keys().isdisjoint(map(storage_key, inputs)):  # the fast path
            self._doubts.pop(storage_key(result), None)
            return None
        targets = handling.targets(args, kwargs) if handling.written else []
        results, doubt = targets or tensors_in([result]), None
        if handling.action in (ReplayAction.TRANSPORT, ReplayAction.WAIT) or not isinstance(op, OpOverload):
            self._set([*tensors_in([result]), *targets], NOT_A_VALUE)
            return None
        if facts.work is Work.GROUPED_MATMUL and (rows := self._computed_rows(op, args, kwargs)) is not None:
            doubt = Doubt(is_padding=True)
        elif handling.allocates or facts.work is Work.GROUPED_MATMUL or not facts.is_known:
            doubt = Doubt()
        elif facts.work is Work.MATMUL:
            for operand in inputs[handling.adds_first :][:2]:  # a term that is scaled by zero may be empty
                self.trust(operand)
        elif facts.work is not Work.ATTENTION and not handling.is_fresh:
            replaces = targets and (handling.overwrites or "out" in kwargs) and all(map(_is_whole, targets))
            read = [tensor for tensor in inputs if not (replaces and any(tensor is target for target in targets))]
            doubt = self._derived(read, handling.is_pointwise)
        if doubt is not None and results and not handling.allocates and facts.work is not Work.ELEMENTWISE:
            self._by_rows.update({_rows_of(tensor): Doubt(doubt.is_padding) for tensor in results})
        self._set(results, doubt)
        if handling.has_extras and doubt is None:
            self._set(results[1:], NOT_A_VALUE)
        return rows

    def _derived(self, inputs: Iterable[Tensor], is_pointwise: bool) -> Doubt | None:
        doubtful = [
            (tensor, doubt)
            for tensor in inputs
            if (doubt := self._doubts.get(storage_key(tensor))) and doubt is not NOT_A_VALUE and not doubt.is_cleared
        ]
        if not doubtful:
            return None
        first = doubtful[0][1]
        if is_pointwise and all(doubt is first and _is_whole(tensor) for tensor, doubt in doubtful):
            return first
        return Doubt(is_padding=all(doubt.is_padding for _, doubt in doubtful))

    def _computed_rows(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        offsets = named_arguments(op, args, kwargs).get("offs") if op.namespace == "aten" else None
        if offsets is None or args[0].dim() != 2 or args[1].dim() != 3 or not (offsets.numel() and len(args[0])):
            return None
        return call_directly(self._note_padding, len(args[0]), offsets)

    def _note_padding(self, count: int, offsets: Tensor) -> Tensor:
        rows = torch.arange(count, device=offsets.device, dtype=offsets.dtype) < offsets[-1]
        self.is_unpadded = rows[-1].clone() if self.is_unpadded is None else rows[-1] & self.is_unpadded
        return rows

    def _set(self, tensors: Iterable[Tensor], doubt: Doubt | None) -> None:
        for key in map(storage_key, tensors):
            if doubt is None:
                self._doubts.pop(key, None)
            else:
                self._doubts[key] = doubt


def _is_whole(tensor: Tensor) -> bool:
    """Whether a tensor covers its storage."""
    return tensor.layout is torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()


def _rows_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])
