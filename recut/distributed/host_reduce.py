"""Reduces a few integers across a group's ranks, from host to host.

Through NCCL, each step would wait for the GPU to read them, and could not be captured as a CUDA graph. So a group with
no CPU backend gets a gloo backend beside it, the first time that its ranks meet.
"""

from __future__ import annotations

import array
import contextlib
import datetime
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from recut.compat.distributed import control_device, gloo_beside, gloo_maximum, group_timeout
from recut.compat.modes import without_dispatch_modes
from recut.compat.tensors import host_bytes, is_capturing
from recut.errors import RankError

_CONNECT_TIMEOUT = datetime.timedelta(minutes=2)  # the ranks have just met, so none is still compiling
_ADVICE = "Set GLOO_SOCKET_IFNAME to a network interface on which the ranks can reach each other."
# Each group's gloo backend; or, if some rank could not connect, the device that its messages go through.
_BACKENDS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def on_accelerator(devices: Iterable[torch.device]) -> contextlib.AbstractContextManager[object]:
    """Makes the first accelerator among a rank's `devices` the current one, for as long as the ranks meet.

    A message that goes through NCCL is made on the current device, which is GPU 0 on every rank of a job that never
    calls `set_device`.
    """
    index = next((device.index for device in devices if device.type not in ("cpu", "meta")), None)
    return contextlib.nullcontext() if index is None else torch.accelerator.device_index(index)


def all_reduce_max(group: dist.ProcessGroup, numbers: list[int], wait: bool = True) -> list[int]:
    """The elementwise maximum of every rank's numbers. Unless it is to `wait`, a rank only gives its own.

    A group's first call must be made under `on_accelerator`.
    """
    if not numbers or group.size() == 1:
        return numbers
    with without_dispatch_modes():
        shared = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if control_device(group).type == "cpu":
            work = dist.all_reduce(shared, dist.ReduceOp.MAX, group, async_op=True)
        else:
            if group not in _BACKENDS:
                _BACKENDS[group] = _connect(group)
            if isinstance(_BACKENDS[group], torch.device):
                return _through_device(group, numbers, _BACKENDS[group])
            work = gloo_maximum(_BACKENDS[group], shared, group_timeout(group))
        if not wait:
            return numbers
        work.wait()
    return list(array.array("q", host_bytes(shared)))


def _connect(group: dist.ProcessGroup) -> Any:
    """A gloo backend on every rank, or a device on every rank."""
    device = _current_device(group)
    _through_device(group, [0], device)
    backend, cause = None, "another rank could not connect"
    try:
        backend = gloo_beside(group, _CONNECT_TIMEOUT)
        gloo_maximum(backend, torch.zeros(1, device="cpu"), _CONNECT_TIMEOUT).wait()  # it may connect lazily
    except (RuntimeError, AttributeError) as error:  # the second, if PyTorch was built without gloo
        backend, cause = None, str(error)
    if _through_device(group, [int(backend is None)], device) == [0]:
        return backend
    message = f"recut could not connect the ranks over gloo ({cause}), so each step will wait for the GPU. {_ADVICE}"
    warnings.warn(message, stacklevel=2)
    return device


def _current_device(group: dist.ProcessGroup) -> torch.device:
    return group.bound_device_id or torch.empty(0, device=control_device(group)).device


def _through_device(group: dist.ProcessGroup, numbers: list[int], device: torch.device) -> list[int]:
    if is_capturing(device):
        raise RankError(
            "the ranks must compare their plans, and during the capture of a CUDA graph they can do so only over gloo. "
            f"Run one step before the capture. {_ADVICE}"
        )
    tensor = torch.tensor(numbers, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()
