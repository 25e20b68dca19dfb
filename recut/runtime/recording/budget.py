"""Keeps a model's whole step within a budget when no single graph holds it.

A call with new inputs runs every block at its lowest peak, as a captured graph or in a wrapper, and is recorded. The
planner then plans that record like any other graph, in `StepPlanner.plan`, and later calls follow the plan.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import (
    after_backward,
    next_sequence_number,
    nodes_since,
    retains_graph,
    roots_of_running_backward,
    sequence_number,
)
from recut.compat.deferring import without_torch_function
from recut.compat.dynamo import original_module
from recut.compat.frames import DynamoContext, oldest_graph_first
from recut.compat.modules import weight_tables
from recut.distributed.imbalance import warn_over_budget
from recut.distributed.step_agreement import RankProposal, StepAgreement
from recut.errors import BudgetError, show_bytes, warn_of_no_effect
from recut.integrations import gathering_groups
from recut.ir.plan import Plan
from recut.ops import tensors_in
from recut.options import DeviceShare, Options, ReplayTransport
from recut.registry import register
from recut.runtime.deferred.tensor import real_parts
from recut.runtime.in_flight import InFlight, warn_of_more_in_flight, warn_of_retained_graph
from recut.runtime.recording.call import BudgetedCall, Transports
from recut.runtime.recording.captured import CapturedBlocks, Leeway
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.nodes import unrecorded_peak
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.recording.signature import InputSignature, describe_inputs
from recut.runtime.recording.step import RecordedStep
from recut.runtime.recording.step_planner import StepPlan, StepPlanner
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.share.budget import DeviceBudget
from recut.runtime.share.meter import Measured, OutsideMemory

_REMEMBERED = 32  # kinds of input
_MOST_OVERSHOOT = 2  # a plan with room to spare serves inputs up to this many times larger than its own
_GROWTHS, _HEADROOM = 4, 0.1  # once inputs have outgrown this many plans, each new one leaves this share free
_CAPTURED = ("", -1)  # the place to which the growth of captured blocks is put down


@dataclass(eq=False)
class _KnownInputs:
    """What has been learned from the calls of one input signature."""

    inputs: InputSignature
    planner: StepPlanner | None  # None if one graph held the budget itself
    input_elements: Counter[str]  # by block
    is_outgrown: bool = False  # the next such call is recorded again
    largest: Counter[Place] = field(default_factory=Counter)  # the most that each place has saved in any of them


@dataclass
class _Ran:
    """One call, until its step has been measured."""

    inputs: InputSignature
    planned: StepPlan | None
    overshoot: float
    known: _KnownInputs | None = None  # once it has returned


class StepBudget:
    """One model's budget. `blocks` says, for each block that it may wrap, whether that holds an opaque transport."""

    spans_graphs = True

    def __init__(self, options: Options, blocks: dict[str, bool], wrappers: Sequence[tuple[str, str]]) -> None:
        self._options, self._blocks, self._wrappers = options, list(blocks), wrappers
        self._transports = Transports(indivisible={name: [] for name, is_opaque in blocks.items() if is_opaque})
        self._known: collections.deque[_KnownInputs] = collections.deque(maxlen=_REMEMBERED)
        self._in_flight, self._forwards = options.in_flight, InFlight()
        self._first_nodes: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)  # of the latest calls
        self._device = DeviceBudget(options, self._forwards) if isinstance(options.budget, DeviceShare) else None
        self._has_warned_of_rows = False
        self._latest_peak: Callable[[], int] = lambda: 0  # of the latest call, as predicted
        self._weight_tables: list[dict[str, Any]] | None = None  # as of the latest call that was recorded
        self._running = threading.local()
        self.root: Callable[[], nn.Module | None] = lambda: None
        register(self)

    @property
    def running(self) -> BudgetedCall | None:
        """The call of this budget's that this thread is inside, if any."""
        return vars(self._running).get("call")

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and original_module(model) is not self.root():
            return []
        results = (known.planner.plan(self._in_flight) for known in self._known if known.planner is not None)
        return [result.plan for result in results if isinstance(result, StepPlan)]

    def run(self, forward: Callable[[], Any], model: nn.Module, dynamo: DynamoContext, given: Any) -> Any:
        """Calls the forward of the root, or of a module between it and its blocks."""
        root = self.root() or model
        self.root = weakref.ref(root)  # a decorated model is first seen here
        is_one_graph = dynamo.callback is not None and any(known.planner is None for known in self._known)
        if (device := self._device) is None or is_one_graph:  # which holds a share itself
            return self._run(forward, root, model, dynamo, given, None)
        if self._forwards.is_idle:
            device.begin_batch([*self._weights(root), *tensors_in(tree_leaves(given))])
            self._options = dataclasses.replace(self._options, budget=device.bytes, accumulate=device.accumulates)
            for planner in filter(None, (known.planner for known in self._known)):
                planner.follow(self._options)
                planner.limit_bytes = device.limit_bytes
        try:
            return self._run(forward, root, model, dynamo, given, device)
        except BudgetError as error:
            raise device.explain(error) from None

    def free_bytes(self, root: nn.Module) -> float:
        """What a share of the device has left now."""
        assert self._device is not None
        return self._device.free_bytes(list(self._weights(root)))

    def close(self) -> None:
        """Stops measuring, as the set-up is removed."""
        if self._device is not None:
            self._device.close()

    def logits_were_read(self, count_bytes: int) -> None:
        """The caller has made logits that no record counts. From now on the model makes them, so all are outdated."""
        for known in self._known:
            known.is_outgrown = True
        budget = self._options.budget if self._device is None else None  # a share is measured
        if isinstance(budget, int) and (peak_bytes := self._latest_peak() + count_bytes) > budget:
            warn_over_budget(
                f"its logits were read before backward, so it may peak at {show_bytes(peak_bytes)} of a budget of "
                f"{show_bytes(budget)}. The next call plans for that."
            )

    def _run(
        self,
        forward: Callable[[], Any],
        root: nn.Module,
        model: nn.Module,
        dynamo: DynamoContext,
        given: Any,
        device: DeviceBudget | None,
    ) -> Any:
        inputs = describe_inputs(model, self._weights(root), dynamo, given, self._options)
        known = next((known for known in self._known if self._serves(known, inputs)), None)
        proposal, planned = self._proposal(known)
        if proposal.error is not None and not proposal.groups:
            raise proposal.error
        overshoot = known.inputs.overshoot(inputs) if known else 1.0
        call = self._begin_call(root, given, known, proposal, planned, overshoot)
        is_recorded, ran = known is None, _Ran(inputs, planned, overshoot)
        listener = functools.partial(self._measured, ran)
        with device.measuring(planned and planned[:2], listener) if device else contextlib.nullcontext():
            try:
                with scope.entered(budget=call), oldest_graph_first():
                    result = call.run(forward)
                outputs = _made_tensors([result] if known else [result, root])
                call.count_saves(outputs)
                known = ran.known = known or self._remember(call, inputs, root, model, outputs, device)
                error = known.planner.early_error() if is_recorded and known.planner else None
            except BaseException:
                call.agreement.abandon()
                raise
            finally:
                del self._running.call
                if call.input_elements:
                    self._transports.is_first_call = False
            if error is not None:
                self._known.remove(known)
            call.agreement.finish(error)
            if not is_recorded:
                self._compare(call, known, planned, overshoot)
        if known.planner is not None:
            self._latest_peak = (lambda: planned.plan.peak_bytes) if planned else known.planner.recorded_peak
        if known.planner is not None or device is not None:
            outside = None if model is root or device else next_sequence_number()
            on_backward = functools.partial(self._backward_began, known.planner, planned, is_recorded, outside)
            is_waiting = self._forwards.track(outputs, device.following(on_backward) if device else on_backward)
            if is_recorded and known.planner is not None:
                known.planner.awaits_backward = is_waiting
        return result

    def _begin_call(
        self,
        root: nn.Module,
        given: Any,
        known: _KnownInputs | None,
        proposal: RankProposal,
        planned: StepPlan | None,
        overshoot: float,
    ) -> BudgetedCall:
        recorder = ForwardRecorder(root, given, self._wrappers) if known is None else None
        if recorder is not None:
            self._weight_tables = weight_tables(root)
            if groups := gathering_groups(root):  # every replay gathers weights again
                self._transports.indivisible.update(dict.fromkeys(self._blocks, groups))
        agreement = StepAgreement(self._blocks, proposal, (weight.device for weight in self._weights(root)))
        captured, plans = self._captured_blocks(known, planned, overshoot), planned.blocks if planned else {}
        call = self._running.call = BudgetedCall(self._options, self._transports, agreement, plans, captured, recorder)
        if planned is not None:
            call.head_room = planned.head_room
        self._first_nodes.append(next_sequence_number())
        return call

    def _measured(self, ran: _Ran, measured: Measured) -> int | None:
        """Learns from a step under a share. Returns the peak that one of its calls should have had."""
        assert self._device is not None
        if ran.known is None or (step := ran.known.planner) is None:
            return None
        is_full_size = ran.known.inputs.shapes == ran.inputs.shapes
        grown_bytes = step.learn(measured.outside, is_full_size, self._device.tolerance_bytes)
        if ran.planned is None:
            if self._options.dump is not None:
                step.plan(self._in_flight)
            return step.recorded_peak(in_flight=measured.in_flight) if is_full_size else None
        is_foreseen = measured.in_flight <= ran.planned.plan.in_flight
        return int(ran.planned.plan.peak_bytes * ran.overshoot**2) + grown_bytes if is_foreseen else None

    def _weights(self, root: nn.Module) -> Iterator[Tensor]:
        if self._weight_tables is None:
            self._weight_tables = weight_tables(root)
        return (weight for table in self._weight_tables for weight in table.values() if weight is not None)

    def _captured_blocks(
        self, known: _KnownInputs | None, planned: StepPlan | None, overshoot: float
    ) -> CapturedBlocks:
        budget, copies = self._options.budget, self._in_flight * max(len(self._blocks), len(self._wrappers))
        if not isinstance(budget, int):
            return CapturedBlocks(copies, None, known is None, Leeway())
        if known is None or planned is None:
            return CapturedBlocks(copies, budget, known is None, Leeway())
        scale, spare_bytes = known.inputs.scale, max(0, budget - int(planned.plan.peak_bytes * overshoot**2))
        return CapturedBlocks(copies, budget, False, Leeway(scale * overshoot**2, scale * planned.slack, spare_bytes))

    def _serves(self, known: _KnownInputs, inputs: InputSignature) -> bool:
        """Whether a call needs no record of its own. Smaller inputs do, if larger ones were refused or unmeasured."""
        if known.is_outgrown or (overshoot := known.inputs.overshoot(inputs)) > _MOST_OVERSHOOT:
            return False
        step = known.planner
        if overshoot > 1:  # no tensor is taken to grow faster than the square of the tokens, as attention's scores do
            planned = None if step is None or step.is_waiting else step.plan(self._in_flight)
            return isinstance(planned, StepPlan) and overshoot**2 <= planned.slack
        if known.inputs == inputs or step is None or step.awaits_backward():
            return True
        return not step.is_waiting and isinstance(step.plan(self._in_flight), StepPlan)

    def _proposal(self, known: _KnownInputs | None) -> tuple[RankProposal, StepPlan | None]:
        """What this rank will propose to the others, and the plan that it comes from, if there is one yet."""
        everything = () if self._options.replay_transport is ReplayTransport.NEVER else self._blocks
        step = known.planner if known else None
        if step is None or step.is_waiting:
            return RankProposal(everything, is_recording=True), None
        if isinstance(planned := step.plan(self._in_flight), BudgetError):
            return RankProposal(everything, error=copy.copy(planned), groups=step.groups), None
        is_chunk = planned.plan.schedule.chained and len(step.groups) <= 1
        proposal = RankProposal(
            repeated=everything if is_chunk else planned.repeating_wrappers,
            wants_chunk=is_chunk,
            refuses_chunk=not planned.fits_as_chunk,
            groups=step.groups,
        )
        return proposal, planned

    def _remember(
        self,
        call: BudgetedCall,
        inputs: InputSignature,
        root: nn.Module,
        model: nn.Module,
        outputs: Sequence[Tensor],
        device: DeviceBudget | None,
    ) -> _KnownInputs:
        assert call.recorder is not None
        known = _KnownInputs(inputs, None, call.input_elements)
        if not call.in_one_graph:
            step = RecordedStep(call.recorder, root, model, outputs, call.heads)
            step.scale = inputs.scale
            known.planner = StepPlanner(step, self._options, call.saved_bytes, list(call.block_groups))
            if sum(other.inputs.form == inputs.form for other in self._known) >= _GROWTHS:
                known.planner.headroom = _HEADROOM
            for earlier in [other for other in self._known if other.is_outgrown and other.inputs == inputs]:
                known.largest |= earlier.largest
                self._known.remove(earlier)
            known.planner.reserved_bytes = known.planner.growth_bytes(known.largest)
            if device is not None:
                known.planner.outside = OutsideMemory(self._outside_limit_bytes(inputs))
                known.planner.limit_bytes = device.limit_bytes
            if not self._blocks and not step.recorder.blocks and not step.recorder.graph_nodes:
                warn_of_no_effect(f"{type(model).__name__} has no block, so its budget can replay nothing")
        self._known.append(known)
        return known

    def _outside_limit_bytes(self, inputs: InputSignature) -> int | None:
        """The most that code outside the model should take for new inputs, from what it took for others."""
        limits = (
            known.inputs.overshoot(inputs) ** 2 * known.planner.recorded.after_return.most_bytes
            for known in self._known
            if known.planner is not None and known.inputs.form == inputs.form and not known.planner.is_waiting
        )
        return min(map(math.ceil, limits), default=None)

    def _compare(self, call: BudgetedCall, known: _KnownInputs, planned: StepPlan | None, overshoot: float) -> None:
        """Warns if a forward has outgrown its plan, and has the next one recorded."""
        step, budget = known.planner, self._options.budget
        known.is_outgrown = call.is_stale or (step is None and not call.in_one_graph)
        if step is None or planned is None:
            return
        saved_bytes, scale = call.saved_bytes, known.inputs.scale * overshoot**2
        peak_bytes = max(int(planned.plan.peak_bytes * overshoot**2), planned.plan.peak_bytes + call.head_growth_bytes)
        peak_bytes += step.growth_bytes(saved_bytes, scale) + call.captured.growth_bytes - call.captured.relief_bytes
        if call.captured.is_short:
            step.reserved_bytes = max(step.reserved_bytes, call.captured.growth_bytes)
        saved_bytes[_CAPTURED] = call.captured.growth_bytes
        if overshoot == 1:
            known.largest |= saved_bytes
        given, recorded = call.input_elements, known.input_elements
        grown = [name for name, count in given.items() if 0 < math.ceil(scale * recorded[name]) < count]
        rows = call.monitor.deliveries.excess(step.recorded.recorder.deliveries.all, self._options.imbalance)
        causes = [
            f"{name} was given more than in the call that was planned: {given[name]} values, not {recorded[name]}."
            for name in grown[:1]
        ]
        if (excess := rows or call.captured.excess) and not self._has_warned_of_rows:
            causes.append(excess)
            self._has_warned_of_rows = True
        if isinstance(budget, int) and peak_bytes > max(budget, planned.plan.peak_bytes):
            causes.append(
                f"Its tensors are larger than those that were recorded, so it may peak at {show_bytes(peak_bytes)} of "
                f"a budget of {show_bytes(budget)}."
            )
        known.is_outgrown |= bool(causes)
        if causes and isinstance(budget, int):
            warn_over_budget(f"{' '.join(causes)} The next call plans again.")

    def _backward_began(
        self, step: StepPlanner | None, planned: StepPlan | None, is_recorded: bool, outside: int | None, in_flight: int
    ) -> None:
        """Warns of a backward that the plan did not foresee, and has later plans allow for it.

        `outside` is the first autograd node after a call that was not the root's.
        """
        if step is None:
            return
        recorded, before = step.recorded, step.recorded.outside
        if outside is not None:
            stop = min((number for number in self._first_nodes if number >= outside), default=math.inf)
            later = nodes_since(roots_of_running_backward(), outside, is_own_thread=False)
            nodes = [node for node in later if sequence_number(node) < stop]
            recorded.outside = max(before, unrecorded_peak(nodes), key=lambda peak: peak.likely_bytes)
        if planned is not None:
            peak_bytes = planned.plan.peak_bytes + recorded.outside.likely_bytes - before.likely_bytes
            budget = self._options.budget
            if isinstance(budget, int) and peak_bytes > budget and self._device is None:  # a share is measured
                warn_over_budget(
                    f"by an estimate, it peaks at {show_bytes(peak_bytes)} of a budget of {show_bytes(budget)}."
                )
            if in_flight > planned.plan.in_flight:
                warn_of_more_in_flight(planned.graph, planned.plan, in_flight)
            elif retains_graph() and not step.is_retained:
                warn_of_retained_graph(planned.graph, planned.plan)
            if torch.is_grad_enabled() and not step.creates_graph and isinstance(budget, int):
                warn_over_budget(
                    "its backward creates a graph, which no plan counts. Later calls take the lowest peak."
                )
        step.is_retained |= retains_graph()
        step.creates_graph |= torch.is_grad_enabled()
        self._in_flight = max(self._in_flight, in_flight)
        if is_recorded:
            recorded.backward_began()
        if is_recorded and self._device is None:
            after_backward(functools.partial(self._backward_ended, step, in_flight))

    def _backward_ended(self, step: StepPlanner, in_flight: int) -> None:
        step.plan(self._in_flight)  # which writes any dump
        step.warn_if_recorded_over(in_flight)


def _made_tensors(values: Sequence[Any]) -> list[Tensor]:
    """The tensors within some values, with what unmade logits hold in place of those."""
    with without_torch_function():
        tensors = RegionConfig("").reach().add(values).tensors
    return [part for tensor in tensors for part in real_parts(tensor)]
