"""A step's autograd nodes as plain data, with what each allocates: estimated at first, and then measured."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recut import scope
from recut.compat.autograd import (
    gradient_bytes,
    is_compiled_node,
    is_partial_backward,
    pop_mode_for_node,
    push_mode_for_node,
    saved_names,
    sequence_number,
)
from recut.compat.frames import calling_frames
from recut.compat.modes import ObserverMode
from recut.compat.tensors import local_tensors, storage_key
from recut.integrations import is_sharding_code
from recut.ir.graph import PRODUCTS
from recut.ops import OpCall, flop_factors, tensors_in
from recut.ops.schema import names
from recut.ops.scratch import uncompiled_scratch_bytes
from recut.runtime.replay.op_handling import ReplayAction, handling_of
from recut.save_methods.exactness import operator_of_node

# How many temporaries a derivative is taken to make, each as large as its largest operand. Two covers PyTorch's
# composite formulas, such as pow's; these are single kernels, and a matmul may first copy a strided gradient.
_TEMPORARIES = 2
_FEWER = dict.fromkeys(names("aten", "mm addmm bmm"), 1)
_FEWER |= dict.fromkeys(names("aten", "softmax log_softmax nll_loss embedding to_copy add"), 0)
_FEWER |= dict.fromkeys(names("aten", "gelu silu tanh sigmoid relu"), 0)
# These put their gradient into zeros. To measure one would keep autograd from adding the next to it in place.
_PADDING = names("aten", "select slice")
_FEWER |= dict.fromkeys(_PADDING, 0)
# These pass their gradient on, or a view of it.
_ALIASING = names("aten", "view unsafe_view reshape_alias t transpose permute squeeze unsqueeze alias add clone _alias")


class Edge(NamedTuple):
    """Where a gradient goes: to one input of a node, or to a leaf."""

    node: int  # its sequence number, or for a leaf the tensor's id
    position: int
    bytes: int
    is_leaf: bool


def edge_to(node: Any, position: int) -> Edge:
    """The edge to one input of an autograd node."""
    is_leaf = hasattr(node, "variable")
    size = gradient_bytes(node, position)
    if is_leaf and isinstance(node.variable, Tensor):
        size = sum(local.nbytes for local in local_tensors(node.variable)) or size
    return Edge(id(node.variable) if is_leaf else sequence_number(node), position, size, is_leaf)


class NodeRecord(NamedTuple):
    """An autograd node. It has an edge for each of its outputs, or None where no gradient is needed."""

    number: int
    name: str
    edges: tuple[Edge | None, ...]
    is_compiled: bool
    usual_edges: int | None = None  # of a tiled loss: the rest get a gradient only if the logits are watched

    @staticmethod
    def of(node: Any) -> NodeRecord:
        edges = tuple(None if to is None else edge_to(to, position) for to, position in node.next_functions)
        return NodeRecord(
            sequence_number(node), node.name(), edges, is_compiled_node(node), getattr(node, "usual_edges", None)
        )


class Gradient(NamedTuple):
    """One gradient that a node gave."""

    bytes: int
    same_as: int | None = None  # the input whose storage it has; or from -1 down, the earlier output


class NodeCost(NamedTuple):
    """What a node allocates."""

    outputs: tuple[Gradient | None, ...]
    scratch_bytes: int
    flops: int = 0


def estimate_cost(node: NodeRecord, incoming: Mapping[int, int], saves: Sequence[int]) -> NodeCost:
    """From the bytes of a node's incoming gradients, by position, and of its saves."""
    operator, largest_in = operator_of_node(node.name), max(incoming.values(), default=0)
    aliases, edges = operator in _ALIASING and 0 in incoming, node.edges[: node.usual_edges]
    outputs = tuple(to and Gradient(to.bytes, 0 if aliases and to.bytes == incoming[0] else None) for to in edges)
    temporaries = 0 if aliases else _FEWER.get(operator, _TEMPORARIES)
    made = [out.bytes for out in outputs if out and temporaries == _TEMPORARIES]
    if node.is_compiled:  # another backend's graph may hold a gradient for each of its saves
        return NodeCost(outputs, max(sum(saves), 2 * temporaries * max([largest_in, *saves, *made])))
    return NodeCost(outputs, temporaries * max([largest_in, *made, *(saves if temporaries == _TEMPORARIES else ())]))


class PeakEstimate(NamedTuple):
    """A peak that was not measured."""

    least_bytes: int = 0
    likely_bytes: int = 0


