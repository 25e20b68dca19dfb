"""Adds up one GPU's memory for a job, with the plan that training would make for the room that is left."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from recut.compat.aliases import tree_leaves
from recut.dumps.load import DumpError
from recut.errors import BudgetError
from recut.ir.graph import Graph
from recut.ir.hardware import PROFILES
from recut.ir.plan import Plan
from recut.offline.axes import resize
from recut.offline.fit.dry_run import DryRun
from recut.offline.fit.experts import is_split
from recut.offline.fit.job import SELF, Job, Precision
from recut.offline.fit.memory import Weight, training_state, usable_bytes
from recut.offline.fit.models import ModelSource, open_model
from recut.offline.replan import MAX_TOTAL, Progress
from recut.offline.trace import Machine, ModelStep, TracedStep, trace_step
from recut.ops import tensors_in
from recut.options import Options, parse_options
from recut.partitioner.planner import make_plan
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import simulate
from recut.runtime.controller.base import Controller
from recut.runtime.recording.step import RecordedStep
from recut.runtime.recording.step_planner import StepPlan, StepPlanner


class FakeModel:
    """One built model, with what has been learned of its step at each size."""

    def __init__(self, source: ModelSource, job: Job) -> None:
        self.source, self.built = source, source.build(job)
        self.dry_run = DryRun(self.built.module, _options(job), job.card)
        self._records: dict[Hashable, RecordedStep] = {}
        self._graph: tuple[Job, TracedStep] | None = None

    def call(self, job: Job) -> ModelStep:
        step = self.source.call(self.built, job)
        if job.precision is not Precision.MIXED:
            return step
        return step._replace(autocast=torch.float16 if job.card.is_before_ampere else torch.bfloat16)

    def recorded(self, job: Job, budget_bytes: int | None) -> RecordedStep:
        if (key := (job.batch, job.seq, budget_bytes)) not in self._records:
            with self.source.running(self.built):
                self._records[key] = self.dry_run.record(self.call(job), budget_bytes)
        return self._records[key]

    def inference_bytes(self, job: Job) -> int:
        with self.source.running(self.built):
            return self.dry_run.inference_bytes(self.call(job))

    def whole_graph(self, job: Job) -> tuple[Graph, Options, dict[str, int]]:
        """The model as one graph, which is traced once, with the values of its symbols for a job."""
        if self._graph is None:
            fresh = self.source.build(job)
            step = self.source.call(fresh, job)._replace(autocast=self.call(job).autocast)
            with self.source.running(fresh):
                self._graph = job, trace_step(step, _options(job), Machine(job.card.device, card=job.card), True)
        traced_for, (graph, options) = self._graph
        sizes = {"batch": job.batch, "seq": job.seq}
        changed = {axis: size for axis, size in sizes.items() if size != getattr(traced_for, axis)}
        return graph, options, resize(graph, **changed)

    @functools.cached_property
    def weights(self) -> list[Weight]:
        """Once a step has been recorded, which shows those that get a gradient."""
        module = self.built.module
        split = tuple(f"{path.partition('.base_layer')[0]}." for path, one in module.named_modules() if is_split(one))
        return [
            Weight(path, weight.numel(), weight.nbytes, path in self.dry_run.reached, path.startswith(split))
            for path, weight in module.named_parameters()
        ]

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.built.module.buffers())


def _options(job: Job) -> Options:
    options = parse_options({**job.options, "budget": "min", "accumulate": job.accumulates})
    return dataclasses.replace(options, hardware=options.hardware or PROFILES[job.card.profile])


class Models:
    """Builds each distinct model of one command once."""

    def __init__(self, target: str, progress: Progress) -> None:
        self.progress, self._target, self._open = progress, target, functools.cache(open_model)
        self.estimates: dict[str, Estimate] = {}  # by job
        self._models: dict[Hashable, FakeModel] = {}

    def trained(self, job: Job) -> FakeModel:
        return self._model(self._target, job)

    def reference(self, job: Job) -> FakeModel:
        """A frozen model. Only the job's own model is quantized or split as the job's flags say."""
        assert job.reference is not None
        frozen = dataclasses.replace(job, is_frozen=True, lora=None, lora_targets=())
        if job.reference == SELF:
            return self._model(self._target, dataclasses.replace(frozen, quantize=self.trained(job).built.quantization))
        return self._model(job.reference, dataclasses.replace(frozen, quantize=None, ep=1))

    def _model(self, target: str, job: Job) -> FakeModel:
        key = target, job.is_frozen, job.precision, job.lora, job.quantize, job.attention, job.card.is_before_ampere
        if key not in self._models:
            self.progress("building the reference" if job.is_frozen else "building the model")
            self._models[key] = FakeModel(self._open(target), job)
        return self._models[key]


class Outcome(NamedTuple):
    """A job's fastest plan that fits, or else its lowest."""

    fits: bool
    peak_bytes: int  # of the whole GPU
    peak_place: str
    plan: Plan
    added_time: float


