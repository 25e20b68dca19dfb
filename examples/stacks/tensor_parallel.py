"""DTensor tensor parallelism: torchrun --nproc-per-node 2 -m examples.stacks.tensor_parallel"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.model import MLP, LanguageModel
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit


def train(prepare: Prepare) -> History:
    torch.manual_seed(0)
    model, mesh = LanguageModel(SHAPE), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in model.modules():
        if isinstance(module, MLP):
            parallelize_module(module, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    call = prepare(model)
    return fit(model, lambda index: call(*batch(index)).backward())


if __name__ == "__main__":
    compare(train, lambda model: torch.compile(model, backend="recut", options={"budget": "min"}, fullgraph=True))
