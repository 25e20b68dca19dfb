"""The copies that recut adds to a graph, as operators."""

from __future__ import annotations

import torch
from torch import Tensor

from recut.ops.facts import COPY, ROUTE


@torch.library.custom_op(ROUTE, mutates_args=())
def _route(decision: Tensor) -> Tensor:
    """A copy that no compiler sees through. A wrapper records it in forward, and gives that copy to a replay."""
    return decision.clone()


@torch.library.custom_op(COPY, mutates_args=())
def _copy(borrowed: Tensor) -> Tensor:
    """A copy that no compiler removes."""
    return borrowed.clone()


@torch.library.custom_op("recut::overwrite", mutates_args=())
def _overwrite(result: Tensor, old: Tensor) -> Tensor:
    """A pointwise result that Inductor may store over `old`, a dying tensor that it derives from."""
    return result.clone()


_route.register_fake(torch.empty_like)
_copy.register_fake(torch.empty_like)
_overwrite.register_fake(lambda result, old: torch.empty_like(result))
