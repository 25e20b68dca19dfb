"""The model behind `recut fit`'s first argument: a transformers config, or a user's function."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recut.compat.aliases import tree_leaves, tree_map_only
from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.integrations import checkpointing_switch, transformers_models
from recut.offline.fit.experts import split_experts
from recut.offline.fit.job import AttentionKernel, Job, Precision, Quantization
from recut.offline.fit.linear_attention import fused_linear_attention, has_linear_attention
from recut.offline.fit.quantized import quantization_of, quantize
from recut.offline.trace import ModelStep, blaming, build_step, find_function
from recut.ops import tensors_in

_DTYPES = {Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}
_DEFAULT_SEQ = 2048


@dataclasses.dataclass
class BuiltModel:
    """One GPU's model, with no data. The counts are those of the whole model."""

    module: nn.Module
    parameters: int
    trained_parameters: int
    lora_targets: str | list[str] | None  # PEFT's `target_modules`
    quantization: Quantization
    example: ModelStep | None = None  # a function's own call of it


class ModelSource(abc.ABC):
    """Builds a model and its inputs for any job."""

    quantization_config: Mapping[str, Any] = {}

    @abc.abstractmethod
    def build(self, job: Job) -> BuiltModel:
        """A new model."""

    @abc.abstractmethod
    def complete(self, model: BuiltModel, job: Job) -> Job:
        """The job, with this model's defaults for the sizes that the user left out."""

    @abc.abstractmethod
    def call(self, model: BuiltModel, job: Job) -> ModelStep:
        """A call of the model with the job's inputs."""

    def running(self, model: BuiltModel) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def lengths(self, model: BuiltModel, job: Job) -> tuple[int, int | None]:
        """The shortest sequence that the model can run, and the longest if there is one."""
        return 1, None

    def positions(self, model: BuiltModel) -> int | None:
        """The length that the model was made for."""
        return None

    def may_use_flash(self, model: BuiltModel) -> bool:
        """Whether flash attention could replace a form that holds more."""
        return False

    def omissions(self, model: BuiltModel, job: Job) -> Iterator[str]:
        """Sentences on what the model leaves out."""
        is_bitsandbytes = model.quantization in (Quantization.NF4, Quantization.INT8)
        if is_bitsandbytes and transformers_models.stacked_experts(model.module):
            yield "The experts are not quantized: bitsandbytes packs only linear layers."
        if is_bitsandbytes and job.precision in _DTYPES:
            others = f"The other weights are counted in {job.precision.value}"
            yield f"{others}. prepare_model_for_kbit_training makes them FP32, which is --precision mixed."

    def _for_training(self, module: nn.Module, job: Job) -> BuiltModel:
        """With the job's share of the experts, its adapters and its quantized weights."""
        whole, targets = _elements(module), None
        if job.ep > 1:
            split_experts(module, job.ep)
        absent = whole - _elements(module)
        if job.lora:
            module, targets = transformers_models.add_lora(module, job.lora, job.lora_targets)
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        count, kind = _elements(module) + absent, Quantization.NONE
        if job.is_frozen:
            module.requires_grad_(False)
        if job.lora or job.is_frozen:
            kind = job.quantize or quantization_of(self.quantization_config) or kind
        if kind is not Quantization.NONE:
            quantize(module, kind, self.quantization_config, job.card.device)
        return BuiltModel(module, count, trained if job.lora else trained + absent, targets, kind)


