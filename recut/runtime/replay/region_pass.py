"""The dispatch mode under which a wrapped region runs, in forward and in each replay.

Forward records its routes, RNG states and effects, and a replay takes those in place of computing its own.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from recut import scope
from recut.compat.compilers import CompiledFn
from recut.compat.distributed import group_name_of_call
from recut.compat.frames import DynamoContext, calling_frames, graph_starter, is_guard_code, oldest_graph_first
from recut.compat.modes import ObserverMode, may_save_for_graph
from recut.compat.tensors import is_tensor, keep_version, local_tensors, storage_key
from recut.errors import ReplayError
from recut.integrations import is_sharding_code
from recut.ops import SMALL_BYTES, OpCall, TransportKind, computes_into, name_of
from recut.ops.call import is_discrete, tensors_in
from recut.ops.routes import holds_decisions
from recut.ops.transport import transport_direction
from recut.runtime.replay.forward_samples import ForwardSamples
from recut.runtime.replay.op_handling import ObservedCall, OpHandling, ReplayAction, handling_of, handlings_by_id
from recut.runtime.replay.recorded_results import RecordedResult, ResultKey, ResultSelection, StoredResult
from recut.runtime.replay.routes import routes_among, with_targets
from recut.runtime.replay.row_order import RowOrder, is_opaque_op
from recut.runtime.replay.value_check import diverged
from recut.runtime.snapshot.state import RegionState

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_LIFT, _SET = torch.ops.aten.lift_fresh.default, torch.ops.aten.set_.source_Tensor
_RESIZE = torch.ops.aten.resize_.default
_VIEW = ReplayAction.VIEW  # a lookup on an enum is slow
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


@dataclass
class ForwardRecord:
    """What one forward leaves for its replays."""

    region: str
    state: RegionState
    transport_globs: tuple[str, ...]
    saves_transport: bool
    shards: bool  # FSDP's hooks run inside the region
    is_compiled: bool
    selection: ResultSelection | None
    may_reenter: bool  # it is known from the start that the wrapper may be reentrant
    kept: dict[ResultKey, RecordedResult | StoredResult] = field(default_factory=dict)  # what `selection` chose
    # By operator and source line, in the order of the calls.
    results: dict[Any, list[Any]] = field(default_factory=lambda: collections.defaultdict(list))
    collectives: int = 0  # launches and waits that a replay repeats
    is_plain: bool = False  # forward has ended, and left nothing that a replay needs the dispatch mode for
    samples: ForwardSamples = field(default_factory=ForwardSamples)

    def diverged(self, how: str, is_compiled: bool = False) -> ReplayError:
        """The error for a replay that computed something other than its forward did."""
        return diverged(self.region, is_compiled or self.is_compiled, how)


class RegionPass(ObserverMode):
    """What a region's forward and its replays share: both must classify each operator call in the same way."""

    def __init__(self, record: ForwardRecord) -> None:
        super().__init__()
        self.record, self.rows = record, RowOrder(record.transport_globs, RegionPass.run.__code__)
        self.collectives = 0
        self.needs_mode = False  # it has met a call that could run differently with no dispatch mode
        self._made: set[int] = set()  # the storages that this pass has made
        self._lifted: set[int] = set()  # made from Python's data, as by `torch.tensor`, which may derive from anything
        self._costly_calls: collections.Counter[tuple[Any, str, int]] = collections.Counter()
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that nothing has written since they were made
        self._exit = contextlib.ExitStack()
        self._graph_depends: bool | None = None  # while one of our graphs runs: whether it reads dispatched rows
        self._handlings = handlings_by_id(record.transport_globs)
        self._allows_simple = not (record.transport_globs or record.shards)  # or any operator may be a library's

    def run(self, dynamo: DynamoContext, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the region."""
        mode = contextlib.nullcontext() if self.record.is_plain else self
        with scope.entered(region=self, rederiver=None), oldest_graph_first(), self._exit, mode:
            return dynamo.call(function, args, kwargs)

    def run_graph(self, graph: CompiledFn, written: Sequence[int], *args: Any) -> Sequence[Any]:
        """Calls a graph of our backend, whose fused kernels read and write out of sight."""
        inputs = [local for tensor in tensors_in(args) for local in local_tensors(tensor)]
        targets = [local for position in written for local in local_tensors(args[position])]
        self.needs_mode = True
        self._before_graph(inputs, targets)  # its backward may be what writes them
        self._graph_depends = self.rows.dispatched and self.rows.depends_on_row_order(inputs, self._is_known)
        try:
            results = graph(*args)
        finally:
            depends, self._graph_depends = bool(self._graph_depends), None
        given = set(map(storage_key, inputs))
        outputs = (local for tensor in tensors_in(results) for local in local_tensors(tensor))
        self._note([tensor for tensor in outputs if storage_key(tensor) not in given], depends)
        return results

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if (handling := self._handlings.get(id(op))) is None:
            handling = self._handlings[id(op)] = handling_of(op, self.record.transport_globs)
        if handling.action is _VIEW or scope.current.region is not self:
            if op is _LIFT:
                self._lifted.add(storage_key(args[0]))
            elif op is _SET and args[0] is args[1] and scope.current.region is self:
                keep_version(args[0])
                self.needs_mode = True
            elif op is _RESIZE and scope.current.region is self:
                self._suspect(args[0])
            return op(*args, **kwargs)
        if (
            handling.is_simple
            and self._allows_simple
            and not (self.rows.dispatched or self._graph_depends)
            and not (handling.is_costly and self.record.selection is not None)
        ):
            inputs = list(filter(is_tensor, args)) if handling.is_flat else tensors_in([*args, *kwargs.values()])
            if inputs:
                return self._handle_simple(ObservedCall(op, args, kwargs, handling, inputs, [], False))
        return self._handle_any(op, args, kwargs, handling)

    def _handle_simple(self, seen: ObservedCall) -> Any:
        """The fast path: what `_handle_any` does for most calls, which make up most of a wrapper's host time."""
        self._before(seen)
        result = seen.op(*seen.args, **seen.kwargs)
        is_float = type(result) is Tensor and result.dtype.is_floating_point
        if not is_float and seen.handling.action is ReplayAction.MAY_DECIDE:
            result = self._settle_routes(seen, result)
        self._ran(seen, result)
        if is_float:
            self._made.add(storage_key(result))
        else:
            self._note(tensors_in([result]), False)
        return result

    def _handle_any(self, op: Any, args: Args, kwargs: Kwargs, handling: OpHandling) -> Any:
        action = handling.action
        if action is ReplayAction.ROUTE and any(map(is_guard_code, calling_frames(RegionPass.run.__code__))):
            return op(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()] if kwargs else args)
        targets = handling.targets(args, kwargs) if handling.written else []
        unusual = (
            action not in (ReplayAction.PLAIN, ReplayAction.MAY_DECIDE)
            or handling.allocates
            or not inputs
            or "generator" in kwargs
        )
        # A known transport allocates or communicates before anything else. A declared one may do neither.
        may_be_transport = unusual or self.record.transport_globs or self.rows.dispatched or is_opaque_op(op, ())
        if may_be_transport and (site := self.rows.call_site(op)):
            result = op(*args, **kwargs)
            delivers = transport_direction(site) is TransportKind.DISPATCH
            self._note([*tensors_in([result]), *targets] if delivers or not targets else [], delivers)
            if self._graph_depends is not None:
                self._graph_depends = True
            return result
        if self.record.shards and any(map(is_sharding_code, calling_frames(RegionPass.run.__code__))):
            return op(*args, **kwargs)
        depends = self._graph_depends
        if depends is None:
            depends = self.rows.dispatched and (
                handling.allocates or self.rows.depends_on_row_order(inputs, self._is_known)
            )
        self._before(seen := ObservedCall(op, args, kwargs, handling, inputs, targets, depends))
        if targets and self._fresh:
            seen = self._as_filling(seen)
        result = self._call(seen)
        if handling.is_fresh and result.layout is torch.strided:
            self._fresh.add(result.untyped_storage())
        self._ran(seen, result)
        if not targets:
            self._note(tensors_in([result]), depends)
        elif depends:
            self.rows.note(targets, True)
        return result

    def _operand(self, seen: ObservedCall) -> Tensor | None:
        """What a reentrant replay compares of a call that `is_checked`: the activation that it reads.

        Only uncompiled calls that autograd records count, since any other may run in one pass alone.
        """
        if self.record.is_compiled or not torch.is_grad_enabled() or not any(map(_REQUIRES_GRAD, seen.inputs)):
            return None
        return seen.inputs[1 if seen.handling.adds_first else 0]

    def _as_filling(self, seen: ObservedCall) -> ObservedCall:
        """The call, with the fresh tensors that a custom kernel fills as its results, and not its inputs."""
        handling, facts, targets = seen.handling, seen.handling.facts, seen.targets
        storages = [target.untyped_storage() for target in targets if target.layout is torch.strided]
        fills = all(storage in self._fresh for storage in storages)
        self._fresh.difference_update(storages)
        if not fills or facts.is_known or facts.is_effect or handling.action is ReplayAction.TRANSPORT:
            return seen
        inputs = [x for x in seen.inputs if not any(x is target for target in targets)]
        if computes_into(OpCall(seen.op, (), {}, inputs=inputs), targets):
            handling = replace(handling, action=ReplayAction.MAY_DECIDE)
        else:
            handling = replace(handling, action=ReplayAction.EFFECT, facts=replace(facts, is_effect=True))
        return seen._replace(handling=handling, inputs=inputs)

    def _routes(self, seen: ObservedCall, result: Any) -> tuple[OpCall, list[int]] | None:
        """For MAY_DECIDE: the call and the positions of its routes, if it has any. Both passes must agree."""
        if isinstance(result, Tensor) and not (is_discrete(result) or seen.targets or seen.handling.facts.results):
            return None
        call = OpCall(seen.op, seen.args, seen.kwargs, result, seen.inputs, with_targets(result, seen.targets))
        return (call, routes) if (routes := routes_among(call, seen.handling.facts)) else None

    @property
    def is_in_graph(self) -> bool:
        """Whether a graph of our backend is running."""
        return self._graph_depends is not None

    def on_exit(self, callback: Callable[[], None]) -> None:
        """Calls a function when this pass ends."""
        self._exit.callback(callback)

    def adopt(self, scratch: Tensor) -> None:
        """Counts a tensor as one that the region made itself."""
        self._note([scratch], self.rows.dispatched)
        self._suspect(scratch)

    def _suspect(self, tensor: Tensor) -> None:
        """Called for a tensor that holds whatever was in its memory before."""

    def _is_known(self, key: int) -> bool:
        return key in self._made or key in self.record.state.resident

    def _note(self, results: Sequence[Tensor], depends: bool) -> None:
        self._made.update(map(storage_key, results))
        if self.rows.dispatched:
            self.rows.note(results, depends)

    def _before_graph(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Called before a graph of our backend, which may or may not write its targets."""

    def _before(self, seen: ObservedCall) -> None:
        """Called before each operator but a view."""
        raise NotImplementedError

    def _settle_routes(self, seen: ObservedCall, result: Any) -> Any:
        """For MAY_DECIDE, once the call has run: its result, with forward's routes."""
        raise NotImplementedError

    def _ran(self, seen: ObservedCall, result: Any) -> None:
        """Called after each operator but a view."""
        raise NotImplementedError

    def _call(self, seen: ObservedCall) -> Any:
        """Runs an operator, or gives its recorded result."""
        raise NotImplementedError

    def _uses_recorded_result(self, seen: ObservedCall) -> bool:
        """For every action but MAY_DECIDE: whether a replay takes this call's result from forward."""
        if (action := seen.handling.action) is ReplayAction.EFFECT:
            is_recorded = seen.handling.facts.is_effect or sum(target.nbytes for target in seen.targets) <= SMALL_BYTES
            return is_recorded and not (seen.depends and seen.targets)
        if action is ReplayAction.TRANSPORT and not seen.depends:
            # One that carries rows as well as decisions is repeated, since rows are large.
            if self.record.saves_transport or (seen.inputs and all(map(holds_decisions, seen.inputs))):
                return True
            selection = self.record.selection
            return selection is not None and not selection.repeats_collectives(group_name_of_call(*seen[:3]))
        return action is ReplayAction.ROUTE and not seen.depends

    def _result_key(self, seen: ObservedCall) -> ResultKey | None:
        """The name of a matmul or attention call whose results a budget may keep. It is the same in every pass."""
        if self.record.selection is None or not seen.handling.is_costly or seen.depends:
            return None
        site = _, file, line = site_of(seen.op)
        self._costly_calls[site] += 1
        return name_of(seen.op), file, line, self._costly_calls[site] - 1

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls a function that the user has marked as an effect."""
        raise NotImplementedError


def site_of(op: Any) -> tuple[Any, str, int]:
    """An operator with the user's line that runs it."""
    for frame in calling_frames(RegionPass.run.__code__):
        if not str(frame.f_globals.get("__name__")).startswith(("recut.", "torch.")):
            return op, frame.f_code.co_filename, frame.f_lineno
    return op, "PyTorch's own code", 0


def running_graph(caller: FrameType | None) -> str | None:
    """Given the caller of a pack hook: where the compiled graph that is saving began, if one is."""
    if caller is None or not (may_save_for_graph(caller) or scope.is_own_frame(caller)):
        return None
    return graph_starter(itertools.dropwhile(scope.is_own_frame, calling_frames(RegionPass.run.__code__)))


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """A context whose operators no pass records or replaces."""
    return scope.entered(region=None)


def works_in(result: Any) -> list[Any]:
    """The handles by which a c10d collective is awaited."""
    return [
        part for part in (result if isinstance(result, tuple) else [result]) if isinstance(part, torch.ScriptObject)
    ]
