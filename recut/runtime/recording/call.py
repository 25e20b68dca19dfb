"""One forward under a budget that wrappers hold: tells each block what to do, and keeps the ranks in step."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.compilers import CompiledFn
from recut.compat.distributed import is_point_to_point
from recut.compat.frames import DynamoContext, calling_frames
from recut.distributed.step_agreement import StepAgreement, unforeseen_transport
from recut.ir.plan import Schedule
from recut.ops import tensors_in
from recut.options import Options, ReplayTransport
from recut.runtime.deferred.heads import Heads
from recut.runtime.offloads import KeptOffload
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.monitor import StepMonitor
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.recording.splice import CompiledPiece, GraphRun
from recut.runtime.recording.step import BlockPlan, HeadRoom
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
    """One forward under a budget. With no `plans`, every block is wrapped and keeps as little as it may."""

    def __init__(
        self,
        options: Options,
        transports: Transports,
        agreement: StepAgreement,
        plans: Mapping[Place, BlockPlan],
        recorder: ForwardRecorder | None,
    ) -> None:
        self.recorder, self.agreement = recorder, agreement
        self.monitor = StepMonitor(weakref.proxy(self), options.structure.transport, recorder)
        self.input_elements: Counter[str] = Counter()  # the elements that each block was given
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

    @contextlib.contextmanager
    def block(self, region: RegionConfig, inputs: Any) -> Iterator[RegionConfig | None]:
        """Around a call of one of the budget's blocks. Gives the way to wrap it, if it is to be wrapped."""
        if self._block is not None:  # the outer block's plan covers it
            yield None
            return
        name = region.name
        self.input_elements[name] += sum(it.numel() for it in tree_leaves(inputs) if torch.is_tensor(it))
        self._move_to((name, self._calls[name]))
        self._calls[name] += 1
        plan = self._plans.get(self.monitor.place, BlockPlan())
        self._block, self._is_wrapped = region, self._must_wrap(name, plan)
        if self.has_plan and not (plan.is_wrapped and self.monitor.place in self._plans):
            plan = BlockPlan(offloaded_inputs=frozenset())  # the plan has left no host memory for it
        selection = _Selection(name, plan, self.agreement, self.recorder)
        wrapped = dataclasses.replace(region, selection=selection, chained=self.agreement.is_chunk)
        try:
            yield wrapped if self._is_wrapped else None
        finally:
            if self.recorder is not None and self._is_wrapped and self._transports.indivisible.get(name) == []:
                self.recorder.note_always_wrapped()
            self._block = None
            self._move_to(("", self._calls.total()))

    def _must_wrap(self, name: str, plan: BlockPlan) -> bool:
        groups = self._transports.indivisible.get(name)
        if groups is None:
            return plan.is_wrapped or self.agreement.must_wrap(name) or self.agreement.is_chunk
        if self._options.replay_transport is ReplayTransport.NEVER:
            return False
        for group in groups:
            self.agreement.meet(group)
        return all(self.agreement.repeats(group, name) for group in groups)

    def _move_to(self, place: Place) -> None:
        self.monitor.place = place
        if self.recorder is not None:
            self.recorder.place = place

    def claim_whole_head(self, path: str, elements: int) -> bool:
        """Whether the plan has room for a head with no tiles. What that makes is then not taken for growth."""
        sizes, spare_bytes = self.head_room
        size = next((size for size in sizes if size.path == path), None)
        if size is None:
            return False
        growth_bytes = max(0, size.peak_bytes * elements // size.elements - size.peak_bytes)
        others = list(sizes)
        others.remove(size)
        has_room = self.head_growth_bytes + growth_bytes <= spare_bytes
        self.head_room = HeadRoom(others, spare_bytes)
        if has_room:
            self.head_growth_bytes += growth_bytes
            self.monitor.made_bytes[self.monitor.place] -= size.forward_bytes * elements // size.elements
        return has_room

    def note_tiles(self, results: Sequence[torch.Tensor], scratch_bytes: int, backward_scratch_bytes: int) -> None:
        """Notes a loss that ran in tiles, whose temporaries no dispatch mode sees."""
        self.monitor.made_bytes[self.monitor.place] += max(scratch_bytes, backward_scratch_bytes)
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
        else:
            self.agreement.meet(group, block.name if block and not self._is_wrapped else None)
        # A region inside the block repeats the collective in its own replay, whatever the block's wrapper would keep.
        regions = sum(frame.f_code is wrap.__code__ for frame in calling_frames(StepMonitor.run.__code__))
        if block is not None and regions > (1 if self._is_wrapped else 0):
            self._found_indivisible(block.name, [group])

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
            self.agreement.meet(group)

    @property
    def _may_repeat(self) -> bool:
        return self._options.replay_transport is not ReplayTransport.NEVER

    def run_graph(
        self, entry: object, run: CompiledFn, args: Sequence[Any], piece: CompiledPiece | None, holds_budget: bool
    ) -> Sequence[Any]:
        """Calls a graph of our backend."""
        if holds_budget:
            self.in_one_graph = self.monitor.is_paused = True
            return run(*args)
        plan = self._plans.get(self.monitor.place)
        if self._block is not None and not self._is_wrapped and plan is not None and plan.graph is not None:
            return self._run_planned(entry, run, args, self._block, *plan.graph)
        recorder = self.recorder
        if recorder is None or piece is None:
            return run(*args)
        start, results = len(recorder.tables.ops), run(*args)
        if (planned := piece.planned(args)) is not None:
            recorder.ran_graph(GraphRun(entry, piece, *planned, self._options.imbalance, start), tensors_in(results))
        return results

    def _run_planned(
        self,
        entry: object,
        run: CompiledFn,
        args: Sequence[Any],
        block: RegionConfig,
        planned: GraphRun,
        schedule: Schedule,
    ) -> Sequence[Any]:
        """Runs a block's share of the plan. Dynamo may have chosen another graph for new sizes, which is wrapped."""
        if entry is planned.entry and (results := planned.piece.run_schedule(schedule, args)) is not None:
            return results
        self.is_stale = self._is_wrapped = True
        selection = _Selection(block.name, BlockPlan(), self.agreement, None)
        assert callable(entry)
        return wrap(dataclasses.replace(block, selection=selection), DynamoContext(), entry, args, {})  # type: ignore[no-any-return]
