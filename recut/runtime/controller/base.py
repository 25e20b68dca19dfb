"""The part of a budget that is the same whether the step is one graph or a row of captured and wrapped blocks.

A controller knows what the next plan must fit: the budget in bytes, and how many forwards hold their saves at once.
Its *executor*, a `CompiledGraph` or a `StepBudget`, finds a plan for that and runs it:

    with controller.calling(tensors):
        planned = ...  # from controller.options
        controller.measure(planned, listener)
        outputs = ...
    controller.track(outputs, planned)
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from recut.distributed.imbalance import warn_over_budget
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.options import Options
from recut.partitioner.check import measure
from recut.quantities import show_bytes
from recut.runtime.controller.meter import Listener

OnBackward = Callable[[int], None]  # is told how many forwards were in flight with one, itself included


class Early(NamedTuple):
    """What is allocated before a call and belongs to its step, so that it is in the plan and not resident."""

    held_bytes: int
    freed_bytes: int  # as soon as forward has begun


NOTHING_EARLY = Early(0, 0)


class Controller:
    """For a budget that is not a share of the device. `ShareController` measures each step as well."""

    is_measuring = False
    limit_bytes = 0  # a step that is known to take more than this and the budget is refused
    tolerance_bytes = 0  # so much room is not worth a new plan

    def __init__(self, options: Options) -> None:
        self.options = options  # with the budget and `in_flight` as they stand now
        self._forwards: list[weakref.ref[_Forward]] = []

    @property
    def is_idle(self) -> bool:
        """Whether no forward is waiting for its backward."""
        return not any(map(_is_waiting, self._forwards))

    def calling(
        self, tensors: Iterable[Tensor], early: Early = NOTHING_EARLY
    ) -> contextlib.AbstractContextManager[None]:
        """Around the planning and the forward of one call, given the model's weights and the call's inputs."""
        return contextlib.nullcontext()

    def measure(self, planned: tuple[Graph, Plan] | None, listener: Listener) -> None:
        """Just before a forward. With no plan, that takes the lowest peak."""

    def track(
        self, outputs: Iterable[Tensor], planned: tuple[Graph, Plan] | None, on_backward: OnBackward | None = None
    ) -> Callable[[], bool]:
        """Notes a forward that has returned, and gives a function that says whether it is still waiting.

        One that never gets a backward, such as an evaluation, changes no plan.
        """
        earlier = _unfinished(self._forwards)
        forward = _Forward(self._following(functools.partial(self._backward_began, planned, on_backward)), earlier)
        for count, elder in enumerate(reversed(earlier), start=2):
            elder.most = max(elder.most, count)
        for node in {tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None}:
            node.register_prehook(forward.hook)
        self._forwards = [*map(weakref.ref, earlier), weakref.ref(forward)]
        return functools.partial(_is_waiting, self._forwards[-1])

    def close(self) -> None:
        """Stops measuring."""

    def _following(self, on_backward: OnBackward) -> OnBackward:
        return on_backward

    def _backward_began(self, planned: tuple[Graph, Plan] | None, on_backward: OnBackward | None, count: int) -> None:
        if count > self.options.in_flight:
            self.options = dataclasses.replace(self.options, in_flight=count)
        if planned is not None and count > planned[1].in_flight:
            advice = f"; in_flight={count} does so from the first"
            warn_if_over(*planned, count, f"{count} forwards ran before a backward", advice)
        if on_backward is not None:
            on_backward(count)


def warn_if_over(graph: Graph, plan: Plan, in_flight: int, cause: str, advice: str = "") -> None:
    """Warns if a plan is over its budget when it holds the saves of that many forwards."""
    peak_bytes = measure(graph, dataclasses.replace(plan, in_flight=in_flight))
    if plan.budget_bytes is not None and peak_bytes > plan.budget_bytes:
        warn_over_budget(
            f"{cause}, which may peak at {show_bytes(peak_bytes)} of a budget of {show_bytes(plan.budget_bytes)}. "
            f"The next call plans for that{advice}."
        )


class _Forward:
    """One forward. The hooks on its outputs keep this alive for as long as its autograd graph lives."""

    def __init__(self, on_backward: OnBackward, earlier: Sequence[_Forward]) -> None:
        self._earlier = [weakref.ref(forward) for forward in earlier if not forward.is_overtaken]
        self.on_backward: OnBackward | None = on_backward  # None once its backward has begun
        self.most = 1  # the most that were in flight at once, of it and the later ones
        self.is_overtaken: bool = False  # a later one's backward began first, so its outputs may just have been kept

    def hook(self, gradients: object) -> None:
        if (on_backward := self.on_backward) is not None:
            self.on_backward = None
            for elder in _unfinished(self._earlier):
                elder.is_overtaken = True
            on_backward(self.most)


def _unfinished(references: Iterable[weakref.ref[_Forward]]) -> list[_Forward]:
    """The forwards that could still get a backward."""
    forwards = (reference() for reference in references)
    return [forward for forward in forwards if forward is not None and forward.on_backward is not None]


def _is_waiting(reference: weakref.ref[_Forward]) -> bool:
    """Whether a forward is expected to get a backward."""
    return any(not forward.is_overtaken for forward in _unfinished([reference]))
