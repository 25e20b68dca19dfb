"""Keeps a model's whole step within a budget, across graphs and uncompiled code, by choosing which blocks to wrap.

A call with new inputs wraps every block, which is the lowest peak there is, and is profiled.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import next_sequence_number
from recut.compat.compilers import CompiledFn
from recut.compat.dynamo import original_module
from recut.compat.frames import DynamoContext, oldest_graph_first
from recut.distributed.agreement import agree_on_levels
from recut.distributed.imbalance import warn_over_budget
from recut.errors import BudgetError
from recut.ir.plan import Plan
from recut.options import Options, ReplayTransport
from recut.partitioner.block_planner import BlockLevel, Levels, StepProfile, choose_levels, describe_levels, require_fit
from recut.registry import register
from recut.runtime.recording.deliveries import Delivered, Deliveries
from recut.runtime.recording.profiler import MemoryProfiler
from recut.runtime.replay.region_call import RegionConfig

_REMEMBERED = 32  # kinds of input


@dataclass(frozen=True)
class _InputSignature:
    """What a call's memory depends on. A plan applies to a call of equal `form`, whose `sizes` are no larger."""

    form: tuple[Any, ...]
    sizes: tuple[int, ...]

    def covers(self, other: _InputSignature) -> bool:
        return self.form == other.form and all(mine >= its for mine, its in zip(self.sizes, other.sizes, strict=True))


@dataclass(frozen=True, eq=False)
class _CachedPlan:
    """The plan for one input signature. With no profile, one graph held the budget itself."""

    inputs: _InputSignature
    levels: dict[str, BlockLevel]
    intake: collections.Counter[str]
    delivered: Delivered
    profile: StepProfile | None = None
    plan: Plan | None = None