def unrecorded_peak(nodes: Iterable[Any]) -> PeakEstimate:
    """The peak of nodes that nothing recorded, such as those of a loss after the backbone.

    Their saves may be gone by now, so they are taken to be as large as the gradients of the same tensors.
    """
    least = working = held = 0
    for node in nodes:
        record, incoming, saved = NodeRecord.of(node), gradient_bytes(node, 0), saved_names(node)
        outputs = [edge.bytes for edge in record.edges if edge is not None and not edge.is_leaf]
        saves = [incoming] if any(name.startswith("result") for name in saved) else []
        cost = estimate_cost(record, {0: incoming}, saves)
        own = incoming + sum(out.bytes for out in cost.outputs if out and out.same_as is None)
        least, working = max(least, own + sum(saves)), max(working, own + cost.scratch_bytes)
        is_saving_inputs = saved and not saves and operator_of_node(record.name) != "aten::nll_loss"
        held += sum(outputs if is_saving_inputs else saves)
    return PeakEstimate(least, max(least, held + working + least // 3))  # the caller may hold the logits as well


class BackwardMeter(ObserverMode):
    """Measures each node as the first backward runs it. Replays and FSDP have their own accounts, and are left out."""

    def __init__(self, nodes: Iterable[Any], is_sharded: bool) -> None:
        super().__init__()
        self.costs: dict[int, NodeCost] = {}
        self.idle: set[int] = set()  # the nodes that it watches and that have not run
        self._is_sharded = is_sharded
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}  # what nodes have made, other than gradients
        self.peak_bytes = self._flops = 0
        for node in nodes:
            # A compiled node's kernels run out of sight, and a hook would hold its gradients.
            if not is_compiled_node(node) and operator_of_node(node.name()) not in _PADDING:
                self.idle.add(sequence_number(node))
                node.register_prehook(self._before)
                record = NodeRecord.of(node)
                wanted = [at for at, edge in enumerate(record.edges[: record.usual_edges]) if edge is not None]
                node.register_hook(functools.partial(self._after, sequence_number(node), wanted))

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, handling = op(*args, **kwargs), handling_of(op)
        if handling.action is ReplayAction.VIEW or scope.current.region is not None:
            return result
        if self._is_sharded and any(map(is_sharding_code, calling_frames(None))):
            return result
        results = [tensor for tensor in tensors_in([result]) if tensor.layout is torch.strided]
        call = OpCall(op, args, kwargs, result, tensors_in([*args, *kwargs.values()]), results)
        given, live = set(map(storage_key, call.inputs)), self._live
        for tensor in results:
            if (key := storage_key(tensor)) and key not in given:
                storage = tensor.untyped_storage()
                live[key] = storage.nbytes(), weakref.ref(storage, functools.partial(_forget, live, key))
        self.peak_bytes = max(self.peak_bytes, self._live_bytes() + uncompiled_scratch_bytes(call, handling.facts))
        if handling.facts.work in PRODUCTS:
            self._flops += math.prod(flop_factors(call, handling.facts.work))
        return result

    def _live_bytes(self) -> int:
        return sum(size for size, _ in list(self._live.values()))

    def _before(self, incoming: object) -> None:
        self.peak_bytes, self._flops = self._live_bytes(), 0
        push_mode_for_node(self)

    def _after(
        self, number: int, wanted: Sequence[int], outputs: Sequence[Tensor | None], incoming: Sequence[Tensor | None]
    ) -> None:
        pop_mode_for_node()
        self.idle.discard(number)
        given = ((at, tensor) for at, tensor in enumerate(incoming) if tensor is not None)
        known = {storage_key(local): at for at, tensor in given for local in local_tensors(tensor)}
        made, seen_bytes = list[Gradient | None](), 0
        for position, tensor in enumerate(outputs):
            parts = [] if tensor is None else local_tensors(tensor)
            size = sum(part.untyped_storage().nbytes() for part in parts)
            made.append(None if tensor is None else Gradient(size, known.get(storage_key(parts[0])) if parts else None))
            for key in map(storage_key, parts):
                known.setdefault(key, -1 - position)
                seen_bytes += self._live.pop(key, (0, None))[0]
        if is_partial_backward() and any(outputs[at] is None for at in wanted):  # a later one may ask for them all
            return
        self.costs[number] = NodeCost(tuple(made), max(0, self.peak_bytes - seen_bytes), self._flops)


def _forget(live: dict[int, Any], key: int, _: object) -> None:
    live.pop(key, None)
