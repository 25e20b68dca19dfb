"""Process groups."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import fx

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
