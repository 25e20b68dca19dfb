"""Expert parallelism inside data parallelism: torchrun --nproc-per-node 4 -m examples.stacks.expert_parallel"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import recut
from benchmarks.model import Experts, LanguageModel
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit


def train(prepare: Prepare, sharded: bool = True) -> History:
    """A pair of ranks holds the experts between them. With `sharded`, FSDP2 averages; otherwise, all-reduces do."""
    everyone = init_device_mesh("cpu", (dist.get_world_size(),))
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("replicas", "experts"))
    torch.manual_seed(0)
    model = LanguageModel(SHAPE, mesh.get_group("experts"))
    call = prepare(model)
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    for module in (*experts, *model.blocks, model) if sharded else ():
        fully_shard(module, mesh=mesh["replicas"] if module in experts else everyone)

    def step(index: int) -> None:
        call(*batch(index, dist.get_rank())).backward()
        for name, weight in () if sharded else model.named_parameters():
            dist.all_reduce(weight.grad, group=mesh.get_group("replicas") if ".experts." in name else None)
            weight.grad /= dist.get_world_size()

    return fit(model, step)


if __name__ == "__main__":
    compare(train, lambda model: recut.apply(model, policy=["attention", "moe_expert"]))
