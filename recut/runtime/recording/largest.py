"""The `largest` option for a recorded step, which has no symbols: an estimate of that step with more tokens.

Memory is taken to grow in proportion to the tokens. Where it grows faster, as an attention mask does, a later forward
is seen to outgrow its plan, and is recorded again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from recut.ir.axes import AXES
from recut.ir.graph import Graph, Owner
from recut.ir.sizes import Size


def largest_shapes(tensors: Sequence[Tensor], largest: Iterable[tuple[str, int]]) -> tuple[list[list[int]], float]:
    """The shapes of a call's inputs at the largest lengths, and how many times as many tokens that is.

    The first input with two dimensions or more has the batch and the sequence length.
    """
    shapes, scale = [list(tensor.shape) for tensor in tensors], 1.0
    lengths = next((tensor.shape for tensor in tensors if tensor.dim() > 1), None)
    if lengths is None:
        return shapes, scale
    for axis, length in largest:
        at = AXES[axis]
        if length > (own := lengths[at]) > 0:
            scale *= length / own
            for shape in shapes:
                if len(shape) > at and shape[at] == own:
                    shape[at] = length
    return shapes, scale


def with_more_tokens(graph: Graph, scale: float, gradients: Collection[int]) -> Graph:
    """A step with `scale` times the tokens. All grows but `gradients`, and what is computed from weights alone."""
    given = (at for at, value in enumerate(graph.values) if value.owner is Owner.INPUT and value.shape)
    from_weights = graph.downstream(graph.weights()) - graph.downstream(given)
    made = {value for op in graph.ops if op.inputs and from_weights.issuperset(op.inputs) for value in op.outputs}
    fixed = made.union(gradients)

    def grown(size: Size) -> Size:
        return math.ceil(size * scale) if isinstance(size, int) else f"({size})*{math.ceil(1024 * scale)}/1024"

    values = (
        dataclasses.replace(value, bytes=grown(value.bytes)) if value.owner is Owner.STEP and at not in fixed else value
        for at, value in enumerate(graph.values)
    )
    ops = (dataclasses.replace(op, flops=grown(op.flops), scratch_bytes=grown(op.scratch_bytes)) for op in graph.ops)
    return dataclasses.replace(graph, values=tuple(values), ops=tuple(ops))
