"""Keeps a model's whole step within a budget when no single graph holds it.

A call with new inputs wraps every block, which is the lowest peak there is, and is recorded. The planner then plans
that record like any other graph, and later calls follow the plan.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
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
from recut.compat.dynamo import original_module
from recut.compat.frames import DynamoContext, oldest_graph_first
from recut.distributed.imbalance import warn_over_budget
from recut.distributed.step_agreement import StepAgreement, Wishes
from recut.errors import BudgetError, show_bytes, warn_of_no_effect
from recut.integrations import gathering_groups
from recut.ir.plan import Plan
from recut.ops import tensors_in
from recut.options import DeviceShare, Options, ReplayTransport
from recut.registry import register
from recut.runtime.device_budget import DeviceBudget
from recut.runtime.in_flight import InFlight, warn_of_more_in_flight, warn_of_retained_graph
from recut.runtime.recording.call import BudgetedCall, Transports
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.largest import largest_shapes
from recut.runtime.recording.nodes import unrecorded_peak
from recut.runtime.recording.planned import Planned, PlannedStep
from recut.runtime.recording.recorder import ForwardRecorder
from recut.runtime.recording.step import RecordedStep
from recut.runtime.replay.region_call import RegionConfig

_REMEMBERED = 32  # kinds of input


@dataclass(frozen=True)
class _InputSignature:
    """What a call's memory depends on. A plan applies to a call of equal `form`, whose `sizes` are no larger."""

    form: tuple[Any, ...]
    sizes: tuple[int, ...]
    largest: tuple[int, ...]  # the same, with the lengths of the `largest` option
    scale: float  # how many times as many tokens that is

    def covers(self, other: _InputSignature) -> bool:
        return self.form == other.form and all(map(operator.ge, self.largest, other.sizes))


