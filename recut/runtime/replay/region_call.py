"""One call of a wrapped region: runs it without keeping its saved tensors, and replays it when backward needs one.

This is activation checkpointing with saved-tensor hooks. Forward is the same for both kinds of wrapper, so one that
turns out to call an opaque transport can still become reentrant when it returns.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from recut import scope
from recut.compat.autograd import (
    current_saved_tensors_hooks,
    is_checkpoint_dummy,
    next_sequence_number,
    pending_gradient_hooks,
    retains_graph,
    sequence_number,
)
from recut.compat.frames import DynamoContext, leave_dynamo, never_compiled, only_inlined
from recut.compat.modes import hook_caller
from recut.compat.tensors import is_being_traced, running_backward, storage_key, version_of
from recut.errors import ReplayError
from recut.integrations import gathers_at_each_call, has_sharding_hooks, transformer_engine
from recut.ops import SMALL_BYTES
from recut.runtime.offloads import OffloadedTensor, is_offloadable
from recut.runtime.replay import abandoned
from recut.runtime.replay.contexts import ContextFn, Contexts, SkippingReplay
from recut.runtime.replay.forward_pass import ForwardPass
from recut.runtime.replay.recorded_results import ResultSelection
from recut.runtime.replay.region_pass import ForwardRecord, RegionPass, running_graph
from recut.runtime.replay.replay_pass import ReplayPass
from recut.runtime.replay.slots import SavedSlot, unpack_slot, weight_place
from recut.runtime.replay.transport_calls import is_buffer
from recut.runtime.saved_tensors import HookedTensor, SavedTensor, unpack_hook
from recut.runtime.snapshot.bulk import warn_of_bulk
from recut.runtime.snapshot.python_state import ReachableState
from recut.runtime.snapshot.state import RegionState, inputs_of


@dataclass(frozen=True)
class RegionConfig:
    """How to wrap a call."""

    name: str
    reentrant: bool | Literal["auto"] = "auto"
    transport_globs: tuple[str, ...] = ()  # the user's names for opaque transports
    saves_transport: bool = False  # a replay takes the results of collectives from forward
    chained: bool = False  # it is part of a chunk, and takes its inputs from the replay of the region before it
    context_fn: ContextFn | None = None
    selection: ResultSelection | None = None  # under a budget: the results that its replay takes from forward

    def reach(self) -> ReachableState:
        """An empty record of reachable state, which will not look inside a transport's buffer."""
        return ReachableState(functools.partial(is_buffer, transport_globs=self.transport_globs))


def reachable_tensors(values: Sequence[Any]) -> list[Tensor]:
    """The tensors within some values, and within their containers and attributes, short of any transport's buffer."""
    return ReachableState(is_buffer).add(values).tensors


class _EarlyStop(BaseException):
    """Ends a replay that has all that backward needs. No `except Exception` in a model catches it."""


@dataclass(frozen=True)
class OutputLink:
    """An output of a wrapped call, which is not kept, since a replay gives it."""

    call: RegionCall
    position: int

    def unpack(self) -> Tensor:
        return self.call.fill(self.call.inputs(), whole=True)[self.position]


# The outputs that may be linked to: each one's call, its position and its version.
_OUTPUTS = WeakIdKeyDictionary()
# The regions whose replay has been seen to save other tensors with no dispatch mode than under one.
_NEEDING_MODE: set[str] = set()


def link_to(tensor: Tensor) -> OutputLink | None:
    """The way to get a tensor back from a replay, if there is one."""
    if tensor not in _OUTPUTS:
        return None
    reference, position, version = _OUTPUTS[tensor]
    call = reference()
    return OutputLink(call, position) if call is not None and version == version_of(tensor) else None


