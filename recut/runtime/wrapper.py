"""A wrapper: runs a region without keeping what it saves, and replays it when backward first needs some of that.

Forward is the same for both kinds of wrapper, so one that turns out to call an opaque transport can still become
reentrant when it returns.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from recut import compat
from recut.errors import OptionError, ReplayError
from recut.runtime import scope
from recut.runtime.attributes import Reach
from recut.runtime.opaque import is_buffer
from recut.runtime.saves import Kept, Saved
from recut.runtime.state import State, inputs_of
from recut.runtime.tape import Forward, Replay, Tape, diverged

if TYPE_CHECKING:
    from recut.runtime.ledger import Ledger


@dataclass(frozen=True)
class Region:
    """How to wrap a call. `chained` regions make up a chunk: each takes its inputs from the replay before it."""

    name: str
    reentrant: bool | Literal["auto"] = "auto"
    declared: tuple[str, ...] = ()
    saves_transport: bool = False
    chained: bool = False

    def reach(self) -> Reach:
        return Reach(functools.partial(is_buffer, declared=self.declared))


class _Enough(BaseException):
    """Ends a replay that has all that backward needs. No `except Exception` in a model catches it."""


class Slot:
    """The place of one saved tensor, empty until a replay fills it."""

    __slots__ = ("__weakref__", "call", "layout", "saved")

    def __init__(self, call: Call, layout: tuple[torch.Size, torch.dtype]) -> None:
        self.call, self.layout = call, layout
        self.saved: Saved | None = None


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
        self.roots: list[Any] = [args, dict(kwargs), function]
        reach = region.reach().add(self.roots[:2])
        arguments = len(reach.tensors)
        reach.add([function])
        owner = getattr(function, "__self__", None)
        shards = any(compat.is_shard_root(module) for module in reach.modules if module is not owner)
        self._is_sharded = any(map(compat.is_shard_root, reach.modules))
        self.sharded_weights = [weight for it in reach.modules if self._is_sharded for weight in it.parameters(False)]
        reach.contents.append((self.roots, list(self.roots)))
        self.tape = Tape(region.name, State(reach, arguments), region.declared, region.saves_transport, shards)
        self.live_inputs = inputs_of(reach)  # until forward ends
        self.began = compat.next_sequence()
        hooks = compat.saved_tensor_hooks()
        self._inputs = [
            (link_to(tensor) if region.chained else None) or Kept(tensor, hooks, checked=False)
            for tensor in self.live_inputs
        ]
        self._slots: list[weakref.ref[Slot]] = []
        self._before_dispatch: int | None = None  # how many slots precede an opaque transport
        self._forward: Forward | None = Forward(self.tape)

    def forward(self) -> tuple[Any, bool]:
        """Runs the region for the first time. Also says whether it called an opaque transport."""
        assert self._forward is not None
        first, (args, kwargs, function) = self._forward, self.roots
        with saved_tensors_hooks(self._pack, _unpack):
            result = first.run(self.compiling, function, args, kwargs)
        outputs = self.region.reach().add([result]).tensors
        given = {compat.storage_key(tensor) for tensor in self.live_inputs}
        first.finish([tensor for tensor in outputs if tensor.grad_fn and compat.storage_key(tensor) not in given])
        # FSDP gathers a module's parameters only for its own backward, so nothing else may ask for its replay.
        linkable = (self.region.chained or self.region.saves_transport) and not self._is_sharded
        for position, tensor in enumerate(outputs if linkable and self.region.reentrant is not True else ()):
            _OUTPUTS[tensor] = weakref.ref(self), position, compat.version(tensor)
        if (ledger := _ledger()) is not None:
            ledger.returned(self, first, outputs)
        return result, first.rows.dispatched

    def close(self) -> None:
        """Lets go of the arguments, which from here on are kept as inputs."""
        self.roots[1].clear()
        self.roots.clear()
        self.live_inputs, self._forward = [], None

    @compat.never_compiled
    def _pack(self, tensor: Tensor) -> Slot:
        assert self._forward is not None
        if self._before_dispatch is None and self._forward.rows.dispatched:
            self._before_dispatch = len(self._slots)
        self._forward.saw(tensor)
        if (ledger := _ledger()) is not None:
            ledger.dropped(tensor)
        slot = Slot(self, (tensor.shape, tensor.dtype))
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
    def replaying(self, leaves: Sequence[Tensor], pack: Callable[[Tensor], Saved]) -> Iterator[tuple[Replay, Any]]:
        """Rewinds the state, and gives a replay with the function that runs it."""
        replay = Replay(self.tape)
        with torch.enable_grad():
            # Autograd lets nothing write to a leaf, and treats its casts under autocast as a weight's.
            inputs = [_Alias.apply(leaf) for leaf in leaves]
            with self.tape.state.as_forward_saw(inputs, self.region.name), scope.entered(step=self._step, budget=None):

                def run() -> Any:
                    args, kwargs, function = self.roots
                    with saved_tensors_hooks(pack, _unpack_saved):
                        return replay.run(self.compiling, function, args, kwargs)

                try:
                    yield replay, run
                finally:
                    replay.finish()

    def fill(self, leaves: Sequence[Tensor], whole: bool = False) -> list[Tensor]:
        """Replays the region up to the last slot that is still in use; if `whole`, to its end, for its outputs."""
        slots = [reference() for reference in self._slots]
        needed = max((index + 1 for index, slot in enumerate(slots) if slot is not None), default=0)
        if self._before_dispatch is not None and needed > self._before_dispatch:
            raise ReplayError(
                f"a tensor computed after the dispatch in {self.region.name} left it through a global, out of recut's "
                "sight, and now needs its gradient. Return it, or keep it on the module."
            )
        packed: list[Saved] = []

        @compat.never_compiled
        def pack(tensor: Tensor) -> Saved:
            slot = slots[len(packed)] if len(packed) < len(slots) else None
            if slot is not None and slot.layout != (tensor.shape, tensor.dtype):
                raise diverged(self.region.name, f"it saved {tensor.shape, tensor.dtype} in place of {slot.layout}")
            packed.append(Saved(tensor))
            # Ranks may save different numbers of tensors, yet each must reach every collective.
            if (
                len(packed) >= needed
                and not whole
                and (self._is_partial or replay.collectives >= self.tape.collectives)
            ):
                raise _Enough
            return packed[-1]

        outputs: list[Tensor] = []
        try:
            with self.replaying(leaves, pack) as (replay, run), contextlib.suppress(_Enough):
                outputs = self.region.reach().add([run()]).tensors
                if len(packed) != len(slots):
                    raise diverged(self.region.name, f"it saved {len(packed)} tensors, and forward {len(slots)}")
        finally:
            for saved in packed:
                saved.settle()
        for slot, saved in zip(slots, packed, strict=False):
            if slot is not None:
                slot.saved = saved
        if self.region.chained and not compat.keeps_graph():  # so that the chunk is replayed only once
            self._inputs = [Kept(leaf, None, checked=False) for leaf in leaves]
        return [tensor.detach() for tensor in outputs]

    @property
    def _is_partial(self) -> bool:
        """Whether a replay must stop early: forward is still running, or went on to an opaque transport."""
        return self._forward is not None or self._before_dispatch is not None


class _Alias(torch.autograd.Function):
    """The same memory as a leaf, in a tensor that may be written."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@compat.never_compiled
