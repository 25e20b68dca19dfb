"""The differentiable work of a pass, by which a replay is seen to compute something other than its forward did.

A global or an iterator cannot be rewound. If one has changed, the replay may save tensors of the right shapes and
the wrong values, so only its operators and their constants give it away.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from recut import compat

Step = tuple[Any, list[Any]]  # an operator, and the Python numbers that it was given
# A number that Python computed from a tensor's values may differ in its last bits, as they may.
_RELATIVE, _ABSOLUTE = 1e-4, 1e-5


def numbers_in(arguments: Iterable[Any]) -> list[Any]:
    """The arguments that are Python numbers."""
    return [value for value in arguments if type(value) in (int, float)]


def agree(one: Step, other: Step) -> bool:
    """Whether two steps compute the same thing."""
    return one == other or (one[0] == other[0] and len(one[1]) == len(other[1]) and all(map(_close, one[1], other[1])))


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE) or (math.isnan(one) and math.isnan(other))


def show(step: Step | None) -> str:
    """A step, for a message."""
    if step is None:
        return "nothing more"
    return f"{step[0]} with {', '.join(map(str, step[1]))}" if step[1] else str(step[0])


@dataclass(frozen=True, eq=False)
class Outline:
    """A Dynamo graph's steps, and the code in which it began. One graph is one object.

    It leaves out integers, which another graph of the same work may hold as symbols.
    """

    code: Any
    steps: tuple[Step, ...]

    def difference(self, other: Outline) -> tuple[Step | None, Step | None] | None:
        """The first steps at which two graphs disagree, if they do."""
        pairs = itertools.zip_longest(self.steps, other.steps)
        return next((pair for pair in pairs if None in pair or not agree(*pair)), None)


def outline(graph: fx.GraphModule) -> Outline:
    """For the graph that Dynamo is compiling."""
    steps = []
    for node in graph.graph.nodes:
        value = node.meta.get("example_value")
        if node.op.startswith("call_") and isinstance(value, torch.Tensor) and value.requires_grad:
            constants = [it for it in (*node.args, *node.kwargs.values()) if type(it) is float]
            steps.append((getattr(node.target, "__name__", node.target), constants))
    traced = compat.traced_frame()
    return Outline(traced and traced[0], tuple(steps))
