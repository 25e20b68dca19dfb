"""The dispatch mode that watches a forward which is recorded, and in later ones any uncaptured block's transport.

It meets the other ranks before a block's first collective, and finds the transports that a wrapper cannot keep.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from recut.compat.autograd import is_in_backward
from recut.compat.distributed import group_name_of_call, is_point_to_point
from recut.compat.frames import calling_frames
from recut.compat.modes import ObserverMode
from recut.distributed.step_agreement import StepAgreement, unforeseen_transport
from recut.ops import OpCall, TransportKind, tensors_in
from recut.ops.transport import transport_direction
from recut.options import Options, ReplayTransport
from recut.runtime.recording.deliveries import Deliveries, Place
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.replay.op_handling import ReplayAction, handling_of
from recut.runtime.replay.routes import with_targets
from recut.runtime.replay.transport_calls import TransportCalls
from recut.runtime.replay.wrapper import wrap


@dataclass
class Transports:
    """What a budget has learned about a model's transport, which every rank learns at the same collective."""

    groups: set[str] = field(default_factory=set)
    # The blocks with a transport that a wrapper cannot keep, and its group. Ranks wrap one of these all or none, and
    # decide that before it begins. With no known group they cannot decide, so all wrap it.
    indivisible: dict[str, list[str]] = field(default_factory=dict)
    is_first_call: bool = True


class StepMonitor(ObserverMode):
    """Follows the transport of one forward, and passes every call on to the recorder if there is one."""

    def __init__(
        self, options: Options, transports: Transports, agreement: StepAgreement, recorder: ForwardRecorder | None
    ) -> None:
        super().__init__()
        self.agreement, self.recorder, self._transports = agreement, recorder, transports
        self.place: Place = ("", 0)
        self.deliveries = Deliveries() if recorder is None else recorder.deliveries
        self.is_paused = False
        self.found_transport = False  # an indivisible one, in a block that was not known to have any
        self._globs = options.structure.transport
        self._may_repeat = options.replay_transport is not ReplayTransport.NEVER
        self._calls = TransportCalls(self._globs, StepMonitor.run.__code__)
        self._block: str | None = None  # the one whose Python is running
        self._is_wrapped = False

    def run(self, forward: Callable[[], Any]) -> Any:
        with self:
            return forward()

    def must_wrap(self, block: str, is_planned: bool) -> bool:
        """Whether a block needs a wrapper, for this rank's plan or for the collectives that the ranks will repeat."""
        if (groups := self._transports.indivisible.get(block)) is None:
            return is_planned or self.agreement.must_wrap(block) or self.agreement.is_chunk
        for group in groups if self._may_repeat else ():
            self.meet_in_block(group)
        return self._may_repeat and all(self.agreement.repeats(group, block) for group in groups)

    def run_block(self, block: str, is_wrapped: bool, forward: Callable[[], Any]) -> Any:
        """Calls a block's Python. Unless the whole forward is being watched, so is this if it may have a transport."""
        self._block, self._is_wrapped, indivisible = block, is_wrapped, self._transports.indivisible
        may_transport = indivisible or (dist.is_available() and dist.is_initialized())
        try:
            return self.run(forward) if self.recorder is None and may_transport else forward()
        finally:
            self._block = None
            if self.recorder is not None and is_wrapped and indivisible.get(block) == []:
                self.recorder.note_always_wrapped()

    def meet_in_block(self, group: str, unwrapped: str | None = None) -> None:
        """Before a block uses a group. `unwrapped` is that block, if it has already begun with no wrapper."""
        if self.recorder is not None:
            self.recorder.groups[group] = None
        self.agreement.meet(group, unwrapped)

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handling = handling_of(op, self._globs)
        if self.is_paused or (handling.action is ReplayAction.VIEW and self.recorder is None) or is_in_backward():
            return op(*args, **kwargs)
        transport = handling.facts.transport if handling.action is ReplayAction.TRANSPORT else None
        if transport is TransportKind.COLLECTIVE and (group := group_name_of_call(op, args, kwargs)):
            self._before_collective(op, group)
        elif transport is None and (handling.allocates or self._globs) and (frame := self._calls.running()):
            transport = transport_direction(frame.f_code.co_name)
        if transport not in (None, TransportKind.COLLECTIVE) and self._block is not None:
            held = (value for buffer in self._calls.buffers for value in vars(buffer).values())
            groups = [str(group.group_name) for group in held if isinstance(group, dist.ProcessGroup)]
            self._found_indivisible(self._block, groups[:1])
        result = op(*args, **kwargs)
        if transport is not None or self.recorder is not None:
            results = [tensor for tensor in tensors_in((result,)) if tensor.layout is torch.strided]
            targets = handling.targets(args, kwargs)
            call = OpCall(
                op, args, kwargs, result, tensors_in([*args, *kwargs.values()]), with_targets(results, targets)
            )
            self._follow_rows(call, transport)
            if self.recorder is not None:
                self.recorder.record(call, handling, transport)
        return result

    def _before_collective(self, op: Any, group: str) -> None:
        is_new, block = group not in self._transports.groups, self._block
        self._transports.groups.add(group)
        if is_point_to_point(op) and (is_new or block is None):
            # It may be part of a batch, during which nothing else can go through the device to connect the ranks.
            self.agreement.assume(group, self._transports.is_first_call and self._may_repeat)
        elif block is not None:
            self.meet_in_block(group, None if self._is_wrapped else block)
        elif self._transports.is_first_call:  # later, a rank that is not recording would not see it
            self.agreement.meet(group)
        # A region inside the block repeats the collective in its own replay, whatever the block's wrapper would keep.
        regions = sum(frame.f_code is wrap.__code__ for frame in calling_frames(StepMonitor.run.__code__))
        if block is not None and regions > (1 if self._is_wrapped else 0):
            self._found_indivisible(block, [group])

    def _found_indivisible(self, block: str, groups: list[str]) -> None:
        known, is_first_call = self._transports.indivisible, self._transports.is_first_call
        if self.recorder is not None:
            self.recorder.note_indivisible()
        if block not in known:
            known[block], self.found_transport = groups, True
            if groups and not is_first_call:
                self.agreement.require_alike(groups[0], block, self._is_wrapped)
            elif not is_first_call:
                raise unforeseen_transport(block)
        elif groups and not known[block] and is_first_call:
            known[block] = groups
        for group in groups if is_first_call else ():
            self.meet_in_block(group)

    def _follow_rows(self, call: OpCall, transport: TransportKind | None) -> None:
        if transport is TransportKind.COLLECTIVE:
            self.deliveries.exchanged(self.place, call)
        elif transport is TransportKind.DISPATCH:
            self.deliveries.dispatched(self.place, call.results)
        elif transport is TransportKind.COMBINE:
            self.deliveries.is_open = False
