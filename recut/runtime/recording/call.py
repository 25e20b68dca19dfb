"""One forward under a budget that no single graph holds: tells each block what to do, and keeps the ranks in step."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import next_sequence_number, nodes_since, saved_tensors_of, sequence_number
from recut.compat.compilers import CompiledFn
from recut.compat.distributed import is_point_to_point
from recut.compat.frames import calling_frames
from recut.distributed.step_agreement import StepAgreement, unforeseen_transport
from recut.ops import tensors_in
from recut.options import Options, ReplayTransport
from recut.runtime.capture.blocks import BlockCall
from recut.runtime.capture.schedules import BlockPlanner
from recut.runtime.deferred.heads import Heads
from recut.runtime.offloads import KeptOffload
from recut.runtime.recording.captured import CapturedBlocks
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.head_room import HeadRoom
from recut.runtime.recording.monitor import StepMonitor
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.recording.step import BlockPlan, CapturedPlan
from recut.runtime.replay.recorded_results import ResultKey
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap
from recut.save_methods.base import SaveMethod


@dataclass
class Transports:
    """What a budget has learned about a model's transport, which every rank learns at the same collective."""

    groups: set[str] = field(default_factory=set)
    # The blocks with a transport that a wrapper cannot keep, and its group. Ranks wrap one of these all or none, and
    # decide that before it begins. With no known group they cannot decide, so all wrap it.
    indivisible: dict[str, list[str]] = field(default_factory=dict)
    is_first_call: bool = True


class _Selection:
    """What one wrapped call keeps."""

    def __init__(self, block: str, plan: BlockPlan, agreement: StepAgreement, recorder: ForwardRecorder | None) -> None:
        self._block, self._kept, self._agreement = block, plan.kept, agreement
        self._offloaded = plan.offloaded_inputs
        self._recorder = recorder and weakref.ref(recorder)

    def keeps(self, key: ResultKey) -> bool:
        if self._recorder and (recorder := self._recorder()) is not None:
            recorder.offer(key)
        return key in self._kept

    def save_method(self, key: ResultKey) -> SaveMethod | None:
        method = self._kept[key]
        if method is None or not method.is_asynchronous:
            return method
        return scope.current.offloads and KeptOffload(scope.current.offloads)

    def offloads_input(self, position: int) -> bool:
        return self._offloaded is None or position in self._offloaded

    def repeats_collectives(self, group: str) -> bool:
        return self._agreement.repeats(group, self._block)


