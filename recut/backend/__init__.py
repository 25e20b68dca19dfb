"""The `torch.compile` backend. `compile.py` holds the pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from recut.backend.entry import GraphEntry
from recut.backend.variants import raising
from recut.compat.compilers import CompiledFn
from recut.errors import GraphBreakError, OptionError
from recut.options import parse_options


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> CompiledFn:
    """What `backend="recut"` names. Dynamo wraps a backend's errors, so ours are raised by the returned callable."""
    try:
        return GraphEntry(graph, inputs, parse_options({"mode": mode, **(options or {})}))
    except (OptionError, GraphBreakError) as error:
        return raising(error)
