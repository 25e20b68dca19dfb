"""Keeps a model's whole step within a budget, across graphs and uncompiled code, by choosing which blocks to wrap.

A call with new inputs wraps every block, which is the lowest peak there is, and a ledger learns from it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from recut import compat
from recut.errors import BudgetError, BudgetWarning, show_bytes
from recut.options import Options, ReplayTransport
from recut.partitioner.plan import Plan
from recut.runtime import scope
from recut.runtime.agreement import largest
from recut.runtime.call import Region
from recut.runtime.compiled import Variant
from recut.runtime.ledger import Ledger
from recut.runtime.profile import Level, choose, describe
from recut.runtime.registry import register

_REMEMBERED = 32  # kinds of input


@dataclass(frozen=True)
class _Inputs:
    """What a call's memory depends on: `form` must be equal, and `sizes` no larger, for a lesson to apply."""

    form: tuple[Any, ...]
    sizes: tuple[int, ...]

    def covers(self, other: _Inputs) -> bool:
        return self.form == other.form and all(mine >= its for mine, its in zip(self.sizes, other.sizes, strict=True))


@dataclass(frozen=True)
class _Lesson:
    """`intake` is the bytes that each block was given. With no plan, one graph held the budget itself."""

    inputs: _Inputs
    levels: dict[str, Level]
    intake: collections.Counter[str]
    plan: Plan | None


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
        learning, agreed = self._meet(lesson is None, lesson.levels if lesson else {})
        levels = {name: self._allowed(name, level) for name, level in agreed.items()}
        call = Budgeted(levels, None if lesson else Ledger(self._options, model, given), lesson)
        with contextlib.nullcontext() if call.ledger is None else contextlib.closing(call.ledger):
            with scope.entered(budget=call), compat.oldest_graph_first():
                result = forward() if call.ledger is None else call.ledger.run(forward)
            if learning:
                self._learn(call, inputs, result)
        if lesson is not None and call.outgrown and lesson in self._lessons:
            self._lessons.remove(lesson)
        return result

    def _allowed(self, name: str, level: Level) -> Level:
        if self._options.replay_transport is not ReplayTransport.NEVER:
            return level
        return Level.SAVE if self._blocks[name] else min(level, Level.REPLAY_COMPUTE)

    def _learn(self, call: Budgeted, inputs: _Inputs, result: Any) -> None:
        """Every rank raises if any has no plan."""
        if call.in_one_graph:
            self._lessons.append(_Lesson(inputs, {}, call.intake, None))
            return
        profile, error, levels = None, None, call.lesson.levels if call.lesson else {}
        if call.ledger is not None:
            self._groups = list(call.ledger.groups) if self._groups is None else self._groups
            try:
                levels = choose(profile := call.ledger.profile(result), self._options, self._blocks)
            except BudgetError as failure:
                error = BudgetError(str(failure), failure.minimum_bytes)  # with no traceback to hold the step
        minimum, agreed = self._meet(error.minimum_bytes if error else 0, levels)
        if minimum:
            message = f"another rank has no plan within its budget; its lowest peak is {show_bytes(minimum)}."
            raise BudgetError(str(error or f"{message} Raise the budget."), minimum)
        if profile is not None:
            self._lessons.append(_Lesson(inputs, levels, call.intake, describe(profile, self._options, agreed)))

    def _meet(self, number: int, levels: dict[str, Level]) -> tuple[int, dict[str, Level]]:
        """The highest of the ranks' numbers, and of their levels for each block."""
        own = [levels.get(name, Level.REPLAY) for name in self._blocks]
        number, *highest = largest(self._groups or [], [number, *own])
        return number, {name: Level(level) for name, level in zip(self._blocks, highest, strict=True)}


@dataclass
class Budgeted:
    """One forward under a budget. It has a ledger if it is learning, and otherwise a lesson."""

    levels: dict[str, Level]
    ledger: Ledger | None
    lesson: _Lesson | None
    intake: collections.Counter[str] = field(default_factory=collections.Counter)
    in_one_graph: bool = False
    outgrown: bool = False

    def region_for(self, region: Region, inputs: Any) -> Region | None:
        """How to wrap a block, if at all."""
        self.intake[region.name] += sum(
            tensor.numel() for tensor in compat.tree_leaves(inputs) if torch.is_tensor(tensor)
        )
        if self.lesson and not self.outgrown and self.intake[region.name] > self.lesson.intake[region.name]:
            self.outgrown = True
            message = (
                f"this step may exceed its budget: {region.name} was given more than in the call that was planned."
            )
            warnings.warn(f"{message} The next call plans again.", BudgetWarning, stacklevel=2)
        level = self.levels.get(region.name, Level.REPLAY)
        return None if level is Level.SAVE else dataclasses.replace(region, saves_transport=level < Level.REPLAY)

    def run_graph(
        self, run: compat.Compiled, args: Sequence[Any], variant: Callable[[], Variant] | None, holds_budget: bool
    ) -> Sequence[Any]:
        """Calls a graph of our backend."""
        self.in_one_graph |= holds_budget
        began, results = compat.next_sequence(), run(*args)
        if self.ledger is not None and variant is not None and isinstance(plan := variant().plan, Plan):
            self.ledger.ran_graph(began, results, plan.peak_bytes, plan.saved_bytes)
        return results
