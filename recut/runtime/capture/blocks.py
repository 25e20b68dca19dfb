"""The way in to capture: runs a call of a block as a graph, or says why it must have a wrapper."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch.distributed as dist
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from recut import scope
from recut.compat.capture import BlockTracer
from recut.compat.dynamo import original_module
from recut.compat.frames import DynamoContext
from recut.compat.recompiling import backend_of, compile_call
from recut.distributed.agreement import RankLeft
from recut.errors import NotCaptured, OptionError
from recut.integrations import traceable_libraries, transformers_cache
from recut.ir.plan import Plan, Schedule
from recut.ops import tensors_in
from recut.options import Compiler, Options, parse_options
from recut.partitioner.describe import notes_on_capture
from recut.passes.pipeline import inductor_settings
from recut.registry import register
from recut.runtime.capture.call import Offloaded
from recut.runtime.capture.graph import BlockGraph
from recut.runtime.capture.ranks import LeavingWatch
from recut.runtime.capture.refusals import refusal_after_trace, refusal_before_trace, refusal_of_call
from recut.runtime.capture.schedules import BlockPlanner
from recut.runtime.forward_call import ForwardCall
from recut.runtime.progress import noting_if_slow
from recut.runtime.snapshot.state_hooks import state_hooks

log = logging.getLogger("recut")

# For one kind of block. A usual model needs up to four: with and without a mask, and an input that needs a gradient.
_MOST_TRACES = 8
_COMPILER_OPTIONS = {"compiler", "inductor", "mode"}
_ANOTHER_RANK = "another rank could not capture it"
_calls = 0


def calls_captured() -> int:
    """How many calls of blocks have run as graphs so far."""
    return _calls


class BlockKind:
    """Blocks of one class, with submodules and weights of the same kinds and shapes. They share their graphs."""

    def __init__(self, options: Options, is_region: bool, is_dynamic: bool, graph_type: type[BlockGraph]) -> None:
        self.options, self.is_region, self.graph_type = options, is_region, graph_type
        self.planners: list[BlockPlanner] = []
        self.refusal: str | None = None  # why no more graphs are traced
        self.is_wrapped = False  # nor does any run that was traced earlier
        self.ranks_know = False  # that it is wrapped
        self.shares_arguments = True  # it traces with those that a library offers
        self.trace_count = 0
        self.tracer = BlockTracer(_backend, _before_trace, is_dynamic)

    def wrap_from_now_on(self, reason: str) -> None:
        self.refusal, self.is_wrapped = reason, True

    def leave(self, reason: str) -> None:
        """Notes that every rank is about to wrap it from now on."""
        self.wrap_from_now_on(reason)
        self.ranks_know = True


@dataclasses.dataclass
class BlockCall:
    """The call of a block that is about to run as a graph."""

    path: str
    module: nn.Module
    kind: BlockKind
    told: Sequence[str] = ()  # the process groups that know that it will not after all


class Capture:
    """The captured blocks of one set-up, or of all the instances of one decorated class."""

    spans_graphs = False
    graph_type = BlockGraph  # `recut fit` has one that runs no kernel

    def __init__(self, options: Options) -> None:
        self._options = options
        self._kinds: dict[Hashable, BlockKind] = {}
        self._signatures = WeakIdKeyDictionary()  # by module: its kind's position among those of the set-up
        self._numbers: dict[Hashable, int] = {}
        self._refused: dict[str, str] = {}  # by path: why its latest call had a wrapper
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        register(self)

    def plans_for(self, model: object | None) -> list[Plan]:
        """Under a policy alone. A budget has one plan for the whole step."""
        if self._options.budget is not None or (model is not None and original_module(model) not in self._models):
            return []
        planners = (planner for kind in self._kinds.values() for planner in kind.planners)
        plans = [plan for planner in planners for plan in planner.policy_plans.values()]
        if self._refused:
            wrappers, notes = (
                tuple(("wrapper", path) for path in self._refused),
                notes_on_capture(self._refused.items()),
            )
            plans.append(Plan(0, 0, 0, 0, 0, None, wrappers, (), "", (), (), (), 1, Schedule((), ()), notes=notes))
        return plans

    def call(self, path: str, is_region: bool, forward: ForwardCall, fall_back: Callable[[Any], Any]) -> Any:
        """Calls a block as a graph, or else calls `fall_back`, which must run it under the watch that it is given."""
        global _calls
        if scope.current.model_call is not None:
            self._models.add(scope.current.model_call.model)
        if (kind := self._kind(forward.module, is_region, forward.dynamo)) is None or compile_call(forward.function):
            return fall_back(None)
        block = BlockCall(path, forward.module, kind)
        if (reason := kind.refusal if kind.is_wrapped else refusal_of_call()) is None:
            try:
                result = _call_as_graph(block, forward.function, *forward.inputs)
                _calls += 1
                self._refused.pop(path, None)
                if scope.current.offloads is not None:
                    scope.current.offloads.block_returned(result)
                return result
            except _NothingToPlan:
                reason = None
            except NotCaptured as refusal:
                reason = str(refusal)
                kind.refusal = reason if refusal.is_lasting else kind.refusal
        if reason is not None:
            self._note(path, reason)
        return fall_back(_watch_for(block, reason))

    def _note(self, path: str, reason: str) -> None:
        if self._refused.get(path) != reason:
            self._refused[path] = reason
            log.info("%s could not be captured, because %s", path, reason)
        if scope.current.budget is not None:
            scope.current.budget.note_uncaptured(path, reason)

    def _kind(self, module: nn.Module, is_region: bool, dynamo: DynamoContext) -> BlockKind | None:
        """None if the block is left to its user's own torch.compile, or to a wrapper by the user's choice."""
        compiler = _users_compiler(dynamo) if dynamo.callback is not None else None
        if compiler is None and (dynamo.callback is not None or not self._options.capture):
            return None
        if (number := self._signatures.get(module)) is None:
            layout = [(name, type(inner)) for name, inner in module.named_modules()]
            signature: Any = *layout, *(weight.shape for weight in module.parameters())
            number = self._signatures[module] = self._numbers.setdefault(signature, len(self._numbers))
        if (kind := self._kinds.get(key := (number, is_region, repr(compiler)))) is None:
            own = compiler or Options(compiler=Compiler.EAGER)
            options = dataclasses.replace(self._options, **{name: getattr(own, name) for name in _COMPILER_OPTIONS})
            kind = self._kinds[key] = BlockKind(options, is_region, compiler is None, self.graph_type)
        return kind


# By the id of a set-up's options, which each one here holds.
_CAPTURES: weakref.WeakValueDictionary[int, Capture] = weakref.WeakValueDictionary()


def capture_for(options: Options) -> Capture:
    """The one for a set-up. A decorator sets every instance up with the same options, so they share their traces."""
    return _CAPTURES.get(id(options)) or _CAPTURES.setdefault(id(options), Capture(options))


def _users_compiler(dynamo: DynamoContext) -> Options | None:
    """The options of a torch.compile with recut's backend, if they do no more than choose a compiler."""
    backend, keywords = backend_of(dynamo.callback)
    given = {"mode": keywords.get("mode"), **(keywords.get("options") or {})}
    if getattr(backend, "__module__", None) != "recut.backend" or not _COMPILER_OPTIONS.issuperset(given):
        return None
    with contextlib.suppress(OptionError):  # the backend reports it
        options = parse_options(given)
        uses_cuda_graphs = options.compiler is Compiler.INDUCTOR and inductor_settings(options).get("triton.cudagraphs")
        return None if uses_cuda_graphs else options
    return None


