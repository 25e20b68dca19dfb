"""What the memory of a model's call depends on, by which a budget finds the plan for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import tree_leaves
from recut.options import Options
from recut.runtime.forward_call import ForwardCall
from recut.runtime.recording.largest import largest_shapes
from recut.runtime.replay.region_call import reachable_tensors

_Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class InputSignature:
    """A call's inputs and settings. A plan applies to a call of equal `form`, whose `shapes` are no larger."""

    form: tuple[Any, ...]
    shapes: _Shapes
    largest: _Shapes  # the same, with the lengths of the `largest` option
    scale: float  # how many times as many tokens that is

    def growth(self, other: InputSignature) -> float:
        """How many times its memory another call may take: 1 if that is no larger, and infinite if it is unlike.

        No tensor is taken to grow faster than the square of the tokens, as attention's scores do.
        """
        if self.form != other.form:
            return math.inf
        pairs = (zip(new, own, strict=True) for new, own in zip(other.shapes, self.largest, strict=True))
        return max((math.prod(max(1, new / max(1, own)) for new, own in sizes) for sizes in pairs), default=1) ** 2


def describe_inputs(forward: ForwardCall, weights: Iterable[Tensor], options: Options) -> InputSignature:
    """The signature of a call that is about to run."""
    tensors = reachable_tensors([forward.inputs])
    switches = [leaf for leaf in tree_leaves(forward.inputs) if isinstance(leaf, bool | None)]
    trained = [(weight.requires_grad, weight.dtype) for weight in weights]
    autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    layouts = [(tensor.dim(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
    form = (
        layouts,
        switches,
        trained,
        autocast,
        forward.module.training,
        id(forward.dynamo.callback),
        id(forward.module),
    )
    largest, scale = largest_shapes(tensors, options.largest)
    return InputSignature(form, tuple(tuple(tensor.shape) for tensor in tensors), tuple(map(tuple, largest)), scale)