def _elements(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def open_model(target: str) -> ModelSource:
    """The source that a folder, a config, a hub name or module:function stands for."""
    if re.fullmatch(r".+:\w+", target) and not os.path.exists(target):
        return _FromFunction(target)
    return _FromConfig(target)


class _FromConfig(ModelSource):
    def __init__(self, target: str) -> None:
        self._config = transformers_models.read_config(target)
        self.quantization_config = self._config.get("quantization_config") or {}
        if not isinstance(self.quantization_config, dict):
            raise OptionError("the config's quantization_config is not a JSON object.")

    def build(self, job: Job) -> BuiltModel:
        dtype = _DTYPES.get(job.precision, torch.float32)
        with blaming("cannot build a model from this config", "Check its values."):
            module: Any = transformers_models.build_model(self._config, dtype, job.attention.value)
            with torch.device("meta"):
                built = self._for_training(module, job)
        for layer in filter(checkpointing_switch.is_layer, module.modules()) if job.lora and not job.compile else ():
            if any(weight.requires_grad for weight in layer.parameters()):
                layer.register_forward_pre_hook(_needing_gradient)
        return built

    def complete(self, model: BuiltModel, job: Job) -> Job:
        shortest, _ = self.lengths(model, job)
        seq = job.seq or max(shortest, min(_DEFAULT_SEQ, self.positions(model) or _DEFAULT_SEQ))
        if seq < shortest:
            raise OptionError(f"--seq {seq} cannot hold --images {job.images}, which takes {shortest:,} tokens.")
        return dataclasses.replace(job, batch=job.batch or 1, seq=seq)

    def call(self, model: BuiltModel, job: Job) -> ModelStep:
        assert job.batch and job.seq
        inputs = transformers_models.example_inputs(model.module, job.batch, job.seq, job.images)
        return ModelStep(model.module, (), inputs)

    @contextlib.contextmanager
    def running(self, model: BuiltModel) -> Iterator[None]:
        with transformers_models.as_on_real_tensors(), fused_linear_attention(model.module):
            yield

    def lengths(self, model: BuiltModel, job: Job) -> tuple[int, int | None]:
        in_images = job.images * (transformers_models.image_tokens(model.module) + 1) if job.images else 0
        return in_images + 1, self.positions(model) if transformers_models.has_position_table(model.module) else None

    def positions(self, model: BuiltModel) -> int | None:
        return transformers_models.longest_sequence(model.module)

    def may_use_flash(self, model: BuiltModel) -> bool:
        return transformers_models.has_unfused_attention(model.module)

    def omissions(self, model: BuiltModel, job: Job) -> Iterator[str]:
        yield from super().omissions(model, job)
        if self.quantization_config and model.quantization is Quantization.NONE and job.quantize is None:
            cause = "recut does not know its format" if job.lora else "only with --lora can they stay packed"
            yield f"The checkpoint's weights are counted in {job.precision.value}, not quantized: {cause}."
        if model.quantization is Quantization.MXFP4:
            yield "The experts are counted in MXFP4. transformers trains them only unpacked, which is --quantize none."
        if "vision_config" in self._config and not job.images:
            yield "No image is counted. Add --images N."
        if "audio_config" in self._config:
            yield "No audio is counted."
        if has_linear_attention(model.module):
            yield "Linear attention is counted as a fused kernel that is captured. Any other form takes more."


def _needing_gradient(layer: nn.Module, args: Any) -> Any:
    """Makes a layer's input need a gradient, as transformers' checkpointing does. The first then shares a trace."""
    if not args or not isinstance(args[0], Tensor) or args[0].requires_grad:
        return None
    return args[0] + args[0].new_zeros(()).requires_grad_(), *args[1:]


class _FromFunction(ModelSource):
    def __init__(self, target: str) -> None:
        self._function = find_function(target)

    def build(self, job: Job) -> BuiltModel:
        if job.attention is not AttentionKernel.AUTO or job.images:
            flag = "--images" if job.images else "--attention"
            raise OptionError(f"{flag} only applies to a transformers config. Choose it in your function.")
        dtype, built = _DTYPES.get(job.precision, torch.float32), list[BuiltModel]()

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        def prepared() -> Any:
            match result := self._function():
                case (nn.Module() as module, inputs):
                    built.append(self._for_training(module.to(dtype), job))
                    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
                    return built[0].module, tree_map_only(Tensor, cast, inputs)
            return result

        step = build_step(prepared, "cpu")
        if not isinstance(step.model, nn.Module):
            raise DumpError("the function returned a model that is no nn.Module, so its weights cannot be counted.")
        return dataclasses.replace(built[0], module=step.model, example=step)

    def complete(self, model: BuiltModel, job: Job) -> Job:
        batch, seq = _sizes(model)
        if job.seq and seq is None:
            raise OptionError("--seq does not apply: the function's first input has no sequence dimension.")
        return dataclasses.replace(job, batch=job.batch or batch, seq=job.seq or seq)

    def call(self, model: BuiltModel, job: Job) -> ModelStep:
        assert model.example is not None
        batch, seq = _sizes(model)

        def resized(tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            if shape and shape[0] == batch and job.batch:
                shape[0] = job.batch
            for at in range(1, 2 if tensor.is_floating_point() and len(shape) == 3 else len(shape)):
                shape[at] = job.seq if job.seq and shape[at] == seq else shape[at]
            if shape == list(tensor.shape):
                return tensor
            return torch.empty(shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)

        args, kwargs = tree_map_only(Tensor, resized, (model.example.args, model.example.kwargs))
        return ModelStep(model.module, args, kwargs)


def _sizes(model: BuiltModel) -> tuple[int, int | None]:
    """The batch and sequence length of the first input. Tokens and their embeddings have a sequence; images do not."""
    assert model.example is not None
    tensors = tensors_in(tree_leaves((model.example.args, model.example.kwargs)))
    if (first := next((tensor for tensor in tensors if tensor.dim()), None)) is None:
        raise DumpError("the function returned no input with a batch dimension.")
    has_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    return first.shape[0], first.shape[1] if has_sequence else None
