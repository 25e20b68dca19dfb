"""A wrapped call: runs a region without keeping what it saves, and replays it when backward first needs some of that.

Forward is the same for both kinds of wrapper, so one that turns out to call an opaque transport can still become
reentrant when it returns.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from recut import compat
from recut.errors import ReplayError
from recut.integrations.transformer_engine import DelayedScaling
from recut.runtime import scope
from recut.runtime.attributes import Reach
from recut.runtime.contexts import ContextFn, Contexts, SkippingReplay
from recut.runtime.opaque import is_buffer
from recut.runtime.record import Forward
from recut.runtime.replay import Replay
from recut.runtime.replay_state import read_states, state_hooks, states_restored
from recut.runtime.resident import COPIED_BYTES
from recut.runtime.saves import Kept, Saved, unpack
from recut.runtime.state import State, inputs_of
from recut.runtime.tape import Pass, Tape, running_graph
from recut.runtime.thread_locals import global_thread_locals


@dataclass(frozen=True)
class Region:
    """How to wrap a call. `chained` regions make up a chunk: each takes its inputs from the replay before it."""

    name: str
    reentrant: bool | Literal["auto"] = "auto"
    declared: tuple[str, ...] = ()
    saves_transport: bool = False
    chained: bool = False
    context_fn: ContextFn | None = None

    def reach(self) -> Reach:
        return Reach(functools.partial(is_buffer, declared=self.declared))


class _Enough(BaseException):
    """Ends a replay that has all that backward needs. No `except Exception` in a model catches it."""


class Slot:
    """The place of one saved tensor, empty until a replay fills it. `graph` names the compiled code that saved it."""

    __slots__ = ("__weakref__", "call", "graph", "layout", "saved")

    def __init__(self, call: Call, tensor: Tensor) -> None:
        self.call, self.layout, self.graph = call, (tensor.shape, tensor.dtype), running_graph()
        self.saved: Saved | None = None

    def expect(self, tensor: Tensor) -> None:
        """Raises unless a replay's tensor can be the one that forward saved here."""
        tape, layout = self.call.tape, (tensor.shape, tensor.dtype)
        if running_graph() != self.graph:  # two graphs may save unlike values of like shapes
            raise tape.diverged("it ran other compiled code", is_compiled=True)
        if layout != self.layout:
            raise tape.diverged(f"it saved {layout} in place of {self.layout}")


@dataclass(frozen=True)
class Link:
    """An output of a wrapped call, which is not kept, since a replay gives it."""

    call: Call
    position: int

    def unpack(self) -> Tensor:
        return self.call.fill(self.call.inputs(), whole=True)[self.position]


# The outputs that may be linked to: each one's call, its position and its version.
_OUTPUTS = WeakIdKeyDictionary()


def link_to(tensor: Tensor) -> Link | None:
    """The way to get a tensor back from a replay, if there is one."""
    if tensor not in _OUTPUTS:
        return None
    reference, position, version = _OUTPUTS[tensor]
    call = reference()
    return Link(call, position) if call is not None and version == compat.version(tensor) else None


