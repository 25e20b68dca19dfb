"""Dispatch modes and function modes, and the operator calls that they see."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._library import custom_ops
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from recut.compat.frames import never_compiled
from recut.compat.tensors import PLAIN_TYPES, has_own_dispatch

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_dispatch_mode = torch._C._get_dispatch_mode


class ObserverMode(TorchDispatchMode):
    """A mode that sees each operator on plain, real tensors. Compiled code stays compiled, and shows its calls out."""

    supports_higher_order_operators = True
    sees_subclasses = False  # whether it sees a subclass's call, and not the calls on local tensors that this becomes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does so at no cost per call

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _dispatch_mode(_FAKE) is not None:
            return func(*args, **(kwargs or {}))
        if types and not self.sees_subclasses and not PLAIN_TYPES.issuperset(types):
            self.before_subclass(args)
            if any(map(has_own_dispatch, types)):  # `.data` lists any subclass, even one that could not take the call
                return NotImplemented  # a subclass, such as DTensor, first lowers the call to its local tensors
        return self.handle(func, args, kwargs or {})

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def before_subclass(self, args: tuple[Any, ...]) -> None:
        """Sees the arguments of a call on a tensor subclass."""


class FakingMode(ObserverMode):
    """Runs each operator under a fake mode. It stands in for the device, so it lies beneath every other observer."""

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self._fake_mode = fake_mode

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._fake_mode:
            return op(*args, **kwargs)


def without_dispatch_modes() -> Any:
    """A context in which plain tensors' operators reach no mode."""
    return _disable_current_modes() if FakeTensor in PLAIN_TYPES else torch._C._DisableTorchDispatch()


def users_modes() -> list[Any]:
    """The modes in force that may change what an operator gives, outermost first. PyTorch's dispatch modes do not."""
    dispatch = (mode for mode in _get_current_dispatch_mode_stack() if not type(mode).__module__.startswith("torch."))
    return [*_get_current_function_mode_stack(), *(mode for mode in dispatch if not isinstance(mode, ObserverMode))]


def dispatch_mode_count() -> int:
    """How many dispatch modes are in force."""
    return torch._C._len_torch_dispatch_stack()


def mode_handler(mode: Any) -> Any:
    """The function through which a mode sees each call."""
    function = mode.__torch_function__ if isinstance(mode, TorchFunctionMode) else mode.__torch_dispatch__
    return inspect.unwrap(getattr(function, "__func__", function))


@contextlib.contextmanager
def mode_resumed(mode: Any) -> Iterator[None]:
    """Puts a mode in force again, without the set-up that its own `__enter__` may do."""
    base: Any = TorchFunctionMode if isinstance(mode, TorchFunctionMode) else TorchDispatchMode
    base.__enter__(mode)
    try:
        yield
    finally:
        base.__exit__(mode, None, None, None)


def hook_caller() -> FrameType | None:
    """In a hook that PyTorch has called: the Python frame that led to it."""
    return sys._getframe(1).f_back


def may_save_for_graph(frame: FrameType) -> bool:
    """Whether a pack hook that this frame leads to may be a partitioned graph's, which saves as a Function."""
    code = frame.f_code
    return code.co_name == "apply" or "aot_autograd" in code.co_filename


def is_checkpoint_code(frame: FrameType) -> bool:
    """Whether a frame is that of PyTorch's activation checkpointing, which reads and sets the generators' states."""
    return str(frame.f_globals.get("__name__")).endswith(".checkpoint")


def schema_of(op: Any) -> Any:
    """An operator's signature."""
    return op._schema


def python_kernels(op: Any) -> tuple[Any, ...]:
    """The functions behind an operator from `torch.library.custom_op`. For any other operator, none are known."""
    definition = custom_ops.OPDEFS.get(getattr(op, "_name", ""))
    kernels = getattr(definition, "_backend_fns", {}).values()
    # Each is wrapped in PyTorch's own functions, and held in their closures.
    return tuple(function for kernel in kernels for function in _enclosed_functions(kernel, set()))


def _enclosed_functions(function: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(function))
    yield function
    if isinstance(function, FunctionType) and str(function.__globals__.get("__name__")).startswith("torch."):
        for value in inspect.getclosurevars(function).nonlocals.values():
            if callable(value) and id(value) not in seen:
                yield from _enclosed_functions(value, seen)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with the defaults of those that it leaves out."""
    defaults = _default_arguments(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@functools.lru_cache(maxsize=4096)
def _default_arguments(op: Any) -> dict[str, Any]:
    return {formal.name: formal.default_value for formal in op._schema.arguments}


def attention_backends() -> list[Any]:
    """The attention kernels that are enabled, in order of preference."""
    return list(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))
