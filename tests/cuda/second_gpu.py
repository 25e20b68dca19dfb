"""One rank of a job that keeps its model on GPU 1 and never calls `set_device`. It needs a process with two GPUs.

For each way in which recut's ranks meet, it prints how many allocations were made on GPU 0.
"""

import json
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.testing._internal.distributed.fake_pg import FakeProcessGroup

import recut
from recut.distributed import host_reduce
from tests import rig
from tests.support import Residual, Stack, compiled

DEVICE = torch.device("cuda", 1)


class Reducing(Residual):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x):
        return super().forward(x * collectives.all_reduce(x.detach().mean(), "sum", self.group))


class Root(torch.nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone


def train(set_up):
    group = dist.new_group()
    call = set_up(Stack(lambda: Reducing(group), count=2).to(DEVICE))
    for _ in range(2):
        call(torch.ones(4, 16, device=DEVICE)).backward()


def pipeline():
    def all_gather_object(reports, report, group):  # the fake backend would deliver no report of the other rank
        reports[:] = [report] * len(reports)
        torch.empty(1, device=dist.distributed_c10d._get_object_coll_device(group))

    stage = PipelineStage(Stack(Residual).to(DEVICE), 0, 2, DEVICE)
    with mock.patch.object(dist, "all_gather_object", all_gather_object):
        recut.apply(ScheduleGPipe(stage, 2), policy="per_block")


WAYS = {
    "wrappers": lambda: train(lambda model: recut.apply(model, budget="1GiB", capture=False)),
    "backbone": lambda: train(lambda model: recut.apply(Root(model), budget="1GiB").backbone),
    "offload": lambda: train(lambda model: recut.apply(model, budget="min", offload="16MiB")),
    "one graph": lambda: train(lambda model: compiled(model, {"budget": "1GiB"})),
    "pipeline": pipeline,
}


def allocations(index):
    return torch.cuda.memory_stats(index).get("allocation.all.allocated", 0)


def main():
    rig.install()
    # Like NCCL, this backend serves only GPUs. There is no other rank, so gloo cannot connect.
    dist.Backend.register_backend(
        "gpu_only", lambda store, rank, size, timeout: FakeProcessGroup._create_internal(rank, size), devices=["cuda"]
    )
    dist.init_process_group("cuda:gpu_only", store=dist.HashStore(), rank=0, world_size=2)
    warnings.filterwarnings("ignore", "recut could not connect")
    counts = {}
    with mock.patch.object(host_reduce, "gloo_beside", side_effect=RuntimeError("no other rank")):
        for name, way in WAYS.items():
            before = allocations(0)
            way()
            counts[name] = allocations(0) - before
    print(json.dumps({"allocations": counts, "groups met": len(host_reduce._BACKENDS)}))


if __name__ == "__main__":
    main()