class Call:
    """One call of a wrapped region. The slots in its autograd graph keep it alive."""

    def __init__(self, region: Region, compiling: compat.Compiling, function: Any, args: Any, kwargs: Any) -> None:
        self.region, self.compiling, self._step = region, compiling, scope.current.step
        self.contexts = Contexts(region.context_fn) if region.context_fn is not None else None
        self._hooks, variables = state_hooks(), tuple(contextvars.copy_context().values())
        self.roots: list[Any] = [args, dict(kwargs), function, read_states(self._hooks), variables]
        reach = region.reach().add(self.roots[:2])
        arguments = len(reach.tensors)
        reach.add(self.roots[2:])
        self.roots.append(global_thread_locals(function, reach.modules))
        reach.add(self.roots[-1])
        self._scaling = DelayedScaling(reach.modules)
        owner = getattr(function, "__self__", None)
        shards = any(compat.is_shard_root(module) for module in reach.modules if module is not owner)
        self._is_sharded = any(map(compat.is_shard_root, reach.modules))
        self.sharded_weights = [weight for it in reach.modules if self._is_sharded for weight in it.parameters(False)]
        reach.contents.append((self.roots, list(self.roots)))
        state, is_compiled = State(reach, arguments, self._hooks), compiling.callback is not None
        self.tape = Tape(region.name, state, region.declared, region.saves_transport, shards, is_compiled)
        inputs = inputs_of(reach)
        # Until forward ends: the inputs with the history that they have now, which a write in place would extend.
        self.live_inputs = [_Alias.apply(tensor) for tensor in inputs]
        self.edges = {(it.grad_fn, it.output_nr): index for index, it in enumerate(inputs)}
        self.began = compat.next_sequence()
        hooks = compat.saved_tensor_hooks()
        self._inputs = [
            (link_to(tensor) if region.chained else None) or Kept(tensor, hooks, checked=False) for tensor in inputs
        ]
        self._given = set(map(id, reach.tensors))
        self.has_private_graph = False  # it saved a leaf of its own, whose `.grad` only a reentrant wrapper gets right
        self._slots: list[weakref.ref[Slot]] = []
        self._before_dispatch: int | None = None  # how many slots precede an opaque transport
        self._forward: Forward | None = Forward(self.tape)

    def forward(self) -> tuple[Any, bool]:
        """Runs the region for the first time. Also says whether it called an opaque transport."""
        assert self._forward is not None
        first = self._forward
        with saved_tensors_hooks(self._pack, _unpack):
            result = self._run(first)
        self._scaling.check(self.region.name, self.is_reentrant(first.rows.dispatched), COPIED_BYTES)
        outputs = self.region.reach().add([result]).tensors
        given = {compat.storage_key(tensor) for tensor in self.live_inputs}
        first.finish([tensor for tensor in outputs if tensor.grad_fn and compat.storage_key(tensor) not in given])
        # FSDP gathers a module's parameters only for its own backward, so nothing else may ask for its replay.
        linkable = (self.region.chained or self.region.saves_transport) and not self._is_sharded
        for position, tensor in enumerate(outputs if linkable and not self.is_reentrant(first.rows.dispatched) else ()):
            _OUTPUTS[tensor] = weakref.ref(self), position, compat.version(tensor)
        if (ledger := scope.ledger()) is not None:
            ledger.returned(self, first, outputs)
        return result, first.rows.dispatched

    def is_reentrant(self, dispatched: bool) -> bool:
        """Which kind of wrapper it gets, once forward has run."""
        return (
            (dispatched or self.has_private_graph) if self.region.reentrant == "auto" else bool(self.region.reentrant)
        )

    def close(self) -> None:
        """Lets go of the arguments, which from here on are kept as inputs."""
        self.roots[1].clear()
        self.roots.clear()
        self.live_inputs, self.edges, self._forward = [], {}, None

    @compat.never_compiled
    def _pack(self, tensor: Tensor) -> Slot | Saved:
        if compat.is_being_traced(tensor):
            return Saved(tensor)
        assert self._forward is not None
        if self._before_dispatch is None and self._forward.rows.dispatched:
            self._before_dispatch = len(self._slots)
        self._forward.saw(tensor)
        if tensor.is_leaf and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            self.has_private_graph |= id(tensor) not in self._given
        if (ledger := scope.ledger()) is not None:
            ledger.dropped(tensor)
        slot = Slot(self, tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def inputs(self) -> list[Tensor]:
        """The region's inputs as fresh leaves. In a chunk, this replays every call before it."""
        order, todo = list[Call](), [self]
        while todo:
            order.append(call := todo.pop())
            todo += {kept.call for kept in call._inputs if isinstance(kept, Link)}.difference(order, todo)
        outputs: dict[Call, list[Tensor]] = {}
        for call in sorted(order, key=lambda call: call.began):
            values = (outputs[it.call][it.position] if isinstance(it, Link) else it.unpack() for it in call._inputs)
            leaves = [value.detach().requires_grad_() for value in values]
            if call is not self:
                outputs[call] = call.fill(leaves, whole=True)
        return leaves

    @contextlib.contextmanager
    def rewound(self, leaves: Sequence[Tensor], later: contextlib.ExitStack | None = None) -> Iterator[Replay]:
        """Puts everything as forward saw it. What the replay writes to tensors is undone by `later`, if given."""
        replay = Replay(self.tape) if self.contexts is None else SkippingReplay(self.tape)
        with torch.enable_grad():
            # Autograd lets nothing write to a leaf, and treats its casts under autocast as a weight's.
            inputs = [_Alias.apply(leaf) for leaf in leaves]
            rewinding = self.tape.state.as_forward_saw(inputs, self.region.name, later)
            hooks = [compat.future_hooks(tensor) for tensor in inputs if later is not None]
            with rewinding, scope.entered(step=self._step, budget=None):
                try:
                    yield replay
                    for added in hooks:  # forward has put the same on the real inputs
                        added.clear()
                finally:
                    replay.finish()

    def run(self, replay: Replay) -> Any:
        """Calls the rewound region."""
        with states_restored(self._hooks, self.roots[3]):
            return self._run(replay)

    def _run(self, within: Pass) -> Any:
        args, kwargs, function = self.roots[:3]
        run = within.run if self.contexts is None else functools.partial(self.contexts.run, within)
        return run(self.compiling, function, args, kwargs)

    def fill(self, leaves: Sequence[Tensor], whole: bool = False) -> list[Tensor]:
        """Replays the region up to the last slot that is still in use; if `whole`, to its end, for its outputs."""
        slots = [reference() for reference in self._slots]
        needed = max((index + 1 for index, slot in enumerate(slots) if slot is not None), default=0)
        if self._before_dispatch is not None and needed > self._before_dispatch:
            raise ReplayError(
                f"a tensor computed after the dispatch in {self.region.name} left it through a global, out of recut's "
                "sight, and now needs its gradient. Return it, or keep it on the module."
            )

        packed, outputs = list[Saved](), None

        @compat.never_compiled
        def pack(tensor: Tensor) -> Saved:
            if compat.is_being_traced(tensor):
                return Saved(tensor)
            if len(packed) < len(slots) and (slot := slots[len(packed)]) is not None:
                slot.expect(tensor)
            packed.append(Saved(tensor))
            # Ranks may save different numbers of tensors, yet each must reach every collective.
            if (
                len(packed) >= needed
                and not whole
                and (self._is_partial or replay.collectives >= self.tape.collectives)
            ):
                raise _Enough
            return packed[-1]

        with self.rewound(leaves) as replay:
            try:
                with contextlib.suppress(_Enough), saved_tensors_hooks(pack, unpack):
                    outputs = self._outputs(self.run(replay))
            finally:
                saves = [saved.settle(self.tape.state.resident.will_undo) for saved in packed]
                packed.clear()  # the replay's graph holds `pack`, and must not hold every save through it
        if outputs is not None and len(saves) != len(slots):
            raise self.tape.diverged(f"it saved {len(saves)} tensors, and forward {len(slots)}")
        for slot, saved in zip(slots, saves, strict=False):
            if slot is not None:
                slot.saved = saved
        slots.clear()  # nor every slot
        if self.region.chained and not compat.keeps_graph():  # so that the chunk is replayed only once
            self._inputs = [Kept(leaf, None, checked=False) for leaf in leaves]
        return outputs or []

    def _outputs(self, result: Any) -> list[Tensor]:
        tensors, passing = self.region.reach().add([result]).tensors, self.tape.state.resident.will_undo
        return [Saved(tensor).settle(passing).unpack() for tensor in tensors]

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


def _unpack(slot: Slot | Saved) -> Tensor:
    if isinstance(slot, Saved):
        return slot.unpack()
    return compat.leave_dynamo(_take, slot)  # type: ignore[no-any-return]


compat.only_inlined(_unpack)


def _take(_: compat.Compiling, slot: Slot) -> Tensor:
    if slot.saved is None:
        slot.call.fill(slot.call.inputs())
    assert slot.saved is not None
    tensor = slot.saved.unpack()
    if compat.keeps_graph():  # otherwise autograd is about to free the slot
        slot.saved = None
    return tensor
