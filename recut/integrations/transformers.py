"""The outputs that transformers collects from a model's layers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def collecting_traceably() -> Iterator[None]:
    """Hooks collect router logits and attention weights in a context variable, which Dynamo cannot read.

    The library has a plain attribute for compiled code. Each block starts with empty lists there, so that one graph
    serves them all. The hook for hidden states looks at its list's length, and runs outside the block.
    """
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    if collector is None or collector.compiling:
        yield
        return
    collected = collector.context_var.get() or {}
    own: Any = {key: [] for key, value in collected.items() if type(value) is list and key != "hidden_states"}
    collector.compiling, collector.global_var = True, collected | own
    try:
        yield
    finally:
        collector.compiling, collector.global_var = False, None
    for key, value in own.items():
        collected[key] += value
