"""The reentrant wrapper: forward's graph is thrown away, and backward runs through the replay's own.

So an opaque transport's handle, any private graph and its leaves all come from the same pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recut.compat.autograd import (
    gradient_hooks,
    is_cast_node,
    is_partial_backward,
    next_sequence_number,
    retains_graph,
    sequence_number,
)
from recut.compat.frames import DynamoContext, leave_dynamo
from recut.errors import ReplayError
from recut.runtime.replay.region_call import RegionCall
from recut.runtime.replay.region_pass import ForwardRecord
from recut.runtime.snapshot import containers
from recut.runtime.snapshot.named_state import NamedState
from recut.runtime.snapshot.python_state import ReachableState, attributes_of, share_attributes


def reenter(call: RegionCall, result: Any) -> Any:
    """Moves all that a region returned or stashed onto one node, whose inputs are all that its graph read."""
    box = [result]
    reach, escapes = _escapes(call, box, call.began)
    if not escapes:
        return result
    call.sample_escapes(escapes)
    given = call.edges
    edges, leaves = _boundary(escapes, call.began)
    if not given.keys() >= edges:
        raise ReplayError(
            f"{call.region.name} is reentrant, and reads a tensor that needs a gradient through a global. "
            "Pass it as an argument."
        )
    read = sorted(given[edge] for edge in edges)
    # FSDP reduces a nested module's gradients during the inner backward, so they must have arrived by then.
    weights = [] if call.record.shards else leaves
    anchor = torch.empty(0, requires_grad=True)  # so that the node exists even if nothing else needs a gradient
    sources = [call.live_inputs[index] for index in read]
    moved = _Reenter.apply((call, read, weights, [tensor.detach() for tensor in escapes]), anchor, *sources, *weights)
    replaced = dict(zip(map(id, escapes), moved, strict=True))
    for old, new in zip(escapes, moved, strict=True):
        share_attributes(new, attributes_of(old))
    for container, content in reach.copies:
        if not containers.same_content(new := containers.replace_tensors(content, replaced), content):
            containers.write_content(container, new)
    return box[0]


def _escapes(call: RegionCall, box: list[Any], began: int) -> tuple[ReachableState, list[Tensor]]:
    """The tensors with a graph that a pass has made and left within reach."""
    NamedState(reach := call.region.reach().add([box]).add(call.record.state.roots.values()))
    return reach, [tensor for tensor in reach.tensors if tensor.grad_fn and _is_inside(tensor.grad_fn, began)]


def _is_inside(node: Any, began: int) -> bool:
    return began <= sequence_number(node) < next_sequence_number()


def _boundary(escapes: Sequence[Tensor], began: int) -> tuple[set[tuple[Any, int]], list[Tensor]]:
    """Where a pass's graph ends: at edges into older nodes, and at leaves."""
    worklist = list(dict.fromkeys(tensor.grad_fn for tensor in escapes))
    seen, edges, leaves = set(worklist), set(), []
    while worklist:
        for node, position in worklist.pop().next_functions:  # type: ignore[union-attr]
            if node is None or node in seen:
                continue
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            elif _is_inside(node, began) or _is_cast_of_weight(node):
                worklist.append(node)
            else:
                edges.add((node, position))
                continue
            seen.add(node)
    return edges, leaves


def _is_cast_of_weight(node: Any) -> bool:
    """Whether a node may be autocast's cached cast of a weight, which the replay makes anew."""
    return is_cast_node(node) and isinstance(getattr(node.next_functions[0][0], "variable", None), torch.nn.Parameter)


class _Reenter(torch.autograd.Function):
    """The node that stands for a region's graph. Its backward replays the region, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, record: tuple[RegionCall, list[int], list[Tensor], list[Tensor]], *sources: Tensor) -> Any:
        ctx.call, ctx.read, ctx.weights, escapes = record
        ctx.shapes = [tensor.shape for tensor in escapes]
        ctx.set_materialize_grads(False)
        return tuple(escapes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        call = ctx.call
        if call is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if torch.is_grad_enabled():
            raise ReplayError(f"{call.region.name} is reentrant, so it has no second derivative. Drop create_graph.")
        if call.record.shards and retains_graph() and is_partial_backward():
            raise ReplayError(
                f"{call.region.name} is reentrant around modules that FSDP shards, so a split backward would count "
                "their gradients twice. Shard the block as one, or use a schedule with a whole backward."
            )
        if not retains_graph():
            ctx.call = None
        found = leave_dynamo(_backward, call, ctx.read, ctx.weights, ctx.shapes, grads)
        return None, None, *found


def _backward(
    _: DynamoContext,
    call: RegionCall,
    read: Sequence[int],
    weights: Sequence[Tensor],
    shapes: Sequence[torch.Size],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    inputs = call.inputs()
    wanted, first = [*(inputs[index] for index in read), *weights], next_sequence_number()
    # No hooks stand between the replay and its saves, so a Function gets back the very leaves that it saved.
    with contextlib.ExitStack() as later:
        with call.rewound(inputs, later) as replay:
            began = next_sequence_number()
            escapes = _escapes(call, [call.run(replay)], began)[1]
            if [tensor.shape for tensor in escapes] != shapes:
                raise call.record.diverged(f"it left tensors of shapes {[x.shape for x in escapes]}, not {shapes}")
            replay.compare_outputs(escapes)
        pairs = [(tensor, grad) for tensor, grad in zip(escapes, grads, strict=True) if grad is not None]
        return _gradients(call.record, pairs, wanted, first)


def _gradients(
    record: ForwardRecord, pairs: Sequence[tuple[Tensor, Tensor]], wanted: Sequence[Tensor], began: int
) -> list[Tensor | None]:
    if not pairs:
        return [None] * len(wanted)
    roots, seeds = zip(*pairs, strict=True)
    if record.shards:
        torch.autograd.backward(roots, seeds)
        return [leaf.grad for leaf in wanted]
    # Leaves that the replay made itself count too, or autograd would skip the nodes that only they need.
    known = set(map(id, wanted))
    others = [leaf for leaf in _boundary(roots, began)[1] if id(leaf) not in known]
    if any(isinstance(leaf, torch.nn.Parameter) for leaf in others):
        raise ReplayError(
            f"{record.region} is reentrant, and its replay uses a parameter that its forward did not, as when a "
            "forward makes its own. Call the model once under torch.no_grad() before training."
        )
    with _hooks_held_back(wanted):
        found = torch.autograd.grad(roots, [*wanted, *others], seeds, allow_unused=True)
    return list(found[: len(wanted)])


@contextlib.contextmanager
def _hooks_held_back(weights: Sequence[Tensor]) -> Iterator[None]:
    """A weight's hooks run when the outer backward delivers its gradient, so they must not run here too."""
    held = [(hooks, dict(hooks)) for weight in weights if (hooks := gradient_hooks(weight))]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, content in held:
            hooks.update(content)
