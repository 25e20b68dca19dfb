"""The operators with which a graph offloads a save.

`recut::offload` starts a copy to the host, and returns a *ticket*: a CPU tensor with the save's shape and no elements
of its own, which keeps the copy alive. `recut::reload` starts the copy back. After each, `recut::wait_copy` must come
before the device tensor is read, written or freed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from recut.compat.tensors import storage_key
from recut.errors import PoolError
from recut.ops.host.copies import HostCopy

OFFLOAD, RELOAD, WAIT_COPY = "recut::offload", "recut::reload", "recut::wait_copy"
_COPIES: dict[int, HostCopy] = {}  # by the storage of its ticket


def _new_ticket(tensor: Tensor, limit_bytes: int) -> Tensor:
    return torch.empty_strided(tensor.shape, [0] * tensor.dim(), dtype=torch.uint8, device="cpu")


def _new_tensor(ticket: Tensor, dtype: torch.dtype, device: torch.device, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(ticket.shape, list(order), dtype=dtype, device=device)


def _copy_of(ticket: Tensor) -> HostCopy:
    if (copy := _COPIES.get(storage_key(ticket))) is None:
        raise PoolError("a saved-tensor hook has replaced an offloaded save. Drop that hook, or drop offload.")
    return copy


@torch.library.custom_op(OFFLOAD, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _offload(tensor: Tensor, limit_bytes: int) -> Tensor:
    ticket = _new_ticket(tensor, limit_bytes)
    _COPIES[key := storage_key(ticket)] = HostCopy(tensor, limit_bytes)
    weakref.finalize(ticket.untyped_storage(), _COPIES.pop, key).atexit = False
    return ticket


@torch.library.custom_op(RELOAD, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _reload(ticket: Tensor, dtype: torch.dtype, device: torch.device, order: Sequence[int]) -> Tensor:
    _copy_of(ticket).fetch_into(tensor := _new_tensor(ticket, dtype, device, order))
    return tensor


@torch.library.custom_op(WAIT_COPY, mutates_args=["tensor"], tags=[torch.Tag.cudagraph_unsafe])
def _wait_copy(tensor: Tensor, ticket: Tensor) -> None:
    """The declared write keeps the call alive, and keeps every reader of a reloaded tensor after it."""
    _copy_of(ticket).wait()


_offload.register_fake(_new_ticket)
_reload.register_fake(_new_tensor)
