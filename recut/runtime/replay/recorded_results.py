"""The results of forward that a replay takes in place of running an operator again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from recut.compat.modes import without_dispatch_modes
from recut.ir.graph import Value
from recut.ops.call import dtype_name
from recut.passes.layout import memory_order
from recut.save_methods.base import Layout, SaveMethod


@dataclass
class RecordedResult:
    """What a call returned and wrote in forward.

    These are copies. A Triton or pybind kernel may write to a result in place, which no version counter would show.
    """

    shapes: list[torch.Size]  # those of its inputs, which a replay's must equal
    result: Any
    written: list[Tensor]
    is_spent: bool = False  # the last replay has taken the copies themselves

    @staticmethod
    def of(
        inputs: Sequence[Tensor],
        result: Any,
        targets: Sequence[Tensor],
        copy_result: Callable[[Tensor], Tensor] = Tensor.clone,
        copy_target: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> RecordedResult:
        """The record of a call that has just run. The copying is no part of the model's step, so no mode sees it."""
        with without_dispatch_modes(), torch.no_grad():
            copies = {id(target): copy_target(target) for target in targets}
            copied = map_tensors(result, lambda x: copies[id(x)] if id(x) in copies else copy_result(x))
        return RecordedResult([x.shape for x in inputs], copied, [copies[id(target)] for target in targets])

    def give(self, targets: Sequence[Tensor], is_last: bool = False) -> Any:
        """Repeats the call's writes, to these tensors, and returns its result. `is_last`: no replay will follow."""
        for target, value in zip(targets, self.written, strict=True):
            target.copy_(value)
        same = {id(value): target for target, value in zip(targets, self.written, strict=True)}
        result = map_tensors(self.result, lambda x: same[id(x)] if id(x) in same else x if is_last else x.clone())
        if is_last:
            self.result, self.written, self.is_spent = None, [], True
        return result


def map_tensors(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """An operator's result, with `change` applied to each tensor in it."""
    if isinstance(result, Tensor):
        return change(result)
    return type(result)([map_tensors(part, change) for part in result]) if isinstance(result, list | tuple) else result


ResultKey = tuple[str, str, int, int]  # an operator, the user's file and line, and how many calls came before there


class ResultSelection(Protocol):
    """Which costly results one wrapped call keeps from forward. A budget's plan decides that."""

    def keeps(self, key: ResultKey) -> bool:
        """Whether to keep the results of the matmul or attention call that has just run."""

    def save_method(self, key: ResultKey) -> SaveMethod | None:
        """How to keep them, if not as they are."""

    def offloads_input(self, position: int) -> bool:
        """Whether one of the call's inputs waits for backward on the host."""

    def repeats_collectives(self, group: str) -> bool:
        """Whether a replay runs this process group's collectives again. All its ranks give the same answer."""


@dataclass
class StoredResult:
    """The one result of a call, as a save method's stand-in."""

    shapes: list[torch.Size]  # those of the call's inputs
    method: SaveMethod
    parts: tuple[Tensor, ...]
    layout: Layout
    is_spent: bool = False

    @staticmethod
    def store(method: SaveMethod, inputs: Sequence[Tensor], result: Any) -> StoredResult | None:
        """None if the method does not suit this result."""
        order = memory_order(result) if isinstance(result, Tensor) else None
        if order is None or not method.accepts(Value("", 0, dtype_name(result.dtype), result.shape)):
            return None
        layout = Layout(result.dtype, result.device, order)
        return StoredResult([x.shape for x in inputs], method, method.store(result.detach(), False), layout)

    def give(self, targets: Sequence[Tensor], is_last: bool = False) -> Tensor:
        loaded = self.method.load(self.parts, self.layout)
        if is_last:
            self.parts, self.is_spent = (), True
        return loaded
