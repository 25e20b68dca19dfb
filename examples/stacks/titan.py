"""torchtitan's debug models with expert parallelism: torchrun --nproc-per-node 2 -m examples.stacks.titan [qwen3]

It needs torchtitan 0.3.0. On GPUs, leave its activation checkpointing off and call recut.apply after parallelizing.
"""

import functools
import importlib
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import recut
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit

FLAVORS = {"deepseek_v3": "debugmodel", "qwen3": "debugmodel_moe"}
# That module imports Triton, for a dispatcher that these models do not use.
sys.modules.setdefault("torchtitan.distributed.minimal_async_ep.kernels", mock.MagicMock())


def build(name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The model's first blocks, with its experts split over the ranks, and an optimizer with its balancing hook."""
    from torchtitan.components.optimizer import register_moe_load_balancing_hook
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.utils import set_spmd_backend
    from torchtitan.models.common.attention import ScaledDotProductAttention

    set_spmd_backend("partial_dtensor")
    config = importlib.import_module(f"torchtitan.models.{name}").model_registry(FLAVORS[name]).model
    config.layers = config.layers[: SHAPE.blocks]
    for layer in config.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # FlexAttention has no CPU backward
        if layer.moe is not None:
            layer.moe.load_balance_coeff = 1e-3
    torch.manual_seed(0)
    model, ranks = config.build(), dist.get_world_size()
    model.init_states()
    dims = ParallelDims(dp_replicate=1, dp_shard=ranks, cp=1, tp=1, pp=1, ep=ranks, world_size=ranks)
    for routed in (block.moe.routed_experts for block in model.layers.values() if block.moe_enabled):
        routed.token_dispatcher.wire_meshes(ep_mesh=dims.get_mesh("ep"))
        for key, weight in list(routed.inner_experts.named_parameters()):
            setattr(routed.inner_experts, key, nn.Parameter(weight.detach().chunk(ranks)[dist.get_rank()].clone()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    register_moe_load_balancing_hook(optimizer, [model], dims)
    return model, optimizer


def train(prepare: Prepare, name: str = "deepseek_v3") -> History:
    model, optimizer = build(name)
    call = prepare(model)

    def step(index: int) -> None:
        tokens, targets = (part[:1] for part in batch(index, dist.get_rank()))
        F.cross_entropy(call(tokens).flatten(0, 1), targets.flatten()).backward()

    return fit(model, step, optimizer)


if __name__ == "__main__":
    model_name = [*sys.argv, "deepseek_v3"][1]
    compare(functools.partial(train, name=model_name), lambda model: recut.apply(model, policy="per_block"))
