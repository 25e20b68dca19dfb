"""PEFT. LoRA's `target_parameters` registers a parametrization in each call, which Dynamo cannot trace."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from recut.compat.modules import MODULE_WEIGHTS

_LORA = "peft.tuners.lora.layer"
_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@contextlib.contextmanager
def activating_traceably() -> Iterator[None]:
    """A context in which those adapters register none."""
    wrapper: Any = getattr(sys.modules.get(_LORA), "ParamWrapper", None)
    if not hasattr(wrapper, "_activate_lora"):
        yield
        return
    own, wrapper._activate_lora = wrapper._activate_lora, _with_merged_weight
    try:
        yield
    finally:
        wrapper._activate_lora = own


@contextlib.contextmanager
def _with_merged_weight(wrapper: Any, active_adapters: Sequence[str]) -> Iterator[None]:
    """Puts the weight that the parametrization would give in the parameter's place, as `functional_call` does."""
    weights, name = getattr(wrapper.get_base_layer(), MODULE_WEIGHTS), wrapper.parameter_name
    weight = weights[name]  # one with a parametrization of its own is not here, and its block gets a wrapper
    weights[name] = _merged(wrapper, weight, [adapter for adapter in active_adapters if adapter in wrapper.lora_A])
    try:
        yield
    finally:
        weights[name] = weight


def _merged(wrapper: Any, weight: torch.Tensor, adapters: Sequence[str]) -> Any:
    if not adapters:
        return weight
    lora: Any = sys.modules[_LORA]
    has_factors = hasattr(lora, "_LoraFactorsProxy") and wrapper.num_experts > 1 and weight.dtype in _PLAIN_DTYPES
    if has_factors and len(adapters) == 1:
        return lora._LoraFactorsProxy(*wrapper.get_delta_factors(adapters[0]))(weight)
    first, *others = (wrapper.get_delta_weight(adapter) for adapter in adapters)
    return lora._LoraParameterProxy(sum(others, first))(weight)
