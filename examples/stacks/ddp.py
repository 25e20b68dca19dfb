"""DDP with gradient accumulation: torchrun --nproc-per-node 2 -m examples.stacks.ddp"""

import dataclasses

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks.model import LanguageModel
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit


def train(prepare: Prepare) -> History:
    torch.manual_seed(0)
    model = LanguageModel(dataclasses.replace(SHAPE, width=256))
    # Buckets this small make DDP's optimizer split a compiled graph inside each block.
    ddp = DistributedDataParallel(prepare(model), bucket_cap_mb=1, broadcast_buffers=False)

    def step(index: int) -> None:
        with ddp.no_sync():
            ddp(*batch(index, 0, dist.get_rank())).backward()
        ddp(*batch(index, 1, dist.get_rank())).backward()

    return fit(model, step)


if __name__ == "__main__":
    compare(train, lambda model: recut.apply(model, budget="12MiB"))
