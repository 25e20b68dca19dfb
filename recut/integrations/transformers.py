"""Hugging Face transformers: its grouped matmul, its collected outputs, and its KV cache."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from torch import nn

from recut.integrations.base import Integration, SharedArguments
from recut.integrations.transformers_cache import is_pretrained_model, with_unindexed_cache, without_default_cache


class Transformers(Integration):
    grouped_matmul_ops = ("transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")
    grouped_matmul_derivatives = MappingProxyType({grouped_matmul_ops[1]: grouped_matmul_ops[0]})
    traceable_packages = ("transformers.integrations", "transformers.utils", "kernels")

    def while_captured(self) -> contextlib.AbstractContextManager[None] | None:
        collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
        return None if collector is None or collector.compiling else _collecting_traceably(collector)

    def shared_arguments(self, block: nn.Module, args: Any, kwargs: Any) -> SharedArguments | None:
        return with_unindexed_cache(block, args, kwargs)

    def has_training_defaults(self, module: nn.Module) -> bool:
        return is_pretrained_model(module)

    def training_defaults(self, module: nn.Module, args: Any, kwargs: Any) -> Mapping[str, Any]:
        return without_default_cache(module, args, kwargs) if is_pretrained_model(module) else {}


@contextlib.contextmanager
def _collecting_traceably(collector: Any) -> Iterator[None]:
    """Hooks collect router logits and attention weights in a context variable, which Dynamo cannot read.

    The library has a plain attribute for compiled code. Each block starts with empty lists there, so that one graph
    serves them all. The hook for hidden states looks at its list's length, and runs outside the block.
    """
    collected = collector.context_var.get() or {}
    own: Any = {key: [] for key, value in collected.items() if type(value) is list and key != "hidden_states"}
    collector.compiling, collector.global_var = True, collected | own
    try:
        yield
    finally:
        collector.compiling, collector.global_var = False, None
    for key, value in own.items():
        collected[key] += value
