"""Process groups and their collectives."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx

from recut.compat.modes import named_arguments, unwatched
from recut.compat.nodes import argument


def group_name(node: fx.Node) -> str:
    """The process group that a collective runs on; empty if its schema does not say."""
    group = argument(node, "group_name") or argument(node, "pg_name")
    if isinstance(group, fx.Node):
        group = getattr(group.meta["val"], "real_obj", group.meta["val"])
    return str(getattr(group, "group_name", group) or "")


def process_group(name: str) -> dist.ProcessGroup:
    """The group that a functional collective names."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, attr-defined]


def control_device(group: dist.ProcessGroup) -> torch.device:
    """A device on which a group can exchange small messages: the CPU if it can."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group))


def group_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The name of the process group that a running collective was given; empty if its schema does not say."""
    given = named_arguments(op, args, kwargs)
    group = given.get("group_name", given.get("pg_name", given.get("process_group")))
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return str(getattr(group, "group_name", group) or "")


def wait_for(result: Any) -> None:
    """Completes a collective, given its Work or its functional result."""
    if isinstance(result, Tensor):
        torch.ops._c10d_functional.wait_tensor(result)
    else:
        result.wait()


def symmetric_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, group: Any) -> Tensor:
    """A buffer that the group's ranks can address directly. Every rank must call this."""
    from torch.distributed import _symmetric_memory

    with unwatched():
        buffer: Tensor = _symmetric_memory.empty(shape, dtype=dtype, device=device)
        _symmetric_memory.rendezvous(buffer, group)
    return buffer