class BudgetedCall:
    """One forward under a budget. With no `plans`, every block keeps as little as it may."""

    def __init__(
        self,
        options: Options,
        transports: Transports,
        agreement: StepAgreement,
        plans: Mapping[Place, BlockPlan | CapturedPlan],
        captured: CapturedBlocks,
        recorder: ForwardRecorder | None,
    ) -> None:
        self.recorder, self.agreement, self.captured = recorder, agreement, captured
        self.monitor = StepMonitor(weakref.proxy(self), options.structure.transport, recorder)
        self.input_elements: Counter[str] = Counter()  # the elements that each block was given
        self.saved_bytes: Counter[Place] = Counter()  # by which a later forward is seen to have grown
        self.block_groups: dict[str, None] = {}  # those that its blocks use
        self.is_in_block = False
        self.in_one_graph = False  # a graph was the model's whole call, and held the budget itself
        self.has_plan = bool(plans)
        self.head_room = HeadRoom()
        self.head_growth_bytes = 0  # how much more than the plan counts the heads that ran whole may take
        self.heads: list[Heads] = []  # one for each call of the model's forward
        self.is_stale = False  # it ran other code than its plan knows
        self._options, self._transports, self._plans = options, transports, plans
        self._calls: Counter[str] = Counter()
        self._block: RegionConfig | None = None
        self._is_wrapped = False
        self._places, self._first_nodes = [self.monitor.place], [next_sequence_number()]

    def run(self, forward: Callable[[], Any]) -> Any:
        """Calls the model. Only a forward that is recorded runs under a dispatch mode."""
        return forward() if self.recorder is None else self.monitor.run(forward)

    @contextlib.contextmanager
    def _in_block(self, name: str, inputs: Any) -> Iterator[Place]:
        self.input_elements[name] += sum([tensor.numel() for tensor in tensors_in(inputs)])
        self._move_to(place := (name, self._calls[name]))
        self._calls[name] += 1
        self.is_in_block = True
        try:
            yield place
        finally:
            self.is_in_block, self._block = False, None
            self._move_to(("", self._calls.total()))

    def run_captured(self, planner: BlockPlanner, block: BlockCall, args: Sequence[Any]) -> Sequence[Any]:
        """Calls a captured block's graph, with the schedule that the plan and the other ranks allow."""
        graph, plan = planner.graph, self._plans.get((block.path, self._calls[block.path]))
        self.is_stale |= self.has_plan and not isinstance(plan, CapturedPlan)
        choice = self.captured.choose(planner, plan if isinstance(plan, CapturedPlan) else None, args)
        for group in graph.groups:
            self._meet_in_block(group, None)
        call = functools.partial(self.captured.run, planner, choice, block, args)
        with self._in_block(block.path, ()):
            if self.recorder is None:
                return call()[0]
            was_paused, self.monitor.is_paused = self.monitor.is_paused, True
            try:
                return self.recorder.captured(block.module, args, call)
            finally:
                self.monitor.is_paused = was_paused

    def note_uncaptured(self, path: str, reason: str) -> None:
        self.is_stale |= isinstance(self._plans.get((path, self._calls[path])), CapturedPlan)
        if self.recorder is not None:
            self.recorder.uncaptured.append((path, reason))

    def run_block(self, region: RegionConfig, inputs: Any, run: Callable[[RegionConfig | None], Any]) -> Any:
        """Calls the Python of one of the budget's blocks. `run` is given the way to wrap it, if it is to be wrapped."""
        if self.is_in_block:  # the outer block's plan covers it
            return run(None)
        with self._in_block(region.name, tree_leaves(inputs)) as place:
            plan = planned if isinstance(planned := self._plans.get(place), BlockPlan) else BlockPlan()
            self._block, self._is_wrapped = region, self._must_wrap(region.name, plan)
            self.is_stale |= isinstance(planned, CapturedPlan)
            if self.has_plan and not (plan.is_wrapped and plan is planned):
                plan = BlockPlan(offloaded_inputs=frozenset())  # the plan has left no host memory for it
            selection = _Selection(region.name, plan, self.agreement, self.recorder)
            wrapped = dataclasses.replace(region, selection=selection, chained=self.agreement.is_chunk)
            call = functools.partial(run, wrapped if self._is_wrapped else None)
            may_transport = self._transports.indivisible or (dist.is_available() and dist.is_initialized())
            try:
                return self.monitor.run(call) if self.recorder is None and may_transport else call()
            finally:
                if self.recorder is not None and self._is_wrapped and self._transports.indivisible.get(place[0]) == []:
                    self.recorder.note_always_wrapped()

    def dropped(self, tensor: torch.Tensor) -> None:
        """Notes a tensor that a wrapper has kept autograd from saving."""
        self.saved_bytes[self.monitor.place] += tensor.numel() * tensor.itemsize
        if self.recorder is not None:
            self.recorder.dropped(tensor)

    def count_saves(self, outputs: Sequence[torch.Tensor]) -> None:
        """After forward: adds what autograd has saved itself to each place's `saved_bytes`."""
        for node in nodes_since(outputs, self._first_nodes[0]):
            if saves := saved_tensors_of(node):
                place = self._places[bisect.bisect_right(self._first_nodes, sequence_number(node)) - 1]
                self.saved_bytes[place] += sum([tensor.numel() * tensor.itemsize for tensor, _ in saves])

    def _must_wrap(self, name: str, plan: BlockPlan) -> bool:
        groups = self._transports.indivisible.get(name)
        if groups is None:
            return plan.is_wrapped or self.agreement.must_wrap(name) or self.agreement.is_chunk
        if self._options.replay_transport is ReplayTransport.NEVER:
            return False
        for group in groups:
            self._meet_in_block(group, None)
        return all(self.agreement.repeats(group, name) for group in groups)

    def _move_to(self, place: Place) -> None:
        self.monitor.place = place
        self._places.append(place)
        self._first_nodes.append(next_sequence_number())
        if self.recorder is not None:
            self.recorder.place = place

    def claim_whole_head(self, path: str, elements: int) -> bool:
        """Whether the plan has room for a head with no tiles. What that makes is then not taken for growth."""
        whole, spare_bytes, _ = self.head_room
        if (head := next((head for head in whole if head.path == path), None)) is None:
            return False
        peak_bytes = head.whole_bytes(with_backward=True)
        growth_bytes = max(0, peak_bytes * elements // head.elements - peak_bytes)
        has_room = self.head_growth_bytes + growth_bytes <= spare_bytes
        self.head_room = HeadRoom([other for other in whole if other is not head], spare_bytes)
        if has_room:
            self.head_growth_bytes += growth_bytes
            self.saved_bytes[self.monitor.place] -= head.whole_bytes(with_backward=False) * elements // head.elements
        return has_room

    @property
    def tile_room_bytes(self) -> int:
        """How much more than the least the plan lets a tile of a head take."""
        return self.head_room.tile_bytes

    def note_tiles(self, results: Sequence[torch.Tensor], scratch_bytes: int, backward_scratch_bytes: int) -> None:
        """Notes a loss that ran in tiles, whose temporaries no dispatch mode sees."""
        self.saved_bytes[self.monitor.place] += max(scratch_bytes, backward_scratch_bytes)
        if self.recorder is not None:
            self.recorder.note_backward_scratch(results, backward_scratch_bytes)

    def before_collective(self, op: Any, group: str) -> None:
        if not group:
            return
        is_new, block = group not in self._transports.groups, self._block
        self._transports.groups.add(group)
        if is_point_to_point(op) and (is_new or block is None):
            # It may be part of a batch, during which nothing else can go through the device to connect the ranks.
            self.agreement.assume(group, self._transports.is_first_call and self._may_repeat)
        elif block is not None:
            self._meet_in_block(group, None if self._is_wrapped else block.name)
        elif self._transports.is_first_call:  # later, a rank that is not recording would not see it
            self.agreement.meet(group)
        # A region inside the block repeats the collective in its own replay, whatever the block's wrapper would keep.
        regions = sum(frame.f_code is wrap.__code__ for frame in calling_frames(StepMonitor.run.__code__))
        if block is not None and regions > (1 if self._is_wrapped else 0):
            self._found_indivisible(block.name, [group])

    def _meet_in_block(self, group: str, unwrapped: str | None) -> None:
        self.block_groups[group] = None
        self.agreement.meet(group, unwrapped)

    def on_opaque_transport(self, buffers: Sequence[object]) -> None:
        if self._block is not None:
            held = (it for buffer in buffers for it in vars(buffer).values() if isinstance(it, dist.ProcessGroup))
            self._found_indivisible(self._block.name, [str(group.group_name) for group in held][:1])

    def _found_indivisible(self, block: str, groups: list[str]) -> None:
        known = self._transports.indivisible
        if self.recorder is not None:
            self.recorder.note_indivisible()
        if block not in known:
            known[block], self.is_stale = groups, True
            if groups and not self._transports.is_first_call:
                self.agreement.require_alike(groups[0], block, self._is_wrapped)
            elif not self._transports.is_first_call:
                raise unforeseen_transport(block)
        elif groups and not known[block] and self._transports.is_first_call:
            known[block] = groups
        for group in groups if self._transports.is_first_call else ():
            self._meet_in_block(group, None)

    @property
    def _may_repeat(self) -> bool:
        return self._options.replay_transport is not ReplayTransport.NEVER

    def run_graph(
        self,
        run: CompiledFn,
        args: Sequence[Any],
        peak_bytes: Callable[[Sequence[Any]], tuple[int, int]] | None,
        holds_budget: bool,
    ) -> Sequence[Any]:
        """Calls a graph of our backend that is no captured block. A training graph knows the peaks of its passes."""
        if holds_budget:
            self.in_one_graph = self.monitor.is_paused = True
        if holds_budget or self.recorder is None or peak_bytes is None:
            return run(*args)
        start, results = len(self.recorder.tables.ops), run(*args)
        self.recorder.ran_graph(start, peak_bytes(args), tensors_in(results))
        return results
