"""Process groups and their collectives."""

from __future__ import annotations

import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx

from recut.compat.modes import named_arguments, without_dispatch_modes
from recut.compat.nodes import node_argument


def group_name_of_node(node: fx.Node) -> str:
    """The process group that a collective runs on; empty if its schema does not say."""
    group = node_argument(node, "group_name") or node_argument(node, "pg_name")
    if isinstance(group, fx.Node):
        group = getattr(group.meta["val"], "real_obj", group.meta["val"])
    return str(getattr(group, "group_name", group) or "")


def resolve_process_group(name: str) -> dist.ProcessGroup:
    """The group that a functional collective names."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, attr-defined]


def control_device(group: dist.ProcessGroup) -> torch.device:
    """A device on which a group can exchange small messages: the CPU if it can."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group))


def group_timeout(group: dist.ProcessGroup) -> datetime.timedelta:
    """How long a group's collectives wait for a late rank. It is read anew, since a trainer may change it."""
    backend = group._get_backend(torch.device(dist.distributed_c10d._get_object_coll_device(group)))
    try:
        return backend.options._timeout
    except (AttributeError, RuntimeError):  # a backend with no options, such as UCC, was made with its store's timeout
        return group.get_group_store().timeout  # type: ignore[attr-defined, no-any-return]


def gloo_beside(group: dist.ProcessGroup, timeout: datetime.timedelta) -> Any:
    """A gloo backend of a group's ranks. They must all call this, and no other rank need: it is registered nowhere."""
    store = dist.distributed_c10d.PrefixStore("recut", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def gloo_maximum(backend: Any, tensor: Tensor, timeout: datetime.timedelta) -> Any:
    """Starts to reduce a CPU tensor in place, on a backend from `gloo_beside`, and returns the Work."""
    options = dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timeout  # type: ignore[assignment]
    return backend.allreduce([tensor], options)


def group_name_of_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The name of the process group that a running collective was given; empty if its schema does not say."""
    given = named_arguments(op, args, kwargs)
    group = given.get("group_name", given.get("pg_name", given.get("process_group")))
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return str(getattr(group, "group_name", group) or "")


def wait_for_collective(result: Any, on_cpu: bool = False) -> None:
    """Completes a collective, given its Work or its functional result.

    On the CPU, a second wait for a send or a receive would wait for another message.
    """
    if isinstance(result, Tensor):
        torch.ops._c10d_functional.wait_tensor(result)
    elif not is_null_work(result) and not (on_cpu and dist.Work.unbox(result).is_completed()):
        result.wait()


def is_null_work(work: Any) -> bool:
    """Whether an operator's Work is null, as NCCL's is for a synchronous or coalesced call. To use one is a crash."""
    return dist.Work.unbox(work) is None


def completed_work(tensors: list[Tensor]) -> Any:
    """A Work, as an operator returns it, that may be awaited any number of times."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def symmetric_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, group: Any) -> Tensor:
    """A buffer that the group's ranks can address directly. Every rank must call this."""
    from torch.distributed import _symmetric_memory

    with without_dispatch_modes():
        buffer: Tensor = _symmetric_memory.empty(shape, dtype=dtype, device=device)
        _symmetric_memory.rendezvous(buffer, group)
    return buffer


def is_schedule(candidate: object) -> bool:
    """Whether an object is a pipeline schedule. Asking imports nothing."""
    return any(kind.__name__ == "_PipelineSchedule" for kind in type(candidate).__mro__)


def local_stages(schedule: Any) -> list[Any]:
    """This rank's stages."""
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def schedule_actions(schedule: Any) -> list[tuple[int, str]]:
    """Every rank's actions in turn: a stage index, and a letter such as "F", "B", "I" or "W". Empty if not stated."""
    order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order or {}
    actions = (action for of_rank in order.values() for action in of_rank if action is not None)
    parts = (part for action in actions for part in action.sub_actions or [action])
    return [(part.stage_index, _LETTERS.get(part.computation_type.name, "")) for part in parts]


_LETTERS = {"FORWARD": "F", "FULL_BACKWARD": "B", "BACKWARD_INPUT": "I", "BACKWARD_WEIGHT": "W"}


def is_point_to_point(op: Any) -> bool:
    """Whether a collective operator involves two ranks, and not its whole group."""
    return any(word in op.name() for word in ("send", "recv", "p2p"))


def wait_op() -> Any:
    """The operator that waits for a functional collective."""
    return torch.ops._c10d_functional.wait_tensor.default
