"""The autograd engine: its nodes, their saves and hooks."""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# From PyTorch 2.13, a compiled backward takes its gradients from the engine, and frees each after its last use.
BACKWARD_OWNS_GRADIENTS = hasattr(torch.autograd.Function, "boxed_grads_call")


def next_sequence_number() -> int:
    """The number that this thread's next autograd node gets."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Any) -> int:
    """An autograd node's number. Backward runs the highest first."""
    return int(node._sequence_nr())


def gradient_bytes(node: Any, position: int) -> int:
    """The size of one gradient that an autograd node receives."""
    meta = node._input_metadata[position]
    return 0 if meta.is_nested_tensor else int(torch.Size(meta.shape).numel() * meta.dtype.itemsize)


def is_checkpoint_dummy(leaf: Tensor) -> bool:
    """Whether a saved leaf may be the empty vector that gives PyTorch 2.11's checkpoint an autograd node."""
    return leaf.shape == (0,)


def saved_tensors_of(node: Any) -> list[tuple[Tensor, Any]]:
    """The tensors that an autograd node holds itself, and not through hooks, each with a handle to set hooks on."""
    kind: type = type(node)
    try:
        found = [getattr(node, name) for name in _save_names(kind)]
    except RuntimeError:  # backward has freed them
        return []
    handles = (
        handle for some in found for handle in (some if isinstance(some, tuple) else [some]) if handle is not None
    )
    return [(save.data, save) for save in handles if save.unpack_hook is None and isinstance(save.data, Tensor)]


def saved_data_of(node: Any) -> list[Any]:
    """What the node of an autograd Function holds for each save: the tensor, or what a hook has packed it into."""
    return [handle and handle.data for handle in node._raw_saved_tensors]


def named_saved_tensors(node: Any) -> list[tuple[str, Tensor, Any]]:
    """`saved_tensors_of`, with each tensor's name and history. One that was overwritten raises, as backward would."""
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


def nodes_since(roots: Iterable[Tensor], began: int, is_own_thread: bool = True) -> list[Any]:
    """The autograd nodes behind some tensors that a thread has made since the one numbered `began`."""
    now, found = next_sequence_number() if is_own_thread else sys.maxsize, dict[Any, None]()
    worklist: list[Any] = [root.grad_fn for root in roots]
    while worklist:
        if (node := worklist.pop()) is not None and node not in found and began <= sequence_number(node) < now:
            found[node] = None
            worklist += [following for following, _ in node.next_functions]
    return list(found)


def retains_graph() -> bool:
    """Whether the running backward was asked to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_partial_backward() -> bool:
    """Whether the running backward was asked for certain gradients only, as by `autograd.grad`."""
    return not torch.autograd._is_checkpoint_valid()


def current_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pack and unpack hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The hooks on a tensor's gradient, in the dict that autograd reads."""
    return tensor._backward_hooks or {}


def pending_gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The dict that will get the hooks on a tensor's gradient, until the tensor is written in place."""
    tensor.register_hook(lambda grad: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    """The hooks that run once a leaf's gradient has been added to `.grad`, in the dict that autograd reads."""
    return tensor._post_accumulate_grad_hooks or {}


def when_backward_ends(function: Callable[[], None]) -> Callable[[], object]:
    """Calls a function once: when the result is called, or else when the running backward ends, even by an error.

    The engine undoes whatever a callback does to the thread's state, but not what happens as it drops the callback.
    """

    def token() -> None:
        pass

    if torch._C._current_graph_task_id() == -1:
        return function
    # After an error the engine runs no callback, but it does let go of them.
    torch.autograd.Variable._execution_engine.queue_callback(token)
    return weakref.finalize(token, function)


def is_compiled_node(node: Any) -> bool:
    """Whether an autograd node is the backward of a graph that AOTAutograd compiled."""
    return bool(node.name() == "CompiledFunctionBackward")


def is_cast_node(node: Any) -> bool:
    """Whether an autograd node is the backward of a cast."""
    return bool(node.name() == "ToCopyBackward0")


def roots_of_running_backward() -> list[Tensor]:
    """The tensors on which backward was called. The engine does not say, and may run it on a thread of its own."""
    frames = (frame for last in sys._current_frames().values() for frame, _ in traceback.walk_stack(last))
    calls = (frame for frame in frames if frame.f_code is torch.autograd.graph._engine_run_backward.__code__)
    return [root for call in calls for root in call.f_locals["t_outputs"] if isinstance(root, Tensor)]


def is_in_backward() -> bool:
    """Whether this thread is running a backward."""
    return torch._C._current_graph_task_id() != -1


def after_backward(function: Callable[[], None]) -> None:
    """Calls a function when the running backward has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def saved_names(node: Any) -> list[str]:
    """The names of the tensors that a node's derivative saves, such as "self" and "result"."""
    kind: type = type(node)
    return [name.removeprefix("_raw_saved_") for name in _save_names(kind)]


def push_mode_for_node(mode: Any) -> None:
    """From a node's pre-hook: puts a dispatch mode in force. The engine takes it away again, even after an error."""
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode_for_node() -> None:
    """From a node's post-hook: undoes `push_mode_for_node` before any later hook runs."""
    torch._C._pop_torch_dispatch_stack(None)


def running_node() -> Any:
    """The autograd node that this thread is running."""
    return torch._C._current_autograd_node()


def bypass_saved_tensors_hooks(context: Any) -> None:
    """Makes a selective checkpoint's forward context keep its results itself, as it does before PyTorch 2.16.

    From that release it would take a wrapper's own hooks for the user's, and refuse to run.
    """
    if getattr(context, "respect_saved_tensors_hooks", False) is None:
        context.respect_saved_tensors_hooks = False
