"""Chooses the device that a command works on, and joins the ranks that torchrun started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from recut.errors import OptionError


@contextlib.contextmanager
def joined(name: str | None) -> Iterator[tuple[str, int]]:
    """This rank's device, and how many ranks there are."""
    device = _present(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        yield str(device), 1
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield str(device), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _present(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = {"cpu": torch.device("cpu")}
    if accelerator is not None:
        count = torch.accelerator.device_count()
        devices[accelerator.type] = torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", "0")) % count)
        devices |= {f"{accelerator.type}:{index}": torch.device(accelerator.type, index) for index in range(count)}
    name = name or (accelerator.type if accelerator else "cpu")
    if name not in devices:
        raise OptionError(f"this machine has no device {name!r} to measure. Choose from: {', '.join(devices)}.")
    return devices[name]
