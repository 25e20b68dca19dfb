"""Expert parallelism for transformers' stacked experts, as an exchange that can be captured."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recut.compat.faking import all_to_all, all_to_all_with_gradient
from recut.errors import OptionError
from recut.integrations import transformers_models


def split_experts(model: nn.Module, ep: int) -> None:
    """Leaves each layer one part in `ep` of its experts. Their weights are new, and are not initialised."""
    layers: list[Any] = [
        module for module in transformers_models.stacked_experts(model) if hasattr(module, "num_experts")
    ]
    if not layers:
        raise OptionError(f"--ep does not apply: {type(model).__name__} has no stacked experts. Drop it.")
    for experts in layers:
        if experts.num_experts % ep:
            raise OptionError(f"--ep {ep} does not divide the model's {experts.num_experts} experts.")
        experts.num_experts //= ep
        for name, weight in list(experts.named_parameters(recurse=False)):
            setattr(experts, name, nn.Parameter(weight.new_empty(experts.num_experts, *weight.shape[1:])))
        experts.__class__ = _exchanging(experts.__class__)


def is_split(module: nn.Module) -> bool:
    """Whether a module holds only one GPU's experts."""
    return isinstance(module, _Exchanging)


@functools.cache
def _exchanging(kind: type[nn.Module]) -> type[nn.Module]:
    return type(kind.__name__, (_Exchanging, kind), {})


class _Exchanging(nn.Module):
    """Sends each token's row to the rank of each expert that it chose, and fetches the results.

    A rank receives about as many rows as it sends, so two ranks in the default group stand for any number.
    """

    num_experts: int

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        group: Any = dist.group.WORLD
        ranks, chosen = dist.get_world_size(), choices.flatten()
        order = chosen.argsort()
        counts = chosen.new_zeros(ranks * self.num_experts).scatter_add(0, chosen, torch.ones_like(chosen))
        arriving = all_to_all(counts, None, None, group)
        sent, received = counts.view(ranks, -1).sum(1).tolist(), arriving.view(ranks, -1).sum(1).tolist()
        rows = all_to_all_with_gradient(hidden[order // choices.shape[1]], received, sent, group)
        own = torch.arange(self.num_experts, device=rows.device).repeat(ranks)
        own = own.repeat_interleave(arriving, output_size=rows.shape[0])[:, None]
        rows = super().forward(rows, own, torch.ones_like(own, dtype=rows.dtype))
        rows = all_to_all_with_gradient(rows, sent, received, group)[order.argsort()]
        return (rows.view(*weights.shape, -1) * weights[..., None].to(rows.dtype)).sum(1)
