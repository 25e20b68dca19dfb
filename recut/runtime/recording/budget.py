"""Keeps a model's whole step within a budget when no single graph holds it.

A call with new inputs runs every block at its lowest peak, as a captured graph or in a wrapper, and is recorded. The
planner then plans that record like any other graph, in `StepPlanner.plan`, and later calls follow the plan.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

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
from recut.compat.fsdp import bytes_just_gathered, is_fsdp2_unit
from recut.compat.modules import weight_tables
from recut.distributed.imbalance import warn_over_budget
from recut.distributed.step_agreement import RankProposal, StepAgreement
from recut.errors import BudgetError, warn_of_no_effect
from recut.integrations import gathering_groups
from recut.ir.plan import Plan
from recut.ops import tensors_in
from recut.options import Options, ReplayTransport
from recut.quantities import show_bytes
from recut.registry import register
from recut.runtime.controller.base import NOTHING_EARLY, Early, warn_if_over
from recut.runtime.controller.meter import OutsideMemory
from recut.runtime.controller.share import ShareController, controller_for
from recut.runtime.deferred.tensor import real_parts
from recut.runtime.forward_call import ForwardCall
from recut.runtime.recording.call import BudgetedCall
from recut.runtime.recording.captured import CapturedBlocks, Leeway
from recut.runtime.recording.known import KnownInputs
from recut.runtime.recording.monitor import StepMonitor, Transports
from recut.runtime.recording.nodes import unrecorded_peak
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.recording.signature import InputSignature, describe_inputs
from recut.runtime.recording.step import RecordedStep
from recut.runtime.recording.step_planner import StepPlan, StepPlanner
from recut.runtime.replay.region_call import reachable_tensors

_REMEMBERED = 32  # kinds of input
_GROWTHS, _HEADROOM = 4, 0.1  # once inputs have outgrown this many plans, each new one leaves this share free
_CREATES_GRAPH = "its backward creates a graph, which no plan counts. Later calls take the lowest peak."


class StepBudget:
    """One model's budget. `blocks` says, for each block that it may wrap, whether that holds an opaque transport."""

    spans_graphs = True

    def __init__(self, options: Options, blocks: dict[str, bool], wrappers: Sequence[tuple[str, str]]) -> None:
        self.controller, self._blocks, self._wrappers = controller_for(options), list(blocks), wrappers
        self.root: Callable[[], nn.Module | None] = lambda: None
        self._transports = Transports(indivisible={name: [] for name, is_opaque in blocks.items() if is_opaque})
        self._known: collections.deque[KnownInputs] = collections.deque(maxlen=_REMEMBERED)
        self._one_graph: list[InputSignature] = []  # the calls that ran as one graph, which holds the budget itself
        self._first_nodes: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)  # of the latest calls
        self._has_warned_of_rows = False
        self._latest_peak: Callable[[], int] = lambda: 0  # of the latest call, as predicted
        self._weight_tables: list[dict[str, Any]] | None = None  # as of the latest call that was recorded
        self._running = threading.local()
        register(self)

    @property
    def running(self) -> BudgetedCall | None:
        """The call of this budget's that this thread is inside, if any."""
        return vars(self._running).get("call")

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and original_module(model) is not self.root():
            return []
        results = (known.planner.plan() for known in self._known)
        return [result.plan for result in results if isinstance(result, StepPlan)]

    def run(self, run: Callable[[], Any], forward: ForwardCall) -> Any:
        """Calls the forward of the root, or of a module between it and its blocks, through `run`."""
        model, given, root = forward.module, forward.inputs, self.root() or forward.module
        self.root = weakref.ref(root)  # a decorated model is first seen here
        inputs = describe_inputs(forward, self._weights(root), self.controller.options)
        if any(own.growth(inputs) == 1 for own in self._one_graph):
            return self._run_as_one_graph(run, root, inputs)
        with self.controller.calling(itertools.chain(self._weights(root), _tensors_of(given)), self._gathered(root)):
            known = next((known for known in self._known if known.serves(inputs)), None)
            proposal, planned = self._proposal(known)
            recorder = self._begin_record(root, given) if known is None else None
            # A call that is being recorded is `known` by the time that its step has been measured.
            graph_and_plan = planned and planned[:2]
            self.controller.measure(graph_and_plan, lambda step: known.learn(inputs, planned, step) if known else None)
            error, captured = None, self._captured_blocks(known, planned, inputs)
            with self._calling(root, proposal, planned, captured, recorder) as call:
                result = call.run(run)
                outputs = _made_tensors([result] if known else [result, root])
                call.count_saves(outputs)
                if known is None and not call.in_one_graph:
                    known = self._remember(call, inputs, root, model, outputs)
                    if (error := known.planner.early_error()) is not None:
                        self._known.remove(known)
            call.agreement.finish(error)
            if known is not None and recorder is None:
                self._check(known, inputs, planned, call)
        if known is None:
            self._one_graph = [inputs, *self._one_graph[:_REMEMBERED]]
            self.controller.track(outputs, None)
        else:
            self._await_backward(known.planner, planned, outputs, recorder is not None, model is root)
        return result

    def free_bytes(self, root: nn.Module) -> float:
        """What a share of the device has left now."""
        assert isinstance(self.controller, ShareController)
        return self.controller.free_bytes(list(self._weights(root)))

    def logits_were_read(self, count_bytes: int) -> None:
        """The caller has made logits that no record counts. From now on the model makes them, so all are outdated."""
        for known in self._known:
            known.is_outgrown = True
        if not self.controller.is_measuring:
            peak_bytes = self._latest_peak() + count_bytes
            self._warn_if_over("its logits were read before backward, so it may peak", peak_bytes)

    def _gathered(self, root: nn.Module) -> Early:
        """Under a share: the bytes that FSDP has gathered for a call. If the blocks are units too, a plan has those."""
        if not (self.controller.is_measuring and is_fsdp2_unit(root)):
            return NOTHING_EARLY
        has_units = any(is_fsdp2_unit(root.get_submodule(name)) for name in self._blocks)
        return Early(*bytes_just_gathered(root)) if has_units else NOTHING_EARLY

    def _weights(self, root: nn.Module) -> Iterator[Tensor]:
        if self._weight_tables is None:
            self._weight_tables = weight_tables(root)
        return (weight for table in self._weight_tables for weight in table.values() if weight is not None)

    def _run_as_one_graph(self, run: Callable[[], Any], root: nn.Module, inputs: InputSignature) -> Any:
        """If the graph breaks after all, the blocks take their lowest peak, and the next such call is recorded."""
        with self._calling(root, self._proposal(None)[0], None, self._captured_blocks(None, None, None), None) as call:
            result = call.run(run)
        call.agreement.finish(None)
        if not call.in_one_graph:
            self._one_graph = [own for own in self._one_graph if own.growth(inputs) > 1]
        return result

    def _proposal(self, known: KnownInputs | None) -> tuple[RankProposal, StepPlan | None]:
        """What this rank will propose to the others, and the plan that it comes from, if there is one yet."""
        everything = () if self.controller.options.replay_transport is ReplayTransport.NEVER else self._blocks
        if known is None or known.planner.is_waiting:
            return RankProposal(everything, is_recording=True), None
        planned, groups = known.planner.plan(), list(known.planner.recorded.recorder.groups)
        if isinstance(planned, BudgetError):
            if not groups:  # no other rank is waiting to hear of it
                raise copy.copy(planned)
            return RankProposal(everything, error=copy.copy(planned), groups=groups), None
        is_chunk = planned.plan.schedule.chained and len(groups) <= 1
        repeated, refuses_chunk = everything if is_chunk else planned.repeating_wrappers, not planned.fits_as_chunk
        return RankProposal(repeated, wants_chunk=is_chunk, refuses_chunk=refuses_chunk, groups=groups), planned

    def _begin_record(self, root: nn.Module, given: Any) -> ForwardRecorder:
        self._weight_tables = weight_tables(root)
        if groups := gathering_groups(root):  # every replay gathers weights again
            self._transports.indivisible.update(dict.fromkeys(self._blocks, groups))
        return ForwardRecorder(root, given, self._wrappers)

    def _captured_blocks(
        self, known: KnownInputs | None, planned: StepPlan | None, inputs: InputSignature | None
    ) -> CapturedBlocks:
        options = self.controller.options
        budget = options.budget if isinstance(options.budget, int) else None
        leeway = known.leeway(inputs, planned, budget) if known and inputs and planned and budget else Leeway()
        return CapturedBlocks(options.in_flight * max(len(self._blocks), len(self._wrappers)), budget, leeway)

    @contextlib.contextmanager
    def _calling(
        self,
        root: nn.Module,
        proposal: RankProposal,
        planned: StepPlan | None,
        captured: CapturedBlocks,
        recorder: ForwardRecorder | None,
    ) -> Iterator[BudgetedCall]:
        agreement = StepAgreement(self._blocks, proposal, (weight.device for weight in self._weights(root)))
        monitor = StepMonitor(self.controller.options, self._transports, agreement, recorder)
        call = self._running.call = BudgetedCall(monitor, planned, captured)
        self._first_nodes.append(next_sequence_number())
        try:
            yield call
        except BaseException:
            agreement.abandon()
            raise
        finally:
            del self._running.call
            if call.input_elements:
                self._transports.is_first_call = False

    def _remember(
        self, call: BudgetedCall, inputs: InputSignature, root: nn.Module, model: nn.Module, outputs: Sequence[Tensor]
    ) -> KnownInputs:
        assert call.recorder is not None
        step = RecordedStep(call.recorder, root, model, outputs, call.heads)
        alike = [other for other in self._known if other.inputs.form == inputs.form]
        outgrown = [other for other in alike if other.is_outgrown and other.inputs == inputs]
        limits = (other.outside_bytes(inputs) for other in alike if not (other in outgrown or other.planner.is_waiting))
        step.scale, step.after_return = inputs.scale, OutsideMemory(min(limits, default=None))
        known = KnownInputs(inputs, StepPlanner(step, self.controller), call)
        if len(alike) >= _GROWTHS:
            known.planner.allow(headroom=_HEADROOM)
        for earlier in outgrown:
            known.replace(earlier)
            self._known.remove(earlier)
        if not self._blocks and not step.recorder.blocks and not step.recorder.graph_nodes:
            warn_of_no_effect(f"{type(model).__name__} has no block, so its budget can replay nothing")
        self._known.append(known)
        return known

    def _check(self, known: KnownInputs, inputs: InputSignature, planned: StepPlan | None, call: BudgetedCall) -> None:
        known.is_outgrown = call.is_stale or call.monitor.found_transport
        if planned is not None:
            recorded, imbalance = known.planner.recorded.recorder.deliveries.all, self.controller.options.imbalance
            excess = call.monitor.deliveries.excess(recorded, imbalance) or call.captured.excess
            has_warned, self._has_warned_of_rows = self._has_warned_of_rows, self._has_warned_of_rows or bool(excess)
            known.compare(inputs, planned, call, None if has_warned else excess)

    def _await_backward(
        self, step: StepPlanner, planned: StepPlan | None, outputs: Sequence[Tensor], is_recorded: bool, is_root: bool
    ) -> None:
        self._latest_peak = (lambda: planned.plan.peak_bytes) if planned else step.recorded_peak
        outside = None if is_root or self.controller.is_measuring else next_sequence_number()
        on_backward = functools.partial(self._backward_began, step, planned, is_recorded, outside)
        is_waiting = self.controller.track(outputs, planned and planned[:2], on_backward)
        if is_recorded:
            step.awaits_backward = is_waiting

    def _backward_began(
        self, step: StepPlanner, planned: StepPlan | None, is_recorded: bool, outside: int | None, in_flight: int
    ) -> None:
        """Warns of a backward that the plan did not foresee, and has later plans allow for it.

        `outside` is the first autograd node after a call that was not the root's.
        """
        recorded, before, allowed = step.recorded, step.recorded.outside, step.allowances
        if outside is not None:
            stop = min((number for number in self._first_nodes if number >= outside), default=math.inf)
            later = nodes_since(roots_of_running_backward(), outside, is_own_thread=False)
            nodes = [node for node in later if sequence_number(node) < stop]
            recorded.outside = max(before, unrecorded_peak(nodes), key=lambda peak: peak.likely_bytes)
        if planned is not None and not self.controller.is_measuring:
            grown_bytes = recorded.outside.likely_bytes - before.likely_bytes
            self._warn_if_over("by an estimate, it peaks", planned.plan.peak_bytes + grown_bytes)
        if retains_graph() and not allowed.retains_graph:
            step.allow(retains_graph=True)
            if planned is not None and in_flight <= planned.plan.in_flight:
                warn_if_over(planned.graph, planned.plan, planned.plan.in_flight + 1, "backward retains its graph")
        if torch.is_grad_enabled() and not allowed.creates_graph:
            step.allow(creates_graph=True)
            if planned is not None and planned.plan.budget_bytes is not None:
                warn_over_budget(_CREATES_GRAPH)
        if is_recorded:
            recorded.backward_began()
        if is_recorded and not self.controller.is_measuring:
            after_backward(functools.partial(self._backward_ended, step, in_flight))

    def _backward_ended(self, step: StepPlanner, in_flight: int) -> None:
        step.plan()  # which writes any dump
        if self.controller.options.limits_bytes:
            peak_bytes = step.recorded_peak(in_flight=in_flight)
            self._warn_if_over("it was recorded before it had a plan, and may have peaked", peak_bytes)

    def _warn_if_over(self, cause: str, peak_bytes: int) -> None:
        if isinstance(budget := self.controller.options.budget, int) and peak_bytes > budget:
            warn_over_budget(f"{cause} at {show_bytes(peak_bytes)} of a budget of {show_bytes(budget)}.")


def _tensors_of(given: Any) -> Iterator[Tensor]:
    """A generator, since only a share asks for them."""
    yield from tensors_in(tree_leaves(given))


def _made_tensors(values: Sequence[Any]) -> list[Tensor]:
    """The tensors within some values, with what unmade logits hold in place of those."""
    with without_torch_function():
        tensors = reachable_tensors(values)
    return [part for tensor in tensors for part in real_parts(tensor)]