class RegionCall:
    """One call of a wrapped region. The slots in its autograd graph keep it alive."""

    def __init__(self, region: RegionConfig, dynamo: DynamoContext, function: Any, args: Any, kwargs: Any) -> None:
        self.region, self.dynamo, self._model_call = region, dynamo, scope.current.model_call
        self.contexts = Contexts(region.context_fn) if region.context_fn is not None else None
        state = RegionState(reach := region.reach(), function, args, kwargs)
        model = self._model_call.model if self._model_call else getattr(function, "__code__", type(function))
        warn_of_bulk(model, region.name, reach, (*args, *kwargs.values()))
        self._delayed_scaling = transformer_engine.DelayedScaling(reach.modules)
        sharded = list(filter(has_sharding_hooks, reach.modules))
        shards = any(module is not getattr(function, "__self__", None) for module in sharded)
        self._is_sharded = bool(sharded)
        self.sharded_weights = [weight for module in reach.modules if sharded for weight in module.parameters(False)]
        if is_compiled := dynamo.callback is not None:
            state.resident.expect_unseen_access()
        self.record = ForwardRecord(
            region.name,
            state,
            region.transport_globs,
            region.saves_transport,
            shards,
            is_compiled,
            region.selection,
            may_reenter=region.reentrant is True or bool(reach.opaque),
        )
        inputs = inputs_of(reach)
        # Until forward ends: the inputs with the history that they have now, which a write in place would extend.
        self.live_inputs = [_Alias.apply(tensor) for tensor in inputs]
        # Each input's position, by the edge of the autograd graph that leads to it.
        self.edges = {(tensor.grad_fn, tensor.output_nr): index for index, tensor in enumerate(inputs)}
        self.began = next_sequence_number()  # autograd nodes from this number on are the region's own
        hooks = current_saved_tensors_hooks()
        self._inputs = [self._keep_input(position, tensor, hooks) for position, tensor in enumerate(inputs)]
        self._given = set(map(id, reach.tensors))
        self._returned: set[int] = set()  # the ids of the tensors that forward returned
        self.has_opaque_transport = False
        self.has_private_graph = False  # it saved a leaf of its own, whose `.grad` only a reentrant wrapper gets right
        self._slots: list[weakref.ref[SavedSlot]] = []
        self._before_dispatch: int | None = None  # how many slots precede an opaque transport
        self._replayed_in: int | None = None  # the backward that last replayed it
        self._forward: ForwardPass | None = ForwardPass(self.record)
        if hooks is not None or region.chained:  # a replay then gets them back, but perhaps not bit for bit
            self.record.samples.inputs = [self.record.samples.take(tensor, is_input=True) for tensor in inputs]

    def _keep_input(self, position: int, tensor: Tensor, hooks: Any) -> OutputLink | HookedTensor | OffloadedTensor:
        region, offloads = self.region, scope.current.offloads
        if region.chained:
            return link_to(tensor) or HookedTensor(tensor, hooks, checked=False)
        is_wanted = offloads is not None and (region.selection is None or region.selection.offloads_input(position))
        if is_wanted and hooks is None and is_offloadable(tensor) and not tensor.is_leaf:
            return offloads.keep(tensor)  # type: ignore[no-any-return]
        return HookedTensor(tensor, hooks, checked=False)

    @property
    def offloaded_inputs(self) -> list[int]:
        """The positions of the inputs that it offloads."""
        return [position for position, kept in enumerate(self._inputs) if isinstance(kept, OffloadedTensor)]

    def forward(self) -> Any:
        """Runs the region for the first time, which settles the kind of its wrapper."""
        first, region, record = self._forward, self.region, self.record
        assert first is not None
        with saved_tensors_hooks(self._pack, unpack_slot):
            result = self._run(first)
        self.has_opaque_transport = first.rows.dispatched
        self._delayed_scaling.check(region.name, self.is_reentrant, SMALL_BYTES)
        outputs, given = region.reach().add([result]).tensors, set(map(storage_key, self.live_inputs))
        self._returned = set(map(id, outputs))
        first.finish([output for output in outputs if output.grad_fn and storage_key(output) not in given])
        has_inner_backward = self._replayed_in is not None  # many derivatives take another path under a mode
        if not (has_inner_backward or self.contexts or self.is_reentrant or region.name in _NEEDING_MODE):
            record.is_plain = first.is_plain()
        for tensor in () if region.saves_transport else outputs:  # experts may return rows that are padding
            record.samples.uninitialised.trust(tensor, is_sure=False)
        if not self.is_reentrant:
            self._watch_outputs(first, outputs)
        if (recorder := scope.forward_recorder()) is not None:
            recorder.returned(self, outputs)
        return result

    def _watch_outputs(self, first: ForwardPass, outputs: list[Tensor]) -> None:
        """Has backward say when it enters the region, and lets later calls link to the outputs."""
        for node in {output.grad_fn for output in outputs}:
            if node is not None and sequence_number(node) >= self.began:
                node.register_prehook(functools.partial(_on_output_gradient, weakref.ref(self)))
        # FSDP gathers a module's parameters only for its own backward, so nothing else may ask for its replay.
        if (self.region.chained or self.region.saves_transport) and not self._is_sharded:
            for position, tensor in enumerate(outputs):
                _OUTPUTS[tensor] = weakref.ref(self), position, version_of(tensor)
                first.sample_output(tensor)

    def sample_escapes(self, escapes: Sequence[Tensor]) -> None:
        """Notes the tensors that leave a reentrant region. What it returns after a combine is in token order."""
        first = self._forward
        assert first is not None
        for tensor in escapes:
            first.sample_output(tensor, may_be_rows=id(tensor) not in self._returned or first.rows.is_open)

    @property
    def is_reentrant(self) -> bool:
        """Which kind of wrapper it gets, once forward has run."""
        chosen = self.region.reentrant
        return (self.has_opaque_transport or self.has_private_graph) if chosen == "auto" else bool(chosen)

    def close(self) -> None:
        """Lets go of the arguments, which from here on are kept as inputs."""
        self.record.state.release_inputs()
        self.live_inputs, self.edges, self._forward = [], {}, None
        abandoned.await_backward(self)

    @never_compiled
    def _pack(self, tensor: Tensor) -> SavedSlot | SavedTensor:
        if is_being_traced(tensor):
            return SavedTensor(tensor)
        assert self._forward is not None
        if self._before_dispatch is None and self._forward.rows.dispatched:
            self._before_dispatch = len(self._slots)
        self._forward.saw(tensor)
        if tensor.is_leaf and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            self.has_private_graph |= id(tensor) not in self._given and not is_checkpoint_dummy(tensor)
        if (budget := scope.current.budget) is not None:
            budget.dropped(tensor)
        slot = SavedSlot(self, tensor, running_graph(hook_caller()))
        if (weight := weight_place(tensor)) is not None and weight[0] in self._given:
            slot.weight = weight
        elif self._before_dispatch is None:  # no replay fills a later slot
            is_fused = slot.graph is not None and storage_key(tensor) not in self.record.state.resident.reached
            slot.sample = self.record.samples.take_saved(tensor, is_fused)
        self._slots.append(weakref.ref(slot))
        return slot

    def inputs(self) -> list[Tensor]:
        """The region's inputs as fresh leaves. In a chunk, this replays every call before it."""
        order, worklist = list[RegionCall](), [self]
        while worklist:
            order.append(call := worklist.pop())
            worklist += {kept.call for kept in call._inputs if isinstance(kept, OutputLink)}.difference(order, worklist)
        outputs: dict[RegionCall, list[Tensor]] = {}
        for call in sorted(order, key=lambda call: call.began):
            values = (outputs[x.call][x.position] if isinstance(x, OutputLink) else x.unpack() for x in call._inputs)
            leaves = [value.detach().requires_grad_() for value in values]
            if call is not self:
                outputs[call] = call.fill(leaves, whole=True)
        return leaves

    @contextlib.contextmanager
    def rewound(self, leaves: Sequence[Tensor], later: contextlib.ExitStack | None = None) -> Iterator[ReplayPass]:
        """Puts everything as forward saw it, and has the replay's values checked.

        A reentrant replay gives `later`, which then undoes what the replay writes to tensors.
        """
        replay = (ReplayPass if self.contexts is None else SkippingReplay)(
            self.record, self._forward is not None, is_reentrant=later is not None
        )
        self._replayed_in = running_backward()
        with abandoned.replaying(self), torch.enable_grad():
            # Autograd lets nothing write to a leaf, and treats its casts under autocast as a weight's.
            inputs = [_Alias.apply(leaf) for leaf in leaves]
            rewinding = self.record.state.restored(inputs, self.region.name, later)
            hooks = [pending_gradient_hooks(tensor) for tensor in inputs if later is not None]
            with rewinding, scope.entered(model_call=self._model_call, budget=None):
                for sample, leaf in zip(self.record.samples.inputs, leaves, strict=False):
                    replay.check.compare(sample, leaf)
                try:
                    yield replay
                    for added in hooks:  # forward has put the same on the real inputs
                        added.clear()
                finally:
                    replay.finish()
        replay.check.conclude(is_urgent=self.record.state.leaves.may_step())

    def run(self, replay: ReplayPass) -> Any:
        """Calls the rewound region."""
        return self.record.state.call_as_forward(self._run, replay)

    def _run(self, within: RegionPass) -> Any:
        roots = self.record.state.roots
        run = within.run if self.contexts is None else functools.partial(self.contexts.run, within)
        return run(self.dynamo, roots["function"], roots["args"], roots["kwargs"])

    def replay(self) -> None:
        """Fills the slots that backward has yet to read."""
        self.fill(self.inputs())

    def fill(self, leaves: Sequence[Tensor], whole: bool = False) -> list[Tensor]:
        """Replays the region up to the last slot that is still in use; if `whole`, to its end, for its outputs.

        A plain forward is replayed with no dispatch mode. A few composite operators, such as a broadcasting `matmul`,
        then decompose in another way and do not fit the slots, so the replay begins again under the mode.
        """
        if not self.record.is_plain:
            return self._fill(leaves, whole)
        with contextlib.suppress(ReplayError):
            return self._fill(leaves, whole)
        self.record.is_plain = False
        outputs = self._fill(leaves, whole)
        _NEEDING_MODE.add(self.region.name)
        return outputs

    def _fill(self, leaves: Sequence[Tensor], whole: bool) -> list[Tensor]:
        slots = [reference() for reference in self._slots]
        needed = max((index + 1 for index, slot in enumerate(slots) if slot is not None), default=0)
        if self._before_dispatch is not None and needed > self._before_dispatch:
            raise ReplayError(
                f"a tensor computed after the dispatch in {self.region.name} left it through a global, out of recut's "
                "sight, and now needs its gradient. Return it, or keep it on the module."
            )

        packed, outputs = list[SavedTensor](), None

        @never_compiled
        def pack(tensor: Tensor) -> SavedTensor:
            if is_being_traced(tensor):
                return SavedTensor(tensor)
            if len(packed) < len(slots) and (slot := slots[len(packed)]) is not None:
                slot.expect(tensor, running_graph(hook_caller()), replay.check)
            # Such a weight is emptied again as its module returns.
            packed.append(SavedTensor(tensor.detach() if gathers_at_each_call(tensor) else tensor))
            # Ranks may save different numbers of tensors, yet each must reach every collective.
            if (
                len(packed) >= needed
                and not whole
                and (self._is_partial or replay.collectives >= self.record.collectives)
            ):
                raise _EarlyStop
            return packed[-1]

        with self.rewound(leaves) as replay:
            try:
                with contextlib.suppress(_EarlyStop), saved_tensors_hooks(pack, unpack_hook):
                    outputs = self._outputs(self.run(replay))
                    replay.compare_outputs(outputs if whole else ())
            finally:
                saves = [saved.settle(self.record.state.resident.will_undo) for saved in packed]
                packed.clear()  # the replay's graph holds `pack`, and must not hold every save through it
            if outputs is not None and len(saves) != len(slots):
                raise self.record.diverged(f"it saved {len(saves)} tensors, and forward {len(slots)}")
        for slot, saved in zip(slots, saves, strict=False):
            if slot is not None:
                slot.saved = saved
        slots.clear()  # nor every slot
        if self.region.chained and not retains_graph():  # so that the chunk is replayed only once
            self._inputs = [HookedTensor(leaf, None, checked=False) for leaf in leaves]
        return outputs or []

    def replay_before_weights_change(self) -> None:
        """Called as backward enters the region. A weight's gradient may arrive before any saved tensor is needed.

        If a hook may then step that weight, the replay cannot wait.
        """
        is_due = self._replayed_in != running_backward() and self.record.state.leaves.may_step()
        if is_due and any((slot := reference()) is not None and slot.saved is None for reference in self._slots):
            self.replay()

    def _outputs(self, result: Any) -> list[Tensor]:
        tensors, will_undo = self.region.reach().add([result]).tensors, self.record.state.resident.will_undo
        return [SavedTensor(tensor).settle(will_undo).unpack() for tensor in tensors]

    @property
    def _is_partial(self) -> bool:
        """Whether a replay must stop early: forward is still running, or went on to an opaque transport."""
        return self._forward is not None or self._before_dispatch is not None


class _Alias(torch.autograd.Function):
    """The same memory, in a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@only_inlined
def _on_output_gradient(reference: weakref.ref[RegionCall], grads: Any) -> None:
    leave_dynamo(_enter_backward, reference())


def _enter_backward(_: DynamoContext, call: RegionCall | None) -> None:
    if call is not None:
        call.replay_before_weights_change()
