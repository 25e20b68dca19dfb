"""The model behind `recut fit`'s first argument: a transformers config, or a user's function."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recut.compat.aliases import tree_leaves, tree_map_only
from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.integrations import transformers_models
from recut.ir.graph import Graph
from recut.offline.fit.job import AttentionKernel, Job, Precision
from recut.offline.fit.memory import Weight
from recut.offline.replan import Progress
from recut.offline.trace import Machine, ModelStep, Tracer, blaming, build_step, find_function
from recut.options import TILE_LOSS, Compiler, Options, parse_options

_DTYPES = {Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}
_DEFAULT_SEQ = 2048
_LOSS_ALONE = {"outputs": ["loss"]}


@dataclass(frozen=True)
class TracedJob:
    """A job's model, as far as memory goes."""

    graph: Graph
    options: Options
    weights: tuple[Weight, ...]
    buffer_bytes: int
    input_bytes: int
    lora_targets: str | list[str] | None
    notes: tuple[str, ...]


class ModelSource(abc.ABC):
    """Builds and traces a model for any job. Each distinct model is built once, and each distinct step traced once."""

    def __init__(self, progress: Progress) -> None:
        self._lora_targets: str | list[str] | None = None  # PEFT's `target_modules`, once there are adapters
        self._progress = progress
        self._models: dict[Hashable, ModelStep] = {}
        self._traces: dict[Hashable, TracedJob] = {}

    @abc.abstractmethod
    def complete(self, job: Job) -> Job:
        """The job, with this model's defaults for what the user left out."""

    @abc.abstractmethod
    def _build(self, job: Job) -> ModelStep:
        """The model, with any inputs."""

    @abc.abstractmethod
    def _with_inputs(self, step: ModelStep, job: Job) -> ModelStep:
        """The model, with the job's inputs."""

    def may_use_flash(self, job: Job) -> bool:
        """Whether flash attention could replace a form that holds more."""
        return False

    def _tracing(self, job: Job) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _notes(self, job: Job, graph: Graph) -> Iterator[str]:
        if all(graph.values[value].shape for value in graph.outputs):
            yield "The model returns no scalar, so the memory of its loss is not counted."

    def _with_lora(self, model: nn.Module, job: Job) -> nn.Module:
        if job.lora:
            with transformers_models.quietly():
                model, self._lora_targets = transformers_models.add_lora(model, job.lora, job.lora_targets)
        return model

    def built(self, job: Job) -> ModelStep:
        key = _model_key(job)
        if key not in self._models:
            self._progress("building the model" + (" with LoRA" if job.lora else ""))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they concern weights, and there are none
                self._models[key] = self._build(job)
        return self._models[key]

    def traced(self, job: Job) -> TracedJob:
        options = _options_to_trace(job)
        key = _model_key(job), job.batch, job.seq, job.card.is_before_ampere, options
        if key not in self._traces:
            self._traces[key] = self._trace(job, options)
        return self._traces[key]

    def _trace(self, job: Job, options: Options) -> TracedJob:
        step = self._with_inputs(self.built(job), job)
        if job.precision is Precision.MIXED:
            step = step._replace(autocast=torch.float16 if job.card.is_before_ampere else torch.bfloat16)
        self._progress(f"tracing a batch of {job.batch}" + (f" by {job.seq:,}" if job.seq else ""))
        with self._tracing(job):
            graph, options, note = Tracer(
                options, Machine(job.card.device, card=job.card), is_compiled=job.compile
            ).run(step)
        assert isinstance(step.model, nn.Module)
        inputs = [leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, Tensor)]
        weights = (
            Weight(path, it.numel(), it.itemsize, it.requires_grad) for path, it in step.model.named_parameters()
        )
        targets = self._lora_targets if job.lora else None
        notes = (*self._notes(job, graph), *filter(None, [note]))
        return TracedJob(graph, options, tuple(weights), _bytes(step.model.buffers()), _bytes(inputs), targets, notes)


def _model_key(job: Job) -> Hashable:
    return job.precision, job.lora, job.lora_targets, job.attention


def _options_to_trace(job: Job) -> Options:
    """Uncompiled code has only the tiled loss among the rewrites, and autograd itself accumulates its gradients."""
    options = parse_options({**job.options, "budget": "min", "accumulate": job.accumulates and job.compile})
    if job.compile:
        return options
    rewrites = tuple(name for name in options.allowed_rewrites if name == TILE_LOSS)
    return dataclasses.replace(options, compiler=Compiler.EAGER, rewrites=rewrites)


