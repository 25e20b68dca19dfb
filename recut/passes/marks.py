"""The marks that a region leaves on the nodes of a Dynamo graph."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from recut.compat.dynamo import written_inputs
from recut.compat.meta import CHECKPOINT_ID, CHECKPOINT_POLICY, EXAMPLE_VALUE
from recut.compat.tensors import storage_key
from recut.ops import is_discrete, tensors_in
from recut.options import SUB_BLOCK, Mark, Options, Policy

_KEY = "recut_marks"
FIRST_CHECKPOINT = 1 << 24  # PyTorch numbers the user's own checkpoints from 1
_SERIAL = itertools.count()
_MARKERS: weakref.WeakValueDictionary[str, Marker] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Marker:
    """What a call means inside a graph. Dynamo guards on its `key`, so like modules share one marker."""

    policy: Policy | None = None  # the call is a region of this policy
    options: Options | None = None  # the call is that of a model with this set-up
    budgeted: bool = False  # it is a block that a budget may wrap
    needs_wrapper: bool = False  # a mark would not do, so the graph must break here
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
class MarkedCall:
    """One traced call, by the position of its first node and of the one after its last."""

    marker: Marker
    start: int
    stop: int


def marker_of(key: str) -> Marker:
    """The marker with this key."""
    return _MARKERS[key]


def call_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Dynamo adds placeholders at the front as it goes, so only the other nodes keep their positions."""
    return [node for node in graph.nodes if node.op.startswith("call_")]


def mark(nodes: Sequence[fx.Node], marker: Marker) -> None:
    """Marks the nodes of one call, for our backend."""
    call = marker, next(_SERIAL)
    for node in nodes:
        node.meta[_KEY] = (*node.meta.get(_KEY, ()), call)


def mark_for_stock(nodes: Sequence[fx.Node], number: int) -> None:
    """Makes some nodes a checkpoint for PyTorch's own partitioner, which is to save every route."""
    for node in nodes:
        _tag(node, FIRST_CHECKPOINT + number, _is_discrete(node))


def save_reads_of_state(graph: fx.Graph) -> None:
    """PyTorch's own partitioner would replay a read of an input that the graph writes, and get the new value."""
    placeholders = graph.find_nodes(op="placeholder")
    worklist = [placeholders[position] for position in written_inputs(graph)]
    while worklist:
        source = worklist.pop()
        for reader in source.users:
            reader.meta[CHECKPOINT_POLICY] = CheckpointPolicy.MUST_SAVE
            if _storages(reader) & _storages(source):
                worklist.append(reader)


def _tensors(node: fx.Node) -> list[Tensor]:
    return tensors_in([node.meta.get(EXAMPLE_VALUE)])


def _storages(node: fx.Node) -> set[int]:
    return set(map(storage_key, _tensors(node))) - {0}


def _is_discrete(node: fx.Node) -> bool:
    return any(map(is_discrete, _tensors(node)))


def _tag(node: fx.Node, number: int, saved: bool = False) -> None:
    node.meta[CHECKPOINT_POLICY] = CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE
    node.meta[CHECKPOINT_ID] = number


def marked_calls(module: fx.GraphModule) -> list[MarkedCall]:
    """A graph's marked calls, in the order that they end."""
    spans: dict[tuple[Marker, int], tuple[int, int]] = {}
    for position, node in enumerate(call_nodes(module.graph)):
        for call in node.meta.get(_KEY, ()):
            spans[call] = spans.get(call, (position, 0))[0], position + 1
    return [MarkedCall(call[0], *spans[call]) for call in sorted(spans, key=lambda call: call[1])]


def node_count(module: fx.GraphModule) -> int:
    """The position after a graph's last node."""
    return len(call_nodes(module.graph))


def number_regions(
    calls: Sequence[MarkedCall], wraps_blocks: bool
) -> tuple[tuple[tuple[int, int], ...], tuple[Mark, ...]]:
    """Cuts the nodes into spans wherever a region begins or ends, since a node carries only one number.

    With `wraps_blocks`, no plan here answers for the budget, so the blocks that it covers take their lowest peak.
    """
    regions = []
    for call in calls:
        marker = call.marker
        if policy := marker.policy or (Policy.PER_BLOCK if marker.budgeted and wraps_blocks else None):
            regions.append((call, policy, False))
        regions += [(call, inner, True) for inner in SUB_BLOCK if marker.options and inner in marker.options.policy]
    spans = tuple(itertools.pairwise(sorted({at for call, _, _ in regions for at in (call.start, call.stop)})))
    numbered = list(enumerate(spans, FIRST_CHECKPOINT))
    marks = (
        Mark(policy, tuple(number for number, (start, _) in numbered if call.start <= start < call.stop), within)
        for call, policy, within in regions
    )
    return spans, tuple(sorted(marks, key=lambda mark: mark.policy is not Policy.CHUNK))


def tag_checkpoints(module: fx.GraphModule, spans: Sequence[tuple[int, int]]) -> None:
    """Numbers spans of nodes as checkpoints, which survive into the joint graph."""
    nodes = call_nodes(module.graph)
    for number, (start, stop) in enumerate(spans, FIRST_CHECKPOINT):
        for node in nodes[start:stop]:
            _tag(node, number)
