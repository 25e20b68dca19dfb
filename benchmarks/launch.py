"""Starts local ranks with the allocator meter loaded."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parent.parent


def rank_environment(folder: Path) -> dict[str, str]:
    """Builds the CPU meter in `folder`, and returns the variables that a rank needs. It takes cc and glibc."""
    library = folder / "meter.so"
    source = Path(__file__).with_name("meter.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "KINETO_LOG_LEVEL": "99"}


def is_rank() -> bool:
    """Whether this process was started as a rank."""
    return "LOCAL_RANK" in os.environ


def launch(module: str, arguments: Sequence[str], ranks: int) -> None:
    """Runs `python -m module` on each rank, over loopback, and exits if one fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = [*torchrun, f"--nproc-per-node={ranks}", "-m", module, *arguments]
        if status := subprocess.run(command, env=os.environ | rank_environment(Path(folder)), cwd=ROOT).returncode:
            raise SystemExit(status)


def join(device: str = "cpu") -> dist.ProcessGroup | None:
    """Joins the ranks. Returns the group for expert parallelism, or None on one rank."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    torch._dynamo.config.recompile_limit = 64  # every variant compiles the same forward
    return dist.group.WORLD if dist.get_world_size() > 1 else None
