"""Keeps a model's whole step within a budget, across graphs and uncompiled code, by choosing which blocks to wrap.

A call with new inputs wraps every block, which is the lowest peak there is, and a ledger learns from it.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from recut import compat
from recut.errors import BudgetError, BudgetWarning
from recut.options import Options, ReplayTransport
from recut.partitioner.plan import Plan
from recut.runtime import scope
from recut.runtime.agreement import largest_or_raise
from recut.runtime.call import Region
from recut.runtime.compiled import Variant
from recut.runtime.deliveries import Delivered, Deliveries
from recut.runtime.ledger import Ledger
from recut.runtime.profile import Level, Levels, Profile, choose, describe, require_fit
from recut.runtime.registry import register

_REMEMBERED = 32  # kinds of input


@dataclass(frozen=True)
class _Inputs:
    """What a call's memory depends on: `form` must be equal, and `sizes` no larger, for a lesson to apply."""

    form: tuple[Any, ...]
    sizes: tuple[int, ...]

    def covers(self, other: _Inputs) -> bool:
        return self.form == other.form and all(mine >= its for mine, its in zip(self.sizes, other.sizes, strict=True))


@dataclass(frozen=True, eq=False)
class _Lesson:
    """`intake` is the bytes that each block was given. With no profile, one graph held the budget itself."""

    inputs: _Inputs
    levels: dict[str, Level]
    intake: collections.Counter[str]
    delivered: Delivered
    profile: Profile | None = None
    plan: Plan | None = None