def _describe_inputs(model: nn.Module, dynamo: DynamoContext, inputs: Any) -> _InputSignature:
    tensors = RegionConfig("").reach().add([inputs]).tensors
    switches = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, bool | None)]
    trained = [(weight.requires_grad, weight.dtype) for weight in model.parameters()]
    autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    layouts = [(tensor.dim(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
    form = layouts, switches, trained, autocast, model.training, id(dynamo.callback)
    return _InputSignature(form, tuple(size for tensor in tensors for size in tensor.shape))


class WrapperBudget:
    """One model's budget. `blocks` says, for each block that it may wrap, whether that holds an opaque transport."""

    spans_graphs = True

    def __init__(self, options: Options, blocks: dict[str, bool]) -> None:
        self._options, self._blocks = options, blocks
        self._cached_plans: collections.deque[_CachedPlan] = collections.deque(maxlen=_REMEMBERED)
        self._groups: list[str] | None = None
        self._has_warned = False
        self._model: Callable[[], object] = lambda: None
        register(self)

    def plans_for(self, model: object | None) -> list[Plan]:
        mine = model is None or original_module(model) is self._model()
        return [cached.plan for cached in self._cached_plans if cached.plan is not None and mine]

    def run(self, forward: Callable[[], Any], model: nn.Module, dynamo: DynamoContext, given: Any) -> Any:
        """Calls the model's forward."""
        self._model = weakref.ref(model)
        inputs = _describe_inputs(model, dynamo, given)
        cached = next((cached for cached in self._cached_plans if cached.inputs.covers(inputs)), None)
        # Ranks meet at every call, since any of them may have new inputs.
        learning, agreed = self._meet(cached.levels if cached else {}, cached is None)
        # Until all have learned, no rank knows that a chunk fits.
        levels = {
            name: self._allowed(name, min(it, BlockLevel.REPLAY) if learning else it) for name, it in agreed.items()
        }
        deliveries = Deliveries(self._options.structure.transport, WrapperBudget.run.__code__)
        call = BudgetedCall(
            levels, None if cached else MemoryProfiler(self._options, model, given), cached, deliveries=deliveries
        )
        with contextlib.nullcontext() if call.profiler is None else contextlib.closing(call.profiler):
            watch = call.deliveries if cached is None or cached.delivered else contextlib.nullcontext()
            with scope.entered(budget=call), oldest_graph_first(), watch:
                result = forward() if call.profiler is None else call.profiler.run(forward)
            if learning:
                self._cache_plan(call, inputs, result)
        if cached is not None and (excess := call.excess(cached, self._options.imbalance)):
            self._forget(cached, excess)
        return result

    def _forget(self, cached: _CachedPlan, excess: str) -> None:
        if cached in self._cached_plans:
            self._cached_plans.remove(cached)
        if not self._has_warned and self._options.budget != "min":
            self._has_warned = True
            warn_over_budget(f"{excess} The next call plans again.")

    def _allowed(self, name: str, level: BlockLevel) -> BlockLevel:
        if self._options.replay_transport is not ReplayTransport.NEVER:
            return level
        return BlockLevel.SAVE if self._blocks[name] else min(level, BlockLevel.REPLAY_COMPUTE)

    def _cache_plan(self, call: BudgetedCall, inputs: _InputSignature, result: Any) -> None:
        """Every rank raises if any has no plan."""
        if call.in_one_graph:
            self._cached_plans.append(_CachedPlan(inputs, {}, call.intake, {}))
            return
        cached = call.cached or _CachedPlan(inputs, {}, call.intake, call.deliveries.rows)
        levels, profile = cached.levels, cached.profile
        if call.profiler is not None:
            self._groups = list(call.profiler.groups) if self._groups is None else self._groups
            profile = call.profiler.profile(result)
        assert profile is not None
        agreed = self._together(lambda: levels.update(choose_levels(profile, self._options, self._blocks)), levels)
        if BlockLevel.CHUNK in agreed.values():  # it keeps the least, but on some rank may not peak the lowest
            self._together(lambda: require_fit(profile, self._options, agreed), agreed)
        if call.profiler is not None:
            self._cached_plans.append(
                dataclasses.replace(cached, profile=profile, plan=describe_levels(profile, self._options, agreed))
            )

    def _together(self, attempt: Callable[[], None], levels: Levels) -> dict[str, BlockLevel]:
        """Meets the other ranks after an attempt that may raise BudgetError."""
        error = None
        try:
            attempt()
        except BudgetError as failure:
            error = copy.copy(failure)  # with no traceback to hold the step
        return self._meet(levels, error=error)[1]

    def _meet(
        self, levels: Levels, learns: bool = False, error: BudgetError | None = None
    ) -> tuple[bool, dict[str, BlockLevel]]:
        """Whether any rank learns, and the highest of their levels for each block."""
        own = [levels.get(name, BlockLevel.REPLAY) for name in self._blocks]
        learning, *highest = agree_on_levels(self._groups or [], [learns, *own], error)
        return bool(learning), {name: BlockLevel(level) for name, level in zip(self._blocks, highest, strict=True)}


@dataclass
class BudgetedCall:
    """One forward under a budget. It has a profiler if its inputs are new, and otherwise a cached plan."""

    levels: dict[str, BlockLevel]
    profiler: MemoryProfiler | None
    cached: _CachedPlan | None
    intake: collections.Counter[str] = field(default_factory=collections.Counter)
    deliveries: Deliveries = field(default_factory=Deliveries)
    in_one_graph: bool = False

    def region_for(self, region: RegionConfig, inputs: Any) -> RegionConfig | None:
        """How to wrap a block, if at all."""
        self.intake[region.name] += sum(it.numel() for it in tree_leaves(inputs) if torch.is_tensor(it))
        self.deliveries.block, level = region.name, self.levels.get(region.name, BlockLevel.REPLAY)
        if level is BlockLevel.SAVE:
            return None
        return dataclasses.replace(region, saves_transport=level < BlockLevel.REPLAY, chained=level is BlockLevel.CHUNK)

    def excess(self, cached: _CachedPlan, imbalance: float) -> str | None:
        """How this call outgrew its plan, if it did."""
        for name, count in self.intake.items():
            if count > (planned := cached.intake[name]):
                return f"{name} was given more than in the call that was planned: {count} values, not {planned}."
        return self.deliveries.excess(cached.delivered, imbalance)

    def run_graph(
        self, run: CompiledFn, args: Sequence[Any], get_plan: Callable[[], object] | None, holds_budget: bool
    ) -> Sequence[Any]:
        """Calls a graph of our backend."""
        self.in_one_graph |= holds_budget
        began, results = next_sequence_number(), run(*args)
        if self.profiler is not None and get_plan is not None and isinstance(plan := get_plan(), Plan):
            self.profiler.ran_graph(began, results, plan.peak_bytes, plan.saved_bytes)
        return results
