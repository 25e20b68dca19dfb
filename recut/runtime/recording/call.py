"""One forward under a budget that no single graph holds: tells each block what to do, and counts what it saves."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import next_sequence_number, nodes_since, saved_tensors_of, sequence_number
from recut.compat.compilers import CompiledFn
from recut.compat.frames import oldest_graph_first
from recut.distributed.step_agreement import StepAgreement
from recut.ops import tensors_in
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
from recut.runtime.recording.step_planner import StepPlan
from recut.runtime.replay.recorded_results import ResultKey
from recut.runtime.replay.region_call import RegionConfig
from recut.save_methods.base import SaveMethod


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
    """One forward under a budget. With no plan, every block keeps as little as it may."""

    def __init__(self, monitor: StepMonitor, planned: StepPlan | None, captured: CapturedBlocks) -> None:
        self.monitor, self.recorder, self.agreement = monitor, monitor.recorder, monitor.agreement
        self.captured = captured
        self.input_elements: Counter[str] = Counter()  # the elements that each block was given
        self.saved_bytes: Counter[Place] = Counter()  # by which a later forward is seen to have grown
        self.is_in_block = False
        self.in_one_graph = False  # a graph was the model's whole call, and held the budget itself
        self.is_stale = False  # it ran other code than its plan knows
        self.head_growth_bytes = 0  # how much more than the plan counts the heads that ran whole may take
        self.heads: list[Heads] = []  # one for each call of the model's forward
        self._plans, self.head_room = (planned.blocks, planned.head_room) if planned else ({}, HeadRoom())
        self.has_plan = bool(self._plans)
        self._calls: Counter[str] = Counter()
        self._places, self._first_nodes = [self.monitor.place], [next_sequence_number()]

    def run(self, forward: Callable[[], Any]) -> Any:
        """Calls the model. Only a forward that is recorded runs under a dispatch mode."""
        with scope.entered(budget=self), oldest_graph_first():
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
            self.is_in_block = False
            self._move_to(("", self._calls.total()))

    def run_captured(self, planner: BlockPlanner, block: BlockCall, args: Sequence[Any]) -> Sequence[Any]:
        """Calls a captured block's graph, with the schedule that the plan and the other ranks allow."""
        graph, plan = planner.graph, self._plans.get((block.path, self._calls[block.path]))
        self.is_stale |= self.has_plan and not isinstance(plan, CapturedPlan)
        chosen = self.captured.choose(planner, plan if isinstance(plan, CapturedPlan) else None, args)
        for group in graph.groups:
            self.monitor.meet_in_block(group)
        with self._in_block(block.path, ()):
            if self.recorder is None:
                return self.captured.run(graph, chosen, block, args)
            was_paused, self.monitor.is_paused = self.monitor.is_paused, True
            try:
                record = functools.partial(self.captured.record, graph, chosen, block, args)
                return self.recorder.captured(block.module, args, record)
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
            is_wrapped = self.monitor.must_wrap(region.name, plan.is_wrapped)
            self.is_stale |= isinstance(planned, CapturedPlan)
            if self.has_plan and not (plan.is_wrapped and plan is planned):
                plan = BlockPlan(offloaded_inputs=frozenset())  # the plan has left no host memory for it
            selection = _Selection(region.name, plan, self.agreement, self.recorder)
            wrapped = dataclasses.replace(region, selection=selection, chained=self.agreement.is_chunk)
            return self.monitor.run_block(region.name, is_wrapped, lambda: run(wrapped if is_wrapped else None))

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
