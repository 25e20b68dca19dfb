"""What a region's entry does while Dynamo traces it.

Dynamo traces an entry only as part of a caller's graph. If the region then breaks that graph, Dynamo drops the trace
and calls the entry for real, which wraps. So every mark that reaches a backend has both of its ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from recut.compat.frames import (
    DynamoContext,
    break_graph,
    current_trace,
    is_checkpoint_operator,
    run_while_tracing,
    runs_as_traced,
)
from recut.integrations import is_whole_result_read
from recut.options import Policy
from recut.outputs import keep_outputs
from recut.passes import marks
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap

# How a traced call becomes a region: by marks on its nodes, as a subgraph that is wrapped, or by a graph break.
_MARK, _SUBGRAPH, _WRAP = range(3)


def trace_call(marker: marks.Marker, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What Dynamo traces in place of a region's entry."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    how, start = _begin(marker.key)
    if how == _WRAP:
        break_graph(msg="recut must wrap this call, from outside the graph. Compile without fullgraph=True.")
    if how == _SUBGRAPH:
        result = checkpoint(function, *args, use_reentrant=False, **kwargs)
        _wrap_subgraph(start)
    else:
        result = function(*args, **kwargs)
        _end(marker.key, start)
    return result


def traced_outputs(marker: marks.Marker, module: Any, result: Any) -> Any:
    """What Dynamo traces after a model's forward, so that what a training step does not read is never made."""
    keys = _output_keys(marker.key)
    return keep_outputs(result, keys) if keys and torch.is_grad_enabled() and module.training else result


@run_while_tracing
def _output_keys(key: str) -> tuple[int | str, ...] | None:
    options = marks.marker_of(key).options
    return options.outputs if options and not is_whole_result_read() else None


def _is_ours(backend: Any) -> bool:
    """Whether a trace is for recut's backend, or captures a block."""
    return str(getattr(backend, "__module__", None)).startswith("recut.")


@run_while_tracing
def _begin(key: str) -> tuple[int, int]:
    """How the call becomes a region, and the position of its first node.

    Another backend knows nothing of routes, effects or budgets, so it gets a wrapper wherever it can.
    """
    trace, marker = current_trace(), marks.marker_of(key)
    ours, options = _is_ours(trace.backend), marker.options
    budgeted = marker.budgeted or bool(options and options.budget)
    acts = budgeted or marker.policy is not None or bool(options and options.policy)
    if marker.needs_wrapper or (budgeted and not ours) or (acts and trace.may_break and (trace.is_cut or not ours)):
        return _WRAP, 0
    how = _SUBGRAPH if marker.policy and runs_as_traced(trace.backend) else _MARK
    return how, len(marks.call_nodes(trace.graph))


@run_while_tracing
def _end(key: str, start: int) -> None:
    trace, marker = current_trace(), marks.marker_of(key)
    nodes = marks.call_nodes(trace.graph)[start:]
    if _is_ours(trace.backend):
        marks.mark(nodes, marker)
        return
    if marker.policy is not None:
        marks.mark_for_stock(nodes, 0 if marker.policy is Policy.CHUNK else start)
    if marker.policy is not None or marker.options is not None:  # a model's own end covers writes between its regions
        marks.save_reads_of_state(trace.graph)


@run_while_tracing
def _wrap_subgraph(start: int) -> None:
    """With no partitioner, PyTorch's checkpoint would draw and route anew. It has only cut the subgraph out for us."""
    for node in marks.call_nodes(current_trace().graph)[start:]:
        if is_checkpoint_operator(node.target):
            node.target, node.kwargs = _call_subgraph, {}


def _call_subgraph(subgraph: fx.GraphModule, *args: Any) -> Any:
    return wrap(RegionConfig("a region"), DynamoContext(), subgraph, args, {})
