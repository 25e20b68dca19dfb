"""FSDP2 with mixed precision and per-block compile: torchrun --nproc-per-node 2 -m examples.stacks.fsdp"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import recut
from benchmarks.model import LanguageModel
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit


def train(prepare: Prepare, shard_first: bool = False) -> History:
    torch.manual_seed(0)
    model, mesh = LanguageModel(SHAPE), init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(model: LanguageModel) -> LanguageModel:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return model

    if shard_first:
        prepare(shard(model))
    else:
        shard(prepare(model))
    return fit(model, lambda index: model(*batch(index, dist.get_rank())).backward())


def set_up(model: LanguageModel) -> LanguageModel:
    for block in recut.apply(model, policy="per_block").blocks:
        block.compile(backend="recut", options={"compiler": "eager"})  # Inductor would round BF16 differently
    return model


if __name__ == "__main__":
    compare(train, set_up)
