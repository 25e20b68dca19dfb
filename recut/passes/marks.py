"""Marks a region's nodes while Dynamo traces it.

Dynamo traces a region's entry only as part of a caller's graph. If the region then breaks that graph, Dynamo drops
the trace and calls the entry for real, which wraps. So every mark that reaches a backend has both of its ends.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from recut import compat
from recut.options import Options, Policy

_KEY = "recut_marks"
FIRST_CHECKPOINT = 1 << 24  # PyTorch numbers the user's own checkpoints from 1
_MARK, _OPERATOR, _WRAP = range(3)
_SERIAL = itertools.count()
_MARKERS: weakref.WeakValueDictionary[str, Marker] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Marker:
    """What a call means inside a graph. Dynamo guards on its `key`, so like modules share one.

    `policy` makes the call a region, and `options` a model with that set-up. `budgeted`: it is a block that a budget
    may wrap. `needs_wrapper`: no mark will do.
    """

    policy: Policy | None = None
    options: Options | None = None
    budgeted: bool = False
    needs_wrapper: bool = False
    # PyTorch 2.11 hands only constants to a function that it runs while tracing. An integer could become a symbol.
    key: str = field(init=False, repr=False, default_factory=lambda: str(next(_SERIAL)))

    def __post_init__(self) -> None:
        _MARKERS[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.options is None:
            return shared_marker, (self.policy, self.budgeted, self.needs_wrapper)
        return Marker, (self.policy, self.options, self.budgeted, self.needs_wrapper)


@functools.cache
def shared_marker(policy: Policy | None, budgeted: bool, needs_wrapper: bool) -> Marker:
    """The one marker with this meaning, so that a new set-up or a copy of a model can use the old graphs."""
    return Marker(policy, None, budgeted, needs_wrapper)


@dataclass(frozen=True)
class Marked:
    """One traced call, by the position of its first node and of the one after its last."""

    marker: Marker
    start: int
    stop: int


def trace_call(marker: Marker, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What Dynamo traces in place of a region's entry."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    how, start = _begin(marker.key)
    if how == _WRAP:
        compat.break_graph(msg="recut must wrap this call, from outside the graph. Compile without fullgraph=True.")
    if how == _OPERATOR:
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    result = function(*args, **kwargs)
    _end(marker.key, start)
    return result


def _is_ours(backend: Any) -> bool:
    return getattr(backend, "__module__", None) == "recut.backend"


@compat.run_while_tracing
def _begin(key: str) -> tuple[int, int]:
    """Another backend knows nothing of routes, effects or budgets, so it gets a wrapper wherever it can."""
    trace, marker = compat.current_trace(), _MARKERS[key]
    ours, options = _is_ours(trace.backend), marker.options
    budgeted = marker.budgeted or bool(options and options.budget)
    acts = budgeted or marker.policy is not None or bool(options and options.policy)
    if marker.needs_wrapper or (budgeted and not ours) or (acts and trace.may_break and (trace.is_cut or not ours)):
        return _WRAP, 0
    return (_OPERATOR if marker.policy and compat.runs_as_traced(trace.backend) else _MARK), len(_body(trace.graph))


def _body(graph: fx.Graph) -> list[fx.Node]:
    """Dynamo adds placeholders at the front as it goes, so only the other nodes keep their positions."""
    return [node for node in graph.nodes if node.op.startswith("call_")]


@compat.run_while_tracing
def _end(key: str, start: int) -> None:
    trace, marker = compat.current_trace(), _MARKERS[key]
    nodes = _body(trace.graph)[start:]
    if _is_ours(trace.backend):
        call = marker, next(_SERIAL)
        for node in nodes:
            node.meta[_KEY] = (*node.meta.get(_KEY, ()), call)
    elif marker.policy is not None:
        for node in nodes:
            _tag(node, FIRST_CHECKPOINT + (0 if marker.policy is Policy.CHUNK else start), _is_discrete(node))


def _is_discrete(node: fx.Node) -> bool:
    values = compat.tree_leaves(node.meta.get("example_value"))
    return any(
        isinstance(value, Tensor) and not value.is_floating_point() and not value.is_complex() for value in values
    )


def _tag(node: fx.Node, number: int, saved: bool = False) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE
    node.meta["ac_graph_id"] = number


def marked_calls(module: fx.GraphModule) -> list[Marked]:
    """A graph's marked calls, in the order that they end."""
    spans: dict[tuple[Marker, int], tuple[int, int]] = {}
    for position, node in enumerate(_body(module.graph)):
        for call in node.meta.get(_KEY, ()):
            spans[call] = spans.get(call, (position, 0))[0], position + 1
    return [Marked(call[0], *spans[call]) for call in sorted(spans, key=lambda call: call[1])]


def node_count(module: fx.GraphModule) -> int:
    """The position after a graph's last node."""
    return len(_body(module.graph))


def tag_checkpoints(module: fx.GraphModule, spans: Sequence[tuple[int, int]]) -> None:
    """Numbers spans of nodes as checkpoints, which survive into the joint graph."""
    nodes = _body(module.graph)
    for number, (start, stop) in enumerate(spans, FIRST_CHECKPOINT):
        for node in nodes[start:stop]:
            _tag(node, number)