def _call_as_graph(block: BlockCall, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    kind, module = block.kind, block.module
    with scope.entered(captured_block=block), traceable_libraries():
        if kind.shares_arguments and (shared := transformers_cache.with_unindexed_cache(module, args, kwargs)):
            try:
                return shared.finish(kind.tracer(module, function, shared.args, shared.kwargs))
            except NotCaptured as refusal:
                if not refusal.is_lasting or kind.planners:
                    raise
                kind.shares_arguments = False
        return kind.tracer(module, function, args, kwargs)


def _watch_for(block: BlockCall, reason: str | None) -> LeavingWatch | None:
    """Other ranks may be running this block as a graph, with other collectives in backward. They must be told."""
    kind = block.kind
    if not (dist.is_available() and dist.is_initialized()) or (kind.ranks_know and not block.told):
        return None
    on_told = functools.partial(kind.leave, reason or _ANOTHER_RANK)
    return LeavingWatch(block.told, on_told, block.module, is_idle=reason is None)


class _NothingToPlan(NotCaptured):
    """No gradient flows through the call, so it saves nothing."""


def _before_trace() -> None:
    block: BlockCall = scope.current.captured_block
    kind = block.kind
    kind.trace_count += 1
    if kind.refusal is None and kind.trace_count > _MOST_TRACES:
        kind.refusal = (
            f"it has been traced {_MOST_TRACES} times, as happens if it reads a Python number that keeps changing, "
            "or its own slot of a cache"
        )
    if reason := kind.refusal or refusal_before_trace(block.module):
        raise NotCaptured(reason, is_lasting=True)


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    block: BlockCall = scope.current.captured_block
    kind = block.kind
    if not any(tensor.requires_grad for tensor in tensors_in(inputs)):
        return _plan_nothing
    if reason := refusal_after_trace(block.module, module, inputs, kind.options.compiler):
        raise NotCaptured(reason)
    with noting_if_slow(f"tracing {block.path}"):
        graph = kind.graph_type(module, inputs, block.module, block.path, kind.options, kind.is_region)
    kind.planners.append(planner := BlockPlanner(graph))
    return functools.partial(_run, planner)


def _plan_nothing(*args: Any) -> Sequence[Any]:
    raise _NothingToPlan("")


def _run(planner: BlockPlanner, *args: Any) -> Sequence[Any]:
    """What Dynamo calls for a block's graph."""
    block: BlockCall = scope.current.captured_block
    graph, budget = planner.graph, scope.current.budget
    if scope.current.model_call is not None:
        scope.current.model_call.called.update(mark.policy for mark in graph.options.marks)
    if graph.has_unknown_ops and state_hooks():
        raise NotCaptured("it calls a custom operator, whose state a hook may have to restore")
    try:
        if budget is not None:
            return budget.run_captured(planner, block, args)
        sizes = graph.sizes_of(args)
        schedule = planner.agreed(planner.by_policy(sizes), args, functools.partial(planner.by_policy, sizes))
        return graph.run(schedule, args, Offloaded(), block.kind.wrap_from_now_on).results
    except RankLeft as left:
        block.told = left.told
        block.kind.leave(_ANOTHER_RANK)
        raise NotCaptured(_ANOTHER_RANK) from None