def _describe_inputs(model: nn.Module, compiling: compat.Compiling, inputs: Any) -> _Inputs:
    tensors = Region("").reach().add([inputs]).tensors
    switches = [leaf for leaf in compat.tree_leaves(inputs) if isinstance(leaf, bool | None)]
    trained = [(weight.requires_grad, weight.dtype) for weight in model.parameters()]
    autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    layouts = [(tensor.dim(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
    form = layouts, switches, trained, autocast, model.training, id(compiling.callback)
    return _Inputs(form, tuple(size for tensor in tensors for size in tensor.shape))


class Budget:
    """One model's budget. `blocks` says, for each block that it may wrap, whether that holds an opaque transport."""

    spans_graphs = True

    def __init__(self, options: Options, blocks: dict[str, bool]) -> None:
        self._options, self._blocks = options, blocks
        self._lessons: collections.deque[_Lesson] = collections.deque(maxlen=_REMEMBERED)
        self._groups: list[str] | None = None
        self._has_warned = False
        self._model: Callable[[], object] = lambda: None
        register(self)

    def __reduce__(self) -> tuple[Any, ...]:  # a copy learns for itself
        return Budget, (self._options, self._blocks)

    def plans_for(self, model: object | None) -> list[Plan]:
        mine = model is None or compat.original_module(model) is self._model()
        return [lesson.plan for lesson in self._lessons if lesson.plan is not None and mine]

    def run(self, forward: Callable[[], Any], model: nn.Module, compiling: compat.Compiling, given: Any) -> Any:
        """Calls the model's forward."""
        self._model = weakref.ref(model)
        inputs = _describe_inputs(model, compiling, given)
        lesson = next((lesson for lesson in self._lessons if lesson.inputs.covers(inputs)), None)
        # Ranks meet at every call, since any of them may have new inputs.
        learning, agreed = self._meet(lesson.levels if lesson else {}, lesson is None)
        # Until all have learned, no rank knows that a chunk fits.
        levels = {name: self._allowed(name, min(it, Level.REPLAY) if learning else it) for name, it in agreed.items()}
        deliveries = Deliveries(self._options.structure.transport, Budget.run.__code__)
        call = Budgeted(levels, None if lesson else Ledger(self._options, model, given), lesson, deliveries=deliveries)
        with contextlib.nullcontext() if call.ledger is None else contextlib.closing(call.ledger):
            watch = call.deliveries if lesson is None or lesson.delivered else contextlib.nullcontext()
            with scope.entered(budget=call), compat.oldest_graph_first(), watch:
                result = forward() if call.ledger is None else call.ledger.run(forward)
            if learning:
                self._learn(call, inputs, result)
        if lesson is not None and (excess := call.excess(lesson, self._options.imbalance)):
            self._forget(lesson, excess)
        return result

    def _forget(self, lesson: _Lesson, excess: str) -> None:
        if lesson in self._lessons:
            self._lessons.remove(lesson)
        if not self._has_warned and self._options.budget != "min":
            self._has_warned = True
            warnings.warn(f"this step may exceed its budget: {excess} The next call plans again.", BudgetWarning, 2)

    def _allowed(self, name: str, level: Level) -> Level:
        if self._options.replay_transport is not ReplayTransport.NEVER:
            return level
        return Level.SAVE if self._blocks[name] else min(level, Level.REPLAY_COMPUTE)

    def _learn(self, call: Budgeted, inputs: _Inputs, result: Any) -> None:
        """Every rank raises if any has no plan."""
        if call.in_one_graph:
            self._lessons.append(_Lesson(inputs, {}, call.intake, {}))
            return
        lesson = call.lesson or _Lesson(inputs, {}, call.intake, call.deliveries.rows)
        levels, profile = lesson.levels, lesson.profile
        if call.ledger is not None:
            self._groups = list(call.ledger.groups) if self._groups is None else self._groups
            profile = call.ledger.profile(result)
        assert profile is not None
        agreed = self._together(lambda: levels.update(choose(profile, self._options, self._blocks)), levels)
        if Level.CHUNK in agreed.values():  # it keeps the least, but on some rank may not peak the lowest
            self._together(lambda: require_fit(profile, self._options, agreed), agreed)
        if call.ledger is not None:
            self._lessons.append(
                dataclasses.replace(lesson, profile=profile, plan=describe(profile, self._options, agreed))
            )

    def _together(self, attempt: Callable[[], None], levels: Levels) -> dict[str, Level]:
        """Meets the other ranks after an attempt that may raise BudgetError."""
        error = None
        try:
            attempt()
        except BudgetError as failure:
            error = copy.copy(failure)  # with no traceback to hold the step
        return self._meet(levels, error=error)[1]

    def _meet(
        self, levels: Levels, learns: bool = False, error: BudgetError | None = None
    ) -> tuple[bool, dict[str, Level]]:
        """Whether any rank learns, and the highest of their levels for each block."""
        own = [levels.get(name, Level.REPLAY) for name in self._blocks]
        learning, *highest = largest_or_raise(self._groups or [], error, [learns, *own])
        return bool(learning), {name: Level(level) for name, level in zip(self._blocks, highest, strict=True)}


@dataclass
class Budgeted:
    """One forward under a budget. It has a ledger if it is learning, and otherwise a lesson."""

    levels: dict[str, Level]
    ledger: Ledger | None
    lesson: _Lesson | None
    intake: collections.Counter[str] = field(default_factory=collections.Counter)
    deliveries: Deliveries = field(default_factory=Deliveries)
    in_one_graph: bool = False

    def region_for(self, region: Region, inputs: Any) -> Region | None:
        """How to wrap a block, if at all."""
        self.intake[region.name] += sum(it.numel() for it in compat.tree_leaves(inputs) if torch.is_tensor(it))
        self.deliveries.block, level = region.name, self.levels.get(region.name, Level.REPLAY)
        if level is Level.SAVE:
            return None
        return dataclasses.replace(region, saves_transport=level < Level.REPLAY, chained=level is Level.CHUNK)

    def excess(self, lesson: _Lesson, imbalance: float) -> str | None:
        """How this call outgrew its lesson, if it did."""
        for name, count in self.intake.items():
            if count > (planned := lesson.intake[name]):
                return f"{name} was given more than in the call that was planned: {count} values, not {planned}."
        return self.deliveries.excess(lesson.delivered, imbalance)

    def run_graph(
        self, run: compat.Compiled, args: Sequence[Any], variant: Callable[[], Variant] | None, holds_budget: bool
    ) -> Sequence[Any]:
        """Calls a graph of our backend."""
        self.in_one_graph |= holds_budget
        began, results = compat.next_sequence(), run(*args)
        if self.ledger is not None and variant is not None and isinstance(plan := variant().plan, Plan):
            self.ledger.ran_graph(began, results, plan.peak_bytes, plan.saved_bytes)
        return results
