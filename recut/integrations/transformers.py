"""Hugging Face transformers: its grouped matmul, its collected outputs, and its own gradient checkpointing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from recut.errors import OptionError
from recut.integrations.base import Integration, SharedArguments
from recut.integrations.transformers_cache import with_unindexed_cache

_SWITCH = "gradient_checkpointing"


class Transformers(Integration):
    grouped_matmul_ops = ("transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")
    traceable_packages = ("transformers.integrations", "transformers.utils", "kernels")

    def while_captured(self) -> contextlib.AbstractContextManager[None] | None:
        collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
        return None if collector is None or collector.compiling else _collecting_traceably(collector)

    def shared_arguments(self, block: nn.Module, args: Any, kwargs: Any) -> SharedArguments | None:
        return with_unindexed_cache(block, args, kwargs)

    def has_checkpointing_switch(self, module: nn.Module) -> bool:
        """The Trainer turns it on when training begins."""
        return hasattr(type(module), _SWITCH) or _SWITCH in vars(module)

    def refuse_checkpointing(self, name: str, module: nn.Module) -> None:
        if getattr(module, _SWITCH, False) is True and module.training:
            raise OptionError(
                f"{name} has its own gradient checkpointing on, and would be recomputed twice. Call "
                "model.gradient_checkpointing_disable(), or turn the Trainer's "
                "gradient_checkpointing or activation_checkpointing off."
            )


@contextlib.contextmanager
def _collecting_traceably(collector: Any) -> Iterator[None]:
    """Hooks collect router logits and attention weights in a context variable, which Dynamo cannot read.

    The library has a plain attribute for compiled code. Each block starts with empty lists there, so that one graph
    serves them all. The hook for hidden states looks at its list's length, and runs outside the block.
    """
    collected = collector.context_var.get() or {}
    own: Any = {
        key: [] if type(value) is list and key != "hidden_states" else value for key, value in collected.items()
    }
    collector.compiling, collector.global_var = True, own
    try:
        yield
    finally:
        collector.compiling, collector.global_var = False, None
    for key, value in own.items():
        collected[key] += value
