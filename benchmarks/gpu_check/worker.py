"""The child process of one check. Its first argument is a `Request`, as JSON."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.gpu_check import sizes
from benchmarks.gpu_check.checks import CHECKS, SetUp
from benchmarks.gpu_check.processes import Result, serve, verdict

MACHINE = "machine"  # not a check: it says what the checks will run on


class Request(NamedTuple):
    """What a child is to run."""

    check: str
    is_rig: bool
    free_bytes: int | None  # what the models are sized for; None for the tiny ones

    @property
    def arguments(self) -> list[str]:
        return ["-m", "benchmarks.gpu_check.worker", json.dumps(self)]

    @property
    def sizes(self) -> dict[str, sizes.Size] | None:
        return sizes.TINY if self.free_bytes is None else sizes.for_card(self.free_bytes)

    @property
    def has_values(self) -> bool:
        """The rig can run real sizes only with its kernels skipped."""
        return not self.is_rig or self.free_bytes is None


def describe_machine() -> Result:
    """The versions and the card, or why no check can run."""
    import torch
    import transformers

    versions = {"torch": torch.__version__, "transformers": transformers.__version__, "cuda": torch.version.cuda}
    if not torch.cuda.is_available():
        build = "sees no GPU" if torch.version.cuda or torch.version.hip else "is a build for the CPU, and uses no GPU"
        return verdict([f"PyTorch {torch.__version__} {build}. See docs/contributing.md for a simulated one."])
    import triton

    card, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    problems = [f"{card} has no BF16, which came with compute capability 8.0"] if capability < (8, 0) else []
    found = {"card": card, "capability": capability, "free_bytes": free_bytes, "total_bytes": total_bytes}
    return {**found, **versions, "triton": triton.__version__} | verdict(problems)


@functools.cache
def _rows_of(request: Request) -> Callable[[str], Result]:
    if request.is_rig:  # before any import that asks PyTorch for a GPU
        from tests import rig

        if rig.has_gpu():
            raise RuntimeError("this machine has a GPU, so the rig cannot be installed. Leave out --rig.")
        rig.install()
    if request.check == MACHINE:
        return lambda _: describe_machine()
    check = CHECKS[request.check]
    if check.model is None:
        return _replay_rows(not request.is_rig)
    from benchmarks.gpu_check.training import Job

    job = Job(request.sizes[check.model], check.compiled, request.has_values, is_gpu=not request.is_rig)

    def run(name: str) -> Result:
        with contextlib.nullcontext() if request.has_values else rig.without_arithmetic():
            return job.run(SetUp(name))

    return run


def _replay_rows(is_gpu: bool) -> Callable[[str], Result]:
    import torch

    from benchmarks.gpu_check import replays

    rows = {
        "atomic adds, FP32": functools.partial(replays.atomic_adds, torch.float32, is_gpu),
        "atomic adds, BF16": functools.partial(replays.atomic_adds, torch.bfloat16, is_gpu),
        "a changed global": replays.changed_global,
        "no dropout": functools.partial(replays.cuda_graph, 0.0, is_gpu),
        "dropout": functools.partial(replays.cuda_graph, 0.1, is_gpu),
        "dropout, captured blocks": functools.partial(replays.cuda_graph, 0.1, is_gpu, capture=True),
    }
    return lambda name: rows[name]()


if __name__ == "__main__":
    serve(lambda name: _rows_of(Request(*json.loads(sys.argv[1])))(name))
