"""The dispatch mode that watches a forward which is recorded, and in later ones any uncaptured block's transport."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from recut.compat.autograd import is_in_backward
from recut.compat.distributed import group_name_of_call
from recut.compat.modes import ObserverMode
from recut.ops import OpCall, TransportKind, tensors_in
from recut.ops.transport import transport_direction
from recut.runtime.recording.deliveries import Deliveries, Place
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.replay.op_handling import ReplayAction, handling_of
from recut.runtime.replay.routes import with_targets
from recut.runtime.replay.transport_calls import TransportCalls


class Listener(Protocol):
    """The forward that is being watched."""

    def before_collective(self, op: Any, group: str) -> None: ...
    def on_opaque_transport(self, buffers: Sequence[object]) -> None: ...


class StepMonitor(ObserverMode):
    """Reports each transport, and passes every call on to the recorder if there is one."""

    def __init__(self, listener: Listener, transport_globs: tuple[str, ...], recorder: ForwardRecorder | None) -> None:
        super().__init__()
        self.place: Place = ("", 0)
        self.deliveries = Deliveries() if recorder is None else recorder.deliveries
        self.is_paused = False
        self._listener, self._globs, self._recorder = listener, transport_globs, recorder
        self._calls = TransportCalls(transport_globs, StepMonitor.run.__code__)

    def run(self, forward: Callable[[], Any]) -> Any:
        with self:
            return forward()

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handling = handling_of(op, self._globs)
        if self.is_paused or (handling.action is ReplayAction.VIEW and self._recorder is None) or is_in_backward():
            return op(*args, **kwargs)
        transport = handling.facts.transport if handling.action is ReplayAction.TRANSPORT else None
        if transport is TransportKind.COLLECTIVE:
            self._listener.before_collective(op, group_name_of_call(op, args, kwargs))
        elif transport is None and (handling.allocates or self._globs) and (frame := self._calls.running()):
            transport = transport_direction(frame.f_code.co_name)
        if transport not in (None, TransportKind.COLLECTIVE):
            self._listener.on_opaque_transport(self._calls.buffers)
        result = op(*args, **kwargs)
        if transport is not None or self._recorder is not None:
            results = [tensor for tensor in tensors_in((result,)) if tensor.layout is torch.strided]
            targets = handling.targets(args, kwargs)
            call = OpCall(
                op, args, kwargs, result, tensors_in([*args, *kwargs.values()]), with_targets(results, targets)
            )
            self._follow_rows(call, transport)
            if self._recorder is not None:
                self._recorder.record(call, handling, transport)
        return result

    def _follow_rows(self, call: OpCall, transport: TransportKind | None) -> None:
        if transport is TransportKind.COLLECTIVE:
            self.deliveries.exchanged(self.place, call)
        elif transport is TransportKind.DISPATCH:
            self.deliveries.dispatched(self.place, call.results)
        elif transport is TransportKind.COMBINE:
            self.deliveries.is_open = False