def _describe_inputs(model: nn.Module, dynamo: DynamoContext, inputs: Any, options: Options) -> _InputSignature:
    tensors = RegionConfig("").reach().add([inputs]).tensors
    switches = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, bool | None)]
    trained = [(weight.requires_grad, weight.dtype) for weight in model.parameters()]
    autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    layouts = [(tensor.dim(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
    form = layouts, switches, trained, autocast, model.training, id(dynamo.callback), id(model)
    shapes, scale = largest_shapes(tensors, options.largest)
    sizes = tuple(size for tensor in tensors for size in tensor.shape)
    return _InputSignature(form, sizes, tuple(size for shape in shapes for size in shape), scale)


@dataclass(eq=False)
class _KnownInputs:
    """What has been learned from the calls of one input signature."""

    inputs: _InputSignature
    planned: PlannedStep | None  # None if one graph held the budget itself
    input_elements: Counter[str]  # by block
    is_outgrown: bool = False  # the next such call is recorded again
    largest: Counter[Place] = field(default_factory=Counter)  # the most that each place has made in any of them


class WrapperBudget:
    """One model's budget. `blocks` says, for each block that it may wrap, whether that holds an opaque transport."""

    spans_graphs = True

    def __init__(self, options: Options, blocks: dict[str, bool], wrappers: Sequence[tuple[str, str]]) -> None:
        self._options, self._blocks, self._wrappers = options, list(blocks), wrappers
        self._transports = Transports(indivisible={name: [] for name, is_opaque in blocks.items() if is_opaque})
        self._known: collections.deque[_KnownInputs] = collections.deque(maxlen=_REMEMBERED)
        self._in_flight, self._forwards = options.in_flight, InFlight()
        self._first_nodes: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)  # of the latest calls
        self._device = DeviceBudget(options) if isinstance(options.budget, DeviceShare) else None
        self._has_warned_of_rows = False
        self._running = threading.local()
        self.root: Callable[[], nn.Module | None] = lambda: None
        register(self)

    @property
    def is_running(self) -> bool:
        """Whether this thread is inside one of the budget's calls."""
        return bool(vars(self._running))

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and original_module(model) is not self.root():
            return []
        results = (known.planned.plan(self._in_flight) for known in self._known if known.planned is not None)
        return [result.plan for result in results if isinstance(result, Planned)]

    def run(self, forward: Callable[[], Any], model: nn.Module, dynamo: DynamoContext, given: Any) -> Any:
        """Calls the forward of the root, or of a module between it and its blocks."""
        root = self.root() or model
        self.root = weakref.ref(root)  # a decorated model is first seen here
        if self._device is None:
            return self._run(forward, root, model, dynamo, given)
        if self._forwards.is_idle and not any(known.planned is None for known in self._known):
            budget = self._device.update([*root.parameters(), *root.buffers(), *tensors_in(tree_leaves(given))])
            self._options = dataclasses.replace(self._options, budget=budget, accumulate=self._device.accumulates)
            for known in self._known:
                assert known.planned is not None
                known.planned.follow(self._options)
        try:
            return self._run(forward, root, model, dynamo, given)
        except BudgetError as error:
            raise self._device.explain(error) from None

    def _run(
        self, forward: Callable[[], Any], root: nn.Module, model: nn.Module, dynamo: DynamoContext, given: Any
    ) -> Any:
        inputs = _describe_inputs(model, dynamo, given, self._options)
        known = next((it for it in self._known if self._serves(it, inputs)), None)
        wishes, planned = self._wishes(known)
        if wishes.error is not None and not wishes.groups:
            raise wishes.error
        recorder = ForwardRecorder(root, given, self._wrappers) if known is None else None
        if recorder is not None and (groups := gathering_groups(root)):  # every replay gathers weights again
            self._transports.indivisible.update(dict.fromkeys(self._blocks, groups))
        agreement = StepAgreement(self._blocks, wishes, [weight.device for weight in root.parameters()])
        call = BudgetedCall(self._options, self._transports, agreement, planned.blocks if planned else {}, recorder)
        if planned is not None:
            call.head_room = planned.head_room
        self._first_nodes.append(next_sequence_number())
        self._running.call = call
        try:
            with scope.entered(budget=call), oldest_graph_first():
                result = forward() if known and known.planned is None else call.monitor.run(forward)
            outputs = RegionConfig("").reach().add([result] if known else [result, root]).tensors
            known = known or self._remember(call, inputs, root, model, outputs)
            error = known.planned.early_error() if recorder and known.planned else None
        except BaseException:
            agreement.abandon()
            raise
        finally:
            del self._running.call
            if call.input_elements:
                self._transports.is_first_call = False
        if error is not None:
            self._known.remove(known)
        agreement.finish(error)
        if recorder is None:
            self._compare(call, known, planned)
        if known.planned is not None:
            outside = None if model is root else next_sequence_number()
            on_backward = functools.partial(self._backward_began, known.planned, planned, recorder is not None, outside)
            is_waiting = self._forwards.track(outputs, on_backward)
            if recorder is not None:
                known.planned.is_waiting = is_waiting
        return result

    def _serves(self, known: _KnownInputs, inputs: _InputSignature) -> bool:
        """Whether a call needs no record of its own. Smaller inputs than those that were refused may yet fit."""
        if known.is_outgrown or not known.inputs.covers(inputs):
            return False
        step = known.planned
        return (
            known.inputs == inputs
            or step is None
            or step.is_waiting()
            or isinstance(step.plan(self._in_flight), Planned)
        )

    def _wishes(self, known: _KnownInputs | None) -> tuple[Wishes, Planned | None]:
        """What this rank will propose to the others, and the plan that it comes from, if there is one yet."""
        everything = () if self._options.replay_transport is ReplayTransport.NEVER else self._blocks
        step = known.planned if known else None
        if step is None or step.is_waiting():  # in the latter case, its backward has yet to be measured
            return Wishes(everything, is_recording=True), None
        if isinstance(planned := step.plan(self._in_flight), BudgetError):
            return Wishes(everything, error=copy.copy(planned), groups=step.groups), None
        repeated = {name for (name, _), plan in planned.blocks.items() if plan.is_wrapped and plan.repeats_collectives}
        is_chunk = planned.plan.schedule.chained and len(step.groups) <= 1
        wishes = Wishes(
            repeated=everything if is_chunk else repeated,
            wants_chunk=is_chunk,
            refuses_chunk=not planned.fits_as_chunk,
            groups=step.groups,
        )
        return wishes, planned

    def _remember(
        self, call: BudgetedCall, inputs: _InputSignature, root: nn.Module, model: nn.Module, outputs: Sequence[Tensor]
    ) -> _KnownInputs:
        assert call.recorder is not None
        known = _KnownInputs(inputs, None, call.input_elements)
        if not call.in_one_graph:
            step = RecordedStep(call.recorder, root, model, outputs, call.heads)
            step.scale = inputs.scale
            known.planned = PlannedStep(step, self._options, call.monitor.made_bytes, call.agreement.groups)
            for earlier in [it for it in self._known if it.is_outgrown and it.inputs == inputs]:
                known.largest |= earlier.largest
                self._known.remove(earlier)
            known.planned.reserved_bytes = known.planned.growth_bytes(known.largest)
            if not call.input_elements and not step.recorder.blocks and not step.recorder.graph_nodes:
                warn_of_no_effect(f"no block of {type(model).__name__} was called, so its budget can replay nothing")
        self._known.append(known)
        return known

    def _compare(self, call: BudgetedCall, known: _KnownInputs, planned: Planned | None) -> None:
        """Warns if a forward has outgrown its plan, and has the next one recorded."""
        step, budget = known.planned, self._options.budget
        known.is_outgrown = call.is_stale or (step is None and not call.in_one_graph)
        if step is None or planned is None:
            return
        # A block's compiled variant shows other kernels than were recorded, so their bytes cannot be compared.
        compiled = {place for place, plan in planned.blocks.items() if plan.graph is not None}
        made_bytes = Counter({place: size for place, size in call.monitor.made_bytes.items() if place not in compiled})
        known.largest |= made_bytes
        given, recorded = call.input_elements, known.input_elements
        grown = [name for name, count in given.items() if count > math.ceil(known.inputs.scale * recorded[name])]
        rows = call.monitor.deliveries.excess(step.recorded.recorder.deliveries.all, self._options.imbalance)
        peak_bytes = planned.plan.peak_bytes + step.growth_bytes(made_bytes) + call.head_growth_bytes
        causes = [
            f"{name} was given more than in the call that was planned: {given[name]} values, not {recorded[name]}."
            for name in grown[:1]
        ]
        if rows and not self._has_warned_of_rows:
            causes.append(rows)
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
        self, step: PlannedStep, planned: Planned | None, is_recorded: bool, outside: int | None, in_flight: int
    ) -> None:
        """Warns of a backward that the plan did not foresee, and has later plans allow for it.

        `outside` is the first autograd node after a call that was not the root's.
        """
        recorded, before = step.recorded, step.recorded.outside
        if outside is not None:
            stop = min((number for number in self._first_nodes if number >= outside), default=math.inf)
            later = nodes_since(roots_of_running_backward(), outside, is_own_thread=False)
            nodes = [node for node in later if sequence_number(node) < stop]
            recorded.outside = max(before, unrecorded_peak(nodes), key=lambda it: it.likely_bytes)
        if planned is not None:
            peak_bytes = planned.plan.peak_bytes + recorded.outside.likely_bytes - before.likely_bytes
            budget = self._options.budget
            if isinstance(budget, int) and peak_bytes > budget:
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
            after_backward(functools.partial(self._backward_ended, step, in_flight))

    def _backward_ended(self, step: PlannedStep, in_flight: int) -> None:
        if isinstance(planned := step.plan(self._in_flight), Planned) and self._device is not None:
            self._device.announce(planned.graph, planned.plan)
        step.warn_if_recorded_over(in_flight)
