"""Uncompiled execution: dispatch modes, storages, version counters and the autograd engine."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from recut.compat.frames import never_compiled

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN = (Tensor, nn.Parameter)


class Watcher(TorchDispatchMode):
    """A mode that sees each operator on plain, real tensors. Compiled code stays compiled, and shows its calls out."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does so at no cost per call

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(_FAKE) is not None:
            return func(*args, **(kwargs or {}))
        if types and any(kind not in _PLAIN for kind in types):
            return NotImplemented  # a subclass, such as DTensor, first lowers the call to its local tensors
        return self.handle(func, args, kwargs or {})

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def local_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain, dense tensors that hold a tensor's data."""
    if type(tensor) not in _PLAIN and is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [local for part in parts if isinstance(part, Tensor) for local in local_tensors(part)]
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
    return [tensor] if is_plain and storage_key(tensor) else []


def storage_key(tensor: Tensor) -> int:
    """Names a tensor's storage for as long as that lives; 0 if it has none."""
    try:
        return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]
    except (RuntimeError, ValueError):
        return 0


def storage_users(tensor: Tensor) -> int:
    """How many references keep a tensor's storage alive."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    """How often a tensor has been written in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version counter, and none of its memory."""
    if tensor.is_inference():  # which has none
        return torch.empty(0)
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def set_version(tensor: Tensor, count: int) -> None:
    """Sets the counter by which autograd detects writes."""
    if version(tensor) != count:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def unwatched() -> Any:
    """A context in which plain tensors' operators reach no mode."""
    return torch._C._DisableTorchDispatch()


def schema(op: Any) -> Any:
    """An operator's signature."""
    return op._schema


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with the defaults of those that it leaves out."""
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def is_being_traced(tensor: Tensor) -> bool:
    """Whether a tensor only stands for one, as while an uncompiled `torch.cond` works out its branches."""
    return type(tensor) not in _PLAIN and is_fake(tensor)


def next_sequence() -> int:
    """The number that this thread's next autograd node gets."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence(node: Any) -> int:
    """An autograd node's number. Backward runs the highest first."""
    return int(node._sequence_nr())


def gradient_bytes(node: Any, position: int) -> int:
    """The size of one gradient that an autograd node receives."""
    meta = node._input_metadata[position]
    return 0 if meta.is_nested_tensor else int(torch.Size(meta.shape).numel() * meta.dtype.itemsize)


def saves_of(node: Any) -> list[tuple[Tensor, Any]]:
    """The tensors that an autograd node holds itself, and not through hooks, each with a handle to set hooks on."""
    kind: type = type(node)
    try:
        found = [getattr(node, name) for name in _save_names(kind)]
    except RuntimeError:  # backward has freed them
        return []
    handles = (
        handle for some in found for handle in (some if isinstance(some, tuple) else [some]) if handle is not None
    )
    return [(it.data, it) for it in handles if it.unpack_hook is None and isinstance(it.data, Tensor)]


def named_saves(node: Any) -> list[tuple[str, Tensor, Any]]:
    """`saves_of`, each by its name and with its history. A save that was overwritten raises, as backward would."""
    kind: type = type(node)
    found = []
    for raw in _save_names(kind):
        name, handles = raw.removeprefix("_raw_saved_"), getattr(node, raw)
        several = isinstance(handles, tuple)
        if all(handle.unpack_hook is None for handle in (handles if several else [handles]) if handle is not None):
            saved = node.saved_tensors if hasattr(node, "saved_tensors") else getattr(node, f"_saved_{name}")
            pairs = zip(saved, handles, strict=True) if several else [(saved, handles)]
            found += [(name, tensor, handle) for tensor, handle in pairs if tensor is not None]
    return found


@functools.lru_cache(maxsize=4096)
def _save_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def nodes_since(roots: Iterable[Tensor], began: int) -> list[Any]:
    """The autograd nodes behind some tensors that this thread has made since the one numbered `began`."""
    now, found = next_sequence(), dict[Any, None]()
    todo: list[Any] = [root.grad_fn for root in roots]
    while todo:
        if (node := todo.pop()) is not None and node not in found and began <= sequence(node) < now:
            found[node] = None
            todo += [following for following, _ in node.next_functions]
    return list(found)


def keeps_graph() -> bool:
    """Whether the running backward was asked to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_partial_backward() -> bool:
    """Whether the running backward was asked for certain gradients only, as by `autograd.grad`."""
    return not torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pack and unpack hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The hooks on a tensor's gradient, in the dict that autograd reads."""
    return tensor._backward_hooks or {}


def wait_for(result: Any) -> None:
    """Completes a collective, given its Work or its functional result."""
    if isinstance(result, Tensor):
        torch.ops._c10d_functional.wait_tensor(result)
    else:
        result.wait()


# What nn.Module keeps in every instance. Only those in MODULE_STATE bear on what forward computes.
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
MODULE_WEIGHTS = "_parameters"
MODULE_STATE = ("_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


def is_sharded(module: object) -> bool:
    """Whether FSDP gathers and frees a module's parameters."""
    return "_is_fsdp_managed_module" in vars(module)


def is_shard_root(module: object) -> bool:
    """Whether FSDP's hooks are on this very module."""
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)


def callers(until: Any) -> Iterator[FrameType]:
    """The running frames, innermost first, up to the nearest that runs the code `until`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not until:
        yield frame
        frame = frame.f_back


def is_sharding_code(frame: FrameType) -> bool:
    """Whether a frame is FSDP's own, which keeps track of its state across passes itself."""
    return str(frame.f_globals.get("__name__")).startswith("torch.distributed.fsdp._")


def is_guard_code(frame: FrameType) -> bool:
    """Whether a frame is one of Dynamo's guards, which may read a scalar, and which a first call does not run."""
    return (frame.f_code.co_name, frame.f_code.co_filename) == ("guard", "<string>")


def attention_backends() -> list[Any]:
    """The attention kernels that are enabled, in order of preference."""
    return list(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children, with a shared one under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    """Whether a module is what PyTorch's `checkpoint_wrapper` returns."""
    return any(kind.__name__ == "CheckpointWrapper" for kind in type(module).__mro__)


def symmetric_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, group: Any) -> Tensor:
    """A buffer that the group's ranks can address directly. Every rank must call this."""
    from torch.distributed import _symmetric_memory

    with unwatched():
        buffer: Tensor = _symmetric_memory.empty(shape, dtype=dtype, device=device)
        _symmetric_memory.rendezvous(buffer, group)
    return buffer


def group_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The name of the process group that a running collective was given; empty if its schema does not say."""
    given = named_arguments(op, args, kwargs)
    group = given.get("group_name", given.get("pg_name", given.get("process_group")))
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return str(getattr(group, "group_name", group) or "")
