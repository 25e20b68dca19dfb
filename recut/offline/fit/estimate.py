"""Adds up one GPU's memory for a job, with the best plan for the room that is left."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from recut.dumps.load import DumpError
from recut.errors import BudgetError, show_bytes
from recut.ir.graph import Graph
from recut.ir.hardware import PROFILES
from recut.ir.plan import Plan
from recut.ir.sizes import evaluate
from recut.offline.fit.job import Job, Optimizer, Precision
from recut.offline.fit.memory import TrainingState, training_state, usable_bytes
from recut.offline.fit.models import TracedJob
from recut.offline.fit.uncompiled import as_recorded, with_tiled_head
from recut.offline.replan import MAX_TOTAL
from recut.partitioner.planner import make_plan, peak_with_every_wrapper
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import simulate


@dataclass(frozen=True)
class FitAnswer:
    """The JSON of `recut fit`, so a key is never taken away. docs/fit.md describes each. Every figure is predicted."""

    fits: bool
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    peak_bytes: int
    device_bytes: int
    usable_bytes: int
    budget_bytes: int
    step_peak_bytes: int
    peak_place: str
    added_time: float
    options: dict[str, Any]
    rewrites: list[str]
    lora_targets: str | list[str] | None
    parameters: int
    trained_parameters: int
    gpu: str
    gpus: int
    batch: int | None
    seq: int | None
    notes: list[str]


class Estimate:
    """One job's memory."""

    def __init__(self, job: Job, traced: TracedJob) -> None:
        self._job, self._traced, graph = job, traced, traced.graph
        self._options = dataclasses.replace(
            traced.options, hardware=traced.options.hardware or PROFILES[job.card.profile]
        )
        sizes = graph.bind(1.0)
        reached_bytes = sum(evaluate(graph.values[value].bytes, sizes) for value in graph.gradients)
        self.state: TrainingState = training_state(
            job, traced.weights, traced.buffer_bytes, None if self._options.accumulate else reached_bytes
        )
        held = self.state.weight_bytes + self.state.optimizer_bytes + self.state.bucket_bytes + traced.input_bytes
        self._state_bytes = held + self.state.gradient_bytes
        self._resident_bytes = self._state_bytes if job.accumulates else held
        self.budget_bytes, self._budget = _rounded(usable_bytes(job) - self._resident_bytes)

    @property
    def has_room(self) -> bool:
        """Whether the job would fit if it had no activations."""
        return self._state_bytes < usable_bytes(self._job)

    def lowest_peak_bytes(self) -> int:
        """The least that forward and backward can take of the budget."""
        return make_plan(self._as_run(self._with_head()[0]), self._options).peak_bytes

    def fits(self) -> bool:
        return self.has_room and self.lowest_peak_bytes() <= self.budget_bytes

    def answer(self) -> FitAnswer:
        job, state, (graph, whole_head_bytes) = self._job, self.state, self._with_head()
        plan = self._plan(graph)
        if whole_head_bytes and plan.peak_bytes + whole_head_bytes <= self.budget_bytes:
            plan = self._plan(graph := self._traced.graph)  # with that much room, uncompiled code takes no tiles
        plain_ns = self._time_ns(self._traced.graph)
        fits = self.has_room and plan.peak_bytes <= self.budget_bytes
        peak_bytes = max(self._state_bytes, self._resident_bytes + plan.peak_bytes)
        gradient_bytes = state.gradient_bytes + state.bucket_bytes
        return FitAnswer(
            fits=fits,
            weight_bytes=state.weight_bytes,
            gradient_bytes=gradient_bytes,
            optimizer_bytes=state.optimizer_bytes,
            activation_bytes=peak_bytes - state.weight_bytes - gradient_bytes - state.optimizer_bytes,
            peak_bytes=peak_bytes,
            device_bytes=job.card.memory_bytes,
            usable_bytes=usable_bytes(job),
            budget_bytes=self.budget_bytes,
            step_peak_bytes=plan.peak_bytes,
            peak_place=plan.peak_place,
            added_time=max(0, plan.replay_ns + self._time_ns(graph) - plain_ns) / max(1, plain_ns),
            options={
                "budget": self._budget if fits else "min",
                **job.options,
                **({"accumulate": True} if job.accumulates else {}),
            },
            rewrites=sorted({name for name, _, _ in plan.rewrites}),
            lora_targets=self._traced.lora_targets,
            parameters=sum(weight.elements for weight in self._traced.weights),
            trained_parameters=sum(weight.elements for weight in self._traced.weights if weight.is_trained),
            gpu=job.card.name,
            gpus=job.gpus,
            batch=job.batch,
            seq=job.seq,
            notes=[*self._traced.notes, *self._notes(fits)],
        )

    def _with_head(self) -> tuple[Graph, int]:
        """The graph with the head that uncompiled code would tile, and that head's bytes with no tiles."""
        graph = self._traced.graph
        if self._time_ns(graph) >= MAX_TOTAL or self._state_bytes >= MAX_TOTAL:
            raise DumpError("the step's memory or time is out of range with these sizes. Change them.")
        return (graph, 0) if self._job.compile else with_tiled_head(graph, self._job)

    def _as_run(self, graph: Graph) -> Graph:
        job = self._job
        return graph if job.compile else as_recorded(graph, self._options.structure.blocks, self._traced.weights, job)

    def _plan(self, graph: Graph) -> Plan:
        """The fastest plan within the budget, or else the one with the lowest peak."""
        graph = self._as_run(graph)
        # Uncompiled code records its first step with a wrapper around every block, and that step must fit too.
        first_bytes = 0 if self._job.compile else peak_with_every_wrapper(graph, self._options, {})
        if self.has_room and first_bytes <= self.budget_bytes:
            with contextlib.suppress(BudgetError):
                plan = make_plan(graph, dataclasses.replace(self._options, budget=max(1, self.budget_bytes)))
                return dataclasses.replace(plan, peak_bytes=max(plan.peak_bytes, first_bytes))
        return make_plan(graph, self._options)

    def _time_ns(self, graph: Graph) -> int:
        """Forward and backward with no recompute."""
        assert self._options.hardware is not None
        costs = costs_of(graph, graph.bind(self._options.imbalance), self._options.hardware)
        return simulate(costs, range(len(graph.ops)), graph.backward_results()).time_ns

    def _notes(self, fits: bool) -> Iterator[str]:
        job, extra_bytes = self._job, self.state.gradient_bytes
        if fits and job.optimizer is Optimizer.ADAMW and self._state_bytes + extra_bytes > usable_bytes(job):
            yield f"Give AdamW fused=True. Its default form takes {show_bytes(extra_bytes)} more, which would not fit."
        if job.precision is Precision.BF16 and job.card.is_before_ampere:
            yield f"A {job.card.name} has no BF16 arithmetic, so attention is not fused. Use --precision mixed."


def _rounded(size: int) -> tuple[int, str]:
    """A size rounded down to a hundredth of its unit, and the text that means just that many bytes."""
    power, unit = next(((power, unit) for power, unit in ((30, "GiB"), (20, "MiB")) if size >= 1 << power), (10, "KiB"))
    hundredths = max(0, size) * 100 >> power
    return (hundredths << power) // 100, f"{hundredths // 100}.{hundredths % 100:02}{unit}"
