"""Gives a model that has no data the quantized weights of a checkpoint or of bitsandbytes.

Each format is priced alike: the packed bytes and their scales are resident, and a weight is unpacked whole for each
product that reads it. So no library of kernels is needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recut.errors import OptionError
from recut.integrations import transformers_models
from recut.offline.fit.job import Quantization
from recut.ops.declared import declare_op


class _Format(NamedTuple):
    per_byte: int  # weights
    scale_bytes: float  # for each weight
    packs_linear_layers: bool = True
    packs_experts: bool = False  # bitsandbytes replaces only nn.Linear
    may_tile: bool = False  # on a GPU, training can run its linear layers a few rows at a time


_FORMATS = {
    Quantization.NF4: _Format(2, 4 / 64, may_tile=True),
    Quantization.INT8: _Format(1, 4 / 2048),  # a scale for each row, taken to be this long
    Quantization.MXFP4: _Format(2, 1 / 32, packs_linear_layers=False, packs_experts=True),
    Quantization.FP8: _Format(1, 4 / 128**2, packs_experts=True),
}
_NESTED_NF4 = _FORMATS[Quantization.NF4]._replace(scale_bytes=(1 + 4 / 256) / 64)  # its scales are quantized too
_SKIP_KEYS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignored_layers")


def quantization_of(settings: Mapping[str, Any]) -> Quantization | None:
    """The format that a config's `quantization_config` describes, or None if that is not one of ours."""
    if not settings:
        return Quantization.NONE
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return Quantization.NF4 if settings.get("load_in_4bit") else Quantization.INT8
    return {"mxfp4": Quantization.MXFP4, "fp8": Quantization.FP8}.get(str(settings.get("quant_method")))


def quantize(model: nn.Module, kind: Quantization, settings: Mapping[str, Any], device: str) -> None:
    """Packs the frozen weights that this format would. `settings` is the config's `quantization_config`."""
    settings = settings if quantization_of(settings) is kind else {}
    form = _NESTED_NF4 if kind is Quantization.NF4 and settings.get("bnb_4bit_use_double_quant") else _FORMATS[kind]
    skipped = [str(name) for key in _SKIP_KEYS for name in settings.get(key) or ()]
    if not (packable := list(_packable(model, form, skipped))):
        raise OptionError(f"--quantize {kind.value} does not apply: the model has no weight that it packs. Drop it.")
    for module, names in packable:
        module.may_tile = form.may_tile or device == "cpu"  # where bitsandbytes calls PyTorch's own products
        module.packed_shapes = {name: tuple(getattr(module, name).shape) for name in names}
        for name in names:
            weight = getattr(module, name)
            module.unpacked_dtype = weight.dtype
            delattr(module, name)
            for suffix, share in (("packed", 1 / form.per_byte), ("scales", form.scale_bytes)):
                data = torch.empty(math.ceil(share * weight.numel()), dtype=torch.uint8, device="meta")
                module.register_parameter(f"{name}_{suffix}", nn.Parameter(data, requires_grad=False))
        module.__class__ = _PackedLinear if isinstance(module, nn.Linear) else _unpacking(module.__class__, names)


def _packable(model: Any, form: _Format, skipped: list[str]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    heads, experts = set(head.modules() if head else ()), set(transformers_models.stacked_experts(model))
    for path, module in model.named_modules():
        if module in heads or any(f".{name}." in f".{path}." for name in skipped):
            continue
        if type(module) is nn.Linear and form.packs_linear_layers and not module.weight.requires_grad:
            yield module, ("weight",)
        elif module in experts and form.packs_experts:
            if path.endswith("base_layer"):
                raise OptionError("PEFT cannot add adapters to quantized experts. Add --quantize none, or drop them.")
            yield module, tuple(name for name, weight in module.named_parameters(recurse=False) if weight.dim() == 3)


def _unpack(packed: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One kernel that reads the packed bytes and writes the whole weight."""
    count = math.prod(shape)
    return packed[:, None].expand(-1, math.ceil(count / len(packed))).to(dtype).flatten()[:count].view(shape)


@functools.cache
def _unpacking(kind: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    """A subclass whose named weights are unpacked each time that they are read."""

    def weight(name: str) -> property:
        def unpacked(module: Any) -> Tensor:
            return _unpack(getattr(module, f"{name}_packed"), module.packed_shapes[name], module.unpacked_dtype)

        return property(unpacked)

    return type(kind.__name__, (kind,), {name: weight(name) for name in names})


class _PackedLinear(nn.Linear):
    weight_packed: Tensor
    may_tile: bool

    def forward(self, input: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        result: Tensor = _PackedProduct.apply(input, self.weight_packed, shape, self.may_tile)
        return result if self.bias is None else result + self.bias


class _PackedProduct(torch.autograd.Function):
    """As in bitsandbytes, backward unpacks the weight again."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, packed: Tensor, shape: tuple[int, int], may_tile: bool) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = shape
        return F.linear(input, _unpack(packed, shape, input.dtype)) if may_tile else _kernel(input, packed, shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient @ _unpack(ctx.saved_tensors[0], ctx.shape, gradient.dtype), None, None, None


def _result(input: Tensor, packed: Tensor, width: int) -> Tensor:
    return input.new_empty(*input.shape[:-1], width)


# Stands in for a library's own kernel, which `tile_rows` cannot cross. int8's finds its outliers among all the rows.
_kernel = torch.library.custom_op("recut_fit::packed_product", _result, mutates_args=())
_kernel.register_fake(_result)
declare_op(
    _kernel,
    results="value",
    flops=lambda input, _, width: 2 * input.numel() * width,
    scratch_bytes=lambda input, _, width: width * input.shape[-1] * input.itemsize,
)
