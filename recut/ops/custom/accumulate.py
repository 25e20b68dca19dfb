"""The operator with which a compiled backward adds a weight's gradient to its `.grad`, and returns none for it.

Autograd still runs the weight's accumulator afterwards, with nothing to add, and so DDP's and FSDP's hooks find the
gradient in place. Whatever expects the gradient itself to pass through autograd is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recut.compat.autograd import accumulation_hooks, gradient_hooks, is_partial_backward, running_node
from recut.errors import OptionError

ACCUMULATE = "recut::accumulate"
_KEY = "recut_weights"


@torch.library.custom_op(ACCUMULATE, mutates_args=["gradient"], tags=[torch.Tag.cudagraph_unsafe])
def _accumulate(gradient: Tensor, position: int) -> None:
    """`position` is the weight's among the graph's inputs. The declared write keeps the call alive."""
    weight = running_node().metadata[_KEY][position]
    if weight.grad is None:  # a copy, since compiled code may use the buffer again
        weight.grad = torch.empty_like(weight).copy_(gradient)
    else:
        weight.grad.add_(gradient)


def give_weights(node: Any, weights: Mapping[int, Tensor]) -> None:
    """Tells a compiled graph's autograd node which tensors its forward was given as weights."""
    node.metadata[_KEY] = weights
    node.register_prehook(functools.partial(_refuse_unless_plain, weights))


def _refuse_unless_plain(weights: Mapping[int, Tensor], gradients: object) -> None:
    if is_partial_backward():
        raise OptionError(
            "accumulate=True adds weight gradients to .grad, so it cannot serve torch.autograd.grad, "
            "backward(inputs=...) or a split backward. Call backward() plainly, or drop accumulate."
        )
    for weight in weights.values():
        if gradient_hooks(weight) or accumulation_hooks(weight):
            kind = "register_hook" if gradient_hooks(weight) else "register_post_accumulate_grad_hook"
            raise OptionError(
                f"accumulate=True adds weight gradients to .grad itself, so the hook that {kind} put on a weight of "
                f"shape {tuple(weight.shape)} would not see its gradient. Remove the hook, or drop accumulate."
            )
