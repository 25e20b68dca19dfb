"""The divergence check: notices a replay that computes something other than its forward did.

A global or an iterator cannot be rewound. If one has changed, the replay may save tensors of the right shapes and the
wrong values, so only its operators and their constants give it away.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from recut.compat.dynamo import traced_frame
from recut.compat.meta import EXAMPLE_VALUE
from recut.passes.marks import call_nodes

OpSignature = tuple[Any, list[Any]]  # an operator, and the Python numbers that it was given
_NUMBERS = frozenset({int, float})
# A number that Python computed from a tensor's values may differ in its last bits, as those values may.
_RELATIVE, _ABSOLUTE = 1e-4, 1e-5


def numbers_in(arguments: Iterable[Any]) -> list[Any]:
    """The arguments that are Python numbers."""
    return [value for value in arguments if type(value) in _NUMBERS]


def same_op(one: OpSignature, other: OpSignature) -> bool:
    """Whether two calls compute the same thing."""
    return one == other or (one[0] == other[0] and len(one[1]) == len(other[1]) and all(map(_close, one[1], other[1])))


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE) or (math.isnan(one) and math.isnan(other))


def show_op(signature: OpSignature | None) -> str:
    """A call, for a message."""
    if signature is None:
        return "nothing more"
    op, numbers = signature
    return f"{op} with {', '.join(map(str, numbers))}" if numbers else str(op)


@dataclass(frozen=True, eq=False)
class GraphSignature:
    """A Dynamo graph's differentiable ops, and the code in which it began. One graph is one object.

    It leaves out integers, which another graph of the same work may hold as symbols.
    """

    code: Any
    ops: tuple[OpSignature, ...]

    def difference(self, other: GraphSignature) -> tuple[OpSignature | None, OpSignature | None] | None:
        """The first ops at which two graphs disagree, if they do."""
        pairs = itertools.zip_longest(self.ops, other.ops)
        return next((pair for pair in pairs if None in pair or not same_op(*pair)), None)


def graph_signature(graph: fx.GraphModule) -> GraphSignature:
    """The signature of the graph that Dynamo is compiling."""
    ops = []
    for node in call_nodes(graph.graph):
        value = node.meta.get(EXAMPLE_VALUE)
        if isinstance(value, torch.Tensor) and value.requires_grad:
            constants = [it for it in (*node.args, *node.kwargs.values()) if type(it) is float]
            ops.append((getattr(node.target, "__name__", node.target), constants))
    traced = traced_frame()
    return GraphSignature(traced and traced[0], tuple(ops))