def _bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def open_model(target: str, progress: Progress) -> ModelSource:
    """The source that a folder, a config, a hub name or module:function stands for."""
    if re.fullmatch(r".+:\w+", target) and not os.path.exists(target):
        return _FromFunction(target, progress)
    return _FromConfig(target, progress)


class _FromConfig(ModelSource):
    def __init__(self, target: str, progress: Progress) -> None:
        super().__init__(progress)
        self._config = transformers_models.read_config(target)

    def complete(self, job: Job) -> Job:
        longest = transformers_models.longest_sequence(self.built(job).model) or _DEFAULT_SEQ
        seq = job.seq or min(_DEFAULT_SEQ, longest)
        return dataclasses.replace(job, batch=job.batch or 1, seq=seq, options=_LOSS_ALONE | dict(job.options))

    def may_use_flash(self, job: Job) -> bool:
        return transformers_models.has_unfused_attention(self.built(job).model)

    def _build(self, job: Job) -> ModelStep:
        dtype = _DTYPES.get(job.precision, torch.float32)
        with blaming("cannot build a model from this config", "Check its values."), transformers_models.quietly():
            model = transformers_models.build_model(self._config, dtype, job.attention.value)
            with torch.device("meta"):
                model = self._with_lora(model, job)
        return ModelStep(model, (), {})

    def _with_inputs(self, step: ModelStep, job: Job) -> ModelStep:
        assert job.batch and job.seq
        return step._replace(kwargs=transformers_models.example_inputs(step.model, job.batch, job.seq))

    @contextlib.contextmanager
    def _tracing(self, job: Job) -> Iterator[None]:
        with (
            transformers_models.quietly(),
            contextlib.nullcontext() if job.compile else transformers_models.as_uncompiled(),
        ):
            yield

    def _notes(self, job: Job, graph: Graph) -> Iterator[str]:
        longest = transformers_models.longest_sequence(self.built(job).model)
        if longest and job.seq and job.seq > longest:
            yield f"The config has only {longest:,} positions."
        if transformers_models.is_quantized(self._config):
            yield f"The checkpoint is quantized. These figures are for its weights in {job.precision.value}."
        if self.may_use_flash(job):
            yield "Attention is transformers' eager form, which holds every score. --attention flash would not."


class _FromFunction(ModelSource):
    def __init__(self, target: str, progress: Progress) -> None:
        super().__init__(progress)
        self._function = find_function(target)

    def complete(self, job: Job) -> Job:
        if job.attention is not AttentionKernel.AUTO:
            raise OptionError("--attention only applies to a transformers config. Choose it in your function.")
        batch, seq = _sizes(self.built(job))
        if job.seq and seq is None:
            raise OptionError("--seq does not apply: the function's first input has no sequence dimension.")
        job = dataclasses.replace(job, batch=job.batch or batch, seq=job.seq or seq)
        if "outputs" not in job.options and len(self.traced(job).graph.outputs) > 1:
            with contextlib.suppress(DumpError):  # none of its results is called "loss"
                self.traced(narrowed := dataclasses.replace(job, options=_LOSS_ALONE | dict(job.options)))
                return narrowed
        return job

    def _build(self, job: Job) -> ModelStep:
        dtype = _DTYPES.get(job.precision, torch.float32)

        def build() -> Any:
            match built := self._function():
                case (nn.Module() as model, inputs):
                    model.to(dtype)
                    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
                    inputs = tree_map_only(Tensor, lambda it: it.to(dtype) if it.is_floating_point() else it, inputs)
                    return self._with_lora(model, job), inputs
            return built

        step = build_step(build, "cpu")
        if not isinstance(step.model, nn.Module):
            raise DumpError("the function returned a model that is no nn.Module, so its weights cannot be counted.")
        return step

    def _with_inputs(self, step: ModelStep, job: Job) -> ModelStep:
        batch, seq = _sizes(step)

        def resized(tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            if shape and shape[0] == batch and job.batch:
                shape[0] = job.batch
            for at in range(1, 2 if tensor.is_floating_point() and len(shape) == 3 else len(shape)):
                shape[at] = job.seq if job.seq and shape[at] == seq else shape[at]
            return torch.empty(shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)

        args, kwargs = tree_map_only(Tensor, resized, (step.args, step.kwargs))
        return step._replace(args=args, kwargs=kwargs)


def _sizes(step: ModelStep) -> tuple[int, int | None]:
    """The batch and sequence length of the first input. Tokens and their embeddings have a sequence; images do not."""
    tensors = (leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, Tensor) and leaf.dim())
    if (first := next(tensors, None)) is None:
        raise DumpError("the function returned no input with a batch dimension.")
    has_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    return first.shape[0], first.shape[1] if has_sequence else None