class Estimate:
    """One job's memory. Each peak is that of the whole GPU."""

    def __init__(self, job: Job, models: Models) -> None:
        self.job, self.options, self.models, self.model = job, _options(job), models, models.trained(job)
        if not self.model.dry_run.reached:
            models.progress("tracing each kind of block")
            self.model.recorded(job, None)
        self.state = state = training_state(job, self.model.weights, self.model.buffer_bytes)
        self.usable_bytes, self.reference_bytes = usable_bytes(job), 0
        self._reference = models.reference(job) if job.reference else None
        if self._reference and not (job.reference == SELF and job.lora):  # which only turns the adapters off
            self.reference_bytes = self._reference.buffer_bytes + sum(one.bytes for one in self._reference.weights)
        held_bytes = state.weight_bytes + state.optimizer_bytes + state.bucket_bytes + self.reference_bytes
        self.state_bytes = held_bytes + state.gradient_bytes
        self.resident_bytes = self.state_bytes if job.accumulates else held_bytes  # at any size of input
        step = self.model.call(job)
        self._input_bytes = sum(tensor.nbytes for tensor in tensors_in(tree_leaves((step.args, step.kwargs))))
        self.budget_bytes = max(0, self.usable_bytes - self.resident_bytes - self._input_bytes)
        models.estimates[repr(job)] = self

    def changed(self, **changes: Any) -> Estimate:
        """That of the job with some fields replaced. Asking again gives the same one, with all that it has found."""
        job = dataclasses.replace(self.job, **changes)
        return self.models.estimates.get(repr(job)) or Estimate(job, self.models)

    @property
    def has_room(self) -> bool:
        """Whether the job would fit if it had no activations."""
        return self.state_bytes < self.usable_bytes

    def stock_bytes(self) -> int:
        """The peak with PyTorch's own checkpointing of each block, and no offload."""
        return self._total(self._planner(is_stock=True, offload=None).recorded_peak())

    def stock_added_time(self) -> float:
        """What replaying every block adds."""
        graph = self._plain_graph
        replayed = [at for block in graph.blocks or () for at in range(block.start, block.stop)]
        return self._time_ns(graph, ops=replayed) / max(1, self._time_ns(graph))

    def first_step_bytes(self) -> int:
        """The peak of the step that training records before it has a plan. For one graph, it is the lowest plan's."""
        return self._total(self._lowest[0].peak_bytes if self.job.compile else self._first_step_bytes)

    def low_bytes(self) -> int:
        """A peak near the lowest, which is within the card if any plan's is."""
        if (peak_bytes := self.first_step_bytes()) > self.usable_bytes or self.job.compile:
            return peak_bytes
        return max(peak_bytes, self._total(self._planner(is_stock=False).low_peak(self.budget_bytes)))

    def outcome(self) -> Outcome:
        may_fit = self.has_room and self._total(self._first_step_bytes) <= self.usable_bytes
        planned = None
        with contextlib.suppress(BudgetError):
            planned = self._plan(max(1, self.budget_bytes)) if may_fit else None
        plan, time_ns = planned or self._lowest
        plain_ns = time_ns if self.job.compile else self._time_ns(self._plain_graph)
        if max(plain_ns, self.state_bytes) >= MAX_TOTAL:
            raise DumpError("the step's memory or time is out of range with these sizes. Change them.")
        peaks = {
            plan.peak_place: plan.peak_bytes,
            "the first step": self._first_step_bytes,
            "the reference model's forward": self._reference_peak_bytes,
            "the optimizer's step": self.state_bytes - self.resident_bytes,
        }
        place = max(peaks, key=peaks.__getitem__)
        peak_bytes, added_ns = self._total(peaks[place]), max(0, time_ns + plan.replay_ns - plain_ns)
        return Outcome(peak_bytes <= self.usable_bytes, peak_bytes, place, plan, added_ns / max(1, plain_ns))

    def _total(self, step_bytes: int) -> int:
        own_bytes = max(step_bytes, self._reference_peak_bytes, self.state_bytes - self.resident_bytes)
        return self.resident_bytes + self._input_bytes + own_bytes

    @functools.cached_property
    def _reference_peak_bytes(self) -> int:
        return self._reference.inference_bytes(self.job) if self._reference else 0

    @functools.cached_property
    def _first_step_bytes(self) -> int:
        return 0 if self.job.compile else self._planner(is_stock=False).recorded_peak()

    @functools.cached_property
    def _lowest(self) -> tuple[Plan, int]:
        return self._plan("min")

    @functools.cached_property
    def _plain_graph(self) -> Graph:
        return self._planner(is_stock=True).recorded.graph(self.options).graph

    def _planner(self, is_stock: bool, **changes: Any) -> StepPlanner:
        job, recorded = self.job, self.model.recorded(self.job, None if is_stock else self.budget_bytes)
        gathered = {weight.path: weight.bytes for weight in self.model.weights if weight.shards(job) > 1}
        whole_bytes = sum(weight.bytes for weight in self.model.weights if weight.is_trained)
        recorded.assume_sharding(gathered, self.state.gradient_bytes / max(1, whole_bytes))
        return StepPlanner(recorded, Controller(dataclasses.replace(self.options, **changes)))

    def _plan(self, budget: int | Literal["min"]) -> tuple[Plan, int]:
        """A plan, and the time of its graph before the plan adds any. It raises BudgetError."""
        own = self.options
        if self.job.compile:
            graph, options, sizes = self.model.whole_graph(self.job)
            plan = make_plan(graph, dataclasses.replace(options, budget=budget, hardware=own.hardware), sizes)
            return plan, self._time_ns(graph, sizes)
        planned = self._planner(is_stock=False, budget=budget).plan()
        if isinstance(planned, StepPlan) and planned.head_room.whole:  # later steps have room for the whole logits
            planned = self._planner(is_stock=True, budget=budget).plan()
        if isinstance(planned, BudgetError):
            raise planned
        return planned.plan, self._time_ns(planned.graph)

    def _time_ns(self, graph: Graph, sizes: dict[str, int] | None = None, ops: Sequence[int] | None = None) -> int:
        """Of some ops, or else of forward and backward with no recompute."""
        options = self.options
        assert options.hardware is not None
        costs = costs_of(graph, graph.bind(options.imbalance, sizes), options.hardware)
        return simulate(costs, range(len(graph.ops)) if ops is None else ops, graph.backward_results()).time_ns
