"""What lies behind a tensor: its storage, its base and its version counter."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from recut.compat.direct import call_directly

PLAIN_TYPES: set[type] = {Tensor, nn.Parameter}  # and FakeTensor, while `recut fit` records a step
# As `isinstance(value, Tensor)`, with no Python frame.
is_tensor: Callable[[object], bool] = functools.partial(type.__instancecheck__, Tensor)
# A wrapper that tracing makes. It is a plain tensor by its type, and has a storage's size but no memory.
is_functional: Callable[[Tensor], bool] = torch._is_functional_tensor
_storage_address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
_VERSION_MODULUS = 1 << 32  # a version counter is a uint32_t, and wraps around
_LONGEST_ASSERTION = 254  # bytes; CUDA's `_assert_async` raises for a longer message, whatever the flag is


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """Whether a subclass implements operators itself, as DTensor does. Any other holds its data as a tensor does."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain, dense tensors that hold a tensor's data."""
    if type(tensor) in PLAIN_TYPES:
        return [tensor] if storage_key(tensor) else []
    if is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [local for part in parts if isinstance(part, Tensor) for local in local_tensors(part)]
    is_plain = not (has_own_dispatch(type(tensor)) or nn.parameter.is_lazy(tensor))
    return [tensor] if is_plain and storage_key(tensor) else []


def is_readable(tensor: Tensor) -> bool:
    """Whether a plain tensor has elements that a kernel may read now. A copy to pinned memory may be under way."""
    if not storage_key(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return False
    if type(tensor) is FakeTensor:
        return False
    is_pinned = torch.cuda.is_initialized() and tensor.is_cpu and call_directly(Tensor.is_pinned, tensor)
    return not is_pinned and tensor.untyped_storage().nbytes() > 0


def storage_key(tensor: Tensor) -> int:
    """Names a tensor's storage for as long as that lives; 0 if it has none."""
    try:
        return _storage_address(tensor)
    except (RuntimeError, ValueError):
        return 0


def generator_key(generator: torch.Generator) -> int:
    """Names a generator, which may have several Python objects, for as long as it lives."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def storage_users(tensor: Tensor) -> int:
    """How many references keep a tensor's storage alive."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """How often a tensor has been written in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has no counter
        return 0


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version counter, and none of its memory."""
    if tensor.is_inference():  # which has none
        return torch.empty(0)
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def set_version_counter(tensor: Tensor, count: int) -> None:
    """Sets the counter by which autograd detects writes."""
    if version_of(tensor) != count:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def keep_version(tensor: Tensor) -> None:
    """Called from a dispatch mode for `x.set_(x)`, which changes nothing, so that it does not count as a write.

    `register_parametrization` makes that call on the weight, and PEFT registers one in each forward of stacked experts.
    PyTorch adds one to the version when the mode returns, so this takes one away first. Setting it back
    later would be too late, since autograd notes the version of a save before a mode sees the next operator.

    From version 0 the counter passes through its largest value. It is an unsigned atomic, for which C++ defines that
    wrap, and the tests start from 0 too. A wider counter would look like a write: an error, and no wrong gradient.
    """
    if tensor.is_leaf and not tensor.is_inference():
        set_version_counter(tensor, (version_of(tensor) - 1) % _VERSION_MODULUS)


def host_bytes(tensor: Tensor) -> bytes:
    """The content of a contiguous tensor that is on the CPU, such as a generator's state. No operator runs."""
    assert tensor.is_cpu and tensor.is_contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def may_be_symmetric(tensor: Tensor) -> bool:
    """Whether other ranks may address a tensor's memory directly.

    A library's own symmetric allocator is unknown to PyTorch, but what it gives cannot be resized.
    """
    if tensor.is_cuda and not tensor.untyped_storage().resizable():
        return True
    is_symmetric = getattr(sys.modules.get("torch.distributed._symmetric_memory"), "is_symm_mem_tensor", None)
    return is_symmetric is not None and bool(is_symmetric(tensor))


def may_step_in_backward(weight: Tensor) -> bool:
    """Whether a hook runs when a weight's gradient arrives, as that of an optimizer that steps in backward does."""
    has_hooks = bool(weight._post_accumulate_grad_hooks or weight._backward_hooks)
    return has_hooks or "_in_backward_optimizers" in vars(weight)


def running_backward() -> int:
    """Names the backward that is running; -1 if none is."""
    return int(torch._C._current_graph_task_id())


def is_capturing(device: torch.device) -> bool:
    """Whether work on a device is being recorded as a CUDA graph, so that the host cannot read its results."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def fail_if(flag: Tensor, message: str) -> None:
    """Has a kernel fail if a boolean scalar is true, with no read by the host.

    On the CPU that raises AssertionError here. An accelerator prints the message, and a later call to it raises.
    """
    if not flag.is_cpu:
        torch._assert_async(~flag, message.encode()[:_LONGEST_ASSERTION].decode(errors="ignore"))
        return
    try:
        flag.take(flag.long())  # out of range if true; the CPU's `_assert_async` is a host read
    except IndexError:
        raise AssertionError(message) from None


def is_being_traced(tensor: Tensor) -> bool:
    """Whether a tensor only stands for one, as while an uncompiled `torch.cond` works out its branches."""
    return type(tensor) not in (Tensor, nn.Parameter) and is_fake(tensor)


def reference_count(tensor: Tensor) -> int:
    """How many references C++ holds to a tensor. All of Python's count as one."""
    return int(tensor._use_count())  # type: ignore[attr-defined]
