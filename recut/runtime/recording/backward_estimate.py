"""Estimates the gradients and temporaries of a backward that has not run yet, from its autograd graph."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from recut.compat.autograd import gradient_bytes, sequence_number

# How many temporaries a derivative makes, each as large as its largest operand. Two covers PyTorch's composite
# formulas, such as pow's; these are single kernels, and a matmul may first copy a strided gradient.
_TEMPORARIES = 2
_FEWER = dict.fromkeys(("Mm", "Addmm", "Bmm", "Softmax"), 1) | dict.fromkeys(
    ("LogSoftmax", "NllLoss", "Embedding", "ToCopy", "View", "UnsafeView", "T", "Transpose", "Permute", "Add"), 0
)


@dataclass(frozen=True)
class BackwardNode:
    """One node of backward: the gradient bytes that are live before it, and what it allocates on top."""

    sequence: int
    live_bytes: int
    working_bytes: int


def estimate_backward(
    roots: Iterable[Tensor], began: int, working: Callable[[Any, int, int], int], kept: Callable[[Tensor], float]
) -> Iterator[BackwardNode]:
    """Backward from `roots` to the node numbered `began`, in autograd's order, and then its end.

    `working(node, temporaries, operand)` gives a node's scratch bytes.
    `kept` gives the share of a leaf's gradient that stays.
    """
    pending: dict[Any, dict[int, int]] = {}
    order: list[tuple[int, int, Any]] = []
    live = 0

    def deliver(node: Any, position: int) -> int:
        """Returns the bytes of a sum, if a gradient was there already."""
        nonlocal live
        is_leaf = hasattr(node, "variable")
        if node not in pending and not is_leaf and sequence_number(node) >= began:
            heapq.heappush(order, (-sequence_number(node), id(node), node))
        received, size = pending.setdefault(node, {}), gradient_bytes(node, position)
        if position in received:
            return size
        received[position] = int(size * kept(node.variable)) if is_leaf else size
        live += received[position]
        return 0

    for root in roots:
        if root.grad_fn is not None:
            deliver(root.grad_fn, root.output_nr)
    while order:
        node = heapq.heappop(order)[2]
        edges = [(following, position) for following, position in node.next_functions if following is not None]
        made, before = [gradient_bytes(*edge) for edge in edges], live
        sums = [deliver(*edge) for edge in edges]
        temporaries = _FEWER.get(node.name().partition("Backward")[0], _TEMPORARIES)
        operand = max([*pending[node].values(), *(made if temporaries == _TEMPORARIES else ())])
        yield BackwardNode(sequence_number(node), before, sum(made) + max([working(node, temporaries, operand), *sums]))
        live -= sum(pending[node].values())
    yield BackwardNode(began - 1, live, 0)
