"""Tells the other ranks that a block which they may have captured has a wrapper on this one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from recut.compat.distributed import group_name_of_call, is_point_to_point
from recut.compat.modes import ObserverMode
from recut.distributed.agreement import leave_agreement
from recut.distributed.host_reduce import on_accelerator
from recut.ops import TransportKind, transport_of


class LeavingWatch(ObserverMode):
    """A mode around one forward of such a block. A rank that captured it is waiting before its first collective.

    `told` are the process groups that know already. `on_told` is called for each other one, unless the call `is_idle`
    on all its ranks: a frozen block needs no gradient, and must not cost the blocks of its kind their capture.
    """

    def __init__(self, told: Iterable[str], on_told: Callable[[], None], block: nn.Module, is_idle: bool) -> None:
        super().__init__()
        self._told, self._on_told, self._is_idle = {"", *told}, on_told, is_idle
        self._devices = [weight.device for weight in block.parameters()]

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_collective = transport_of(op) is TransportKind.COLLECTIVE and not is_point_to_point(op)
        if is_collective and (group := group_name_of_call(op, args, kwargs)) not in self._told:
            self._told.add(group)
            with on_accelerator(self._devices):
                self._is_idle = leave_agreement([group], self._is_idle)
            if not self._is_idle:
                self._on_told()
        return op(*args, **kwargs)
