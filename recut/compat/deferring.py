"""Tensors with no storage, function modes that step aside, and tracing a joint graph while a step is running."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._dynamo.source import LocalSource
from torch._functorch.aot_autograd import aot_function
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.overrides import _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes

from recut.compat.aliases import tree_leaves
from recut.compat.frames import calling_frames
from recut.compat.modes import FakingMode

_Subclass = TypeVar("_Subclass", bound=Tensor)
_Result = TypeVar("_Result")


def without_storage(kind: type[_Subclass], shape: Any, strides: Any, **dtype_and_device: Any) -> _Subclass:
    """An instance of a tensor subclass that has only metadata. A kernel that asks for its memory raises."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, strides, **dtype_and_device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def without_torch_function() -> Any:
    """A context in which neither a subclass nor a function mode sees any call."""
    return torch._C.DisableTorchFunction()


def is_in_function_forward() -> bool:
    """Whether the forward of an autograd Function may be running. Unlike `no_grad`, it turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled()


def hooks_after_forward(module: nn.Module) -> Iterable[object]:
    """A module's own hooks that see its result."""
    return module._forward_hooks.values()


def modules_running_in(model: nn.Module | None) -> list[nn.Module]:
    """The modules that are running within a model's call, innermost first. If it was not called, only the innermost."""
    call_code = nn.Module._call_impl.__code__
    running = [frame.f_locals["self"] for frame in calling_frames(None) if frame.f_code is call_code]
    return running[: running.index(model)] if model in running else running[:1]


@contextlib.contextmanager
def function_mode_paused(mode: Any) -> Iterator[None]:
    """Takes one mode off the stack for a while, wherever in it that lies."""

    def restack(modes: Iterable[Any]) -> None:
        while torch._C._len_torch_function_stack():
            _pop_mode()
        for other in modes:
            _push_mode(other)

    modes = torch.overrides._get_current_function_mode_stack()
    restack(other for other in modes if other is not mode)
    try:
        yield
    finally:
        restack(modes)


def set_outermost_dispatch_mode(mode: Any, is_on: bool) -> None:
    """Puts a mode beneath all the others, or takes it away, so that it need not nest with their `with` blocks."""
    others = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    for one in [*([mode] if is_on else []), *(other for other in reversed(others) if other is not mode)]:
        torch._C._push_on_torch_dispatch_stack(one)


def without_saved_tensor_hooks() -> Any:
    """A context in which autograd keeps what it saves."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A context in which no mode and no saved-tensor hook sees anything."""
    with _disable_current_modes() as modes, without_torch_function(), without_saved_tensor_hooks():
        device = next((mode for mode in modes if isinstance(mode, FakingMode)), None)
        with device or contextlib.nullcontext():
            yield


class Symbols:
    """Positive integers of which some are SymInts, with the fake mode and the guards of one trace."""

    def __init__(self, numbers: Sequence[int], varying: Collection[int]) -> None:
        self._shape_env = shape_env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.fake_mode = FakeTensorMode(shape_env=shape_env if varying else None, allow_non_fake_inputs=True)
        self.numbers: list[Any] = list(numbers)
        self.positions: dict[str, int] = {}  # by each symbol's name
        for at in varying:
            symbol = shape_env.create_symbol(numbers[at], source := LocalSource(f"t{at}"), DimDynamic.DYNAMIC)
            self.numbers[at] = shape_env.create_symintnode(symbol, hint=numbers[at], source=source)
            self.positions[str(symbol)] = at

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """A context for the trace, of which the running step sees nothing."""
        with torch._dynamo.convert_frame.compile_lock, unobserved(), tracing(TracingContext(self.fake_mode)):
            yield

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """A test of whether all that the trace has assumed holds for other numbers."""
        code = self._shape_env.produce_guards_expression(self.numbers, ignore_static=False) or "True"
        code = re.sub(r"L\['t(\d+)'\]", r"numbers[\1]", code)
        return eval(f"lambda numbers: {code}", dict(SYMPY_INTERP))  # type: ignore[no-any-return]


class _Traced(Exception):
    """Ends AOTAutograd's work once it has a graph."""


def with_joint_graph(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Any],
    use: Callable[[fx.GraphModule, int], _Result],
) -> _Result:
    """What `use` makes of a function's joint graph and its number of forward results, within `Symbols.tracing`.

    If no result needs a gradient, it gets the forward graph.
    """

    def partition(joint: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        raise _Traced(use(joint, num_fwd_outputs))

    def infer(gm: fx.GraphModule, example_inputs: Any) -> Any:
        return partition(gm, None, num_fwd_outputs=len(tree_leaves(gm.graph.output_node().args)))

    try:
        with torch._C._DisableAutocast():
            aot_function(function, infer, partition_fn=partition, decompositions=dict(decompositions))(*inputs)
    except _Traced as traced:
        return traced.args[0]  # type: ignore[no-any-return]
    raise AssertionError("AOTAutograd ran a function without compiling it")