def _unpack_saved(saved: Saved) -> Tensor:
    return saved.unpack()


def _unpack(slot: Slot) -> Tensor:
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


def wrap(region: Region, compiling: compat.Compiling, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function as a region. Inside another region, the wider one has it."""
    if not torch.is_grad_enabled() or scope.current.region is not None:
        return compiling.call(function, args, kwargs)
    from recut.runtime.reentrant import reenter

    call = Call(region, compiling, function, args, kwargs)
    with ledger.wrapping(call) if (ledger := _ledger()) else contextlib.nullcontext(), contextlib.closing(call):
        result, dispatched = call.forward()
        if dispatched:
            check_opaque(region)
        return reenter(call, result) if dispatched or region.reentrant is True else result


def _ledger() -> Ledger | None:
    budget = scope.current.budget
    return budget.ledger if budget is not None else None


def check_opaque(region: Region) -> None:
    """Refuses the ways of wrapping that an opaque transport rules out."""
    if region.chained:
        raise OptionError(
            f"chunk cannot hold {region.name}: it calls DeepEP or another opaque transport, whose handles are valid "
            'for one pass only. Use policy="per_block".'
        )
    if region.reentrant is False:
        raise OptionError(
            f"reentrant=False cannot replay {region.name}: it calls DeepEP or another opaque transport, which may "
            'deliver rows in another order each time. Use reentrant="auto".'
        )
    if region.saves_transport:
        raise OptionError(
            f"{region.name} calls DeepEP or another opaque transport, which this region must leave outside. Name the "
            'module that only computes with structure={"experts": "<glob>"}, or use policy="per_block".'
        )
