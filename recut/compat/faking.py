"""Running a model apart from the real job: on fake tensors and fake ranks, or under the stock compiler."""

from __future__ import annotations

import contextlib
import functools
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo.exc
import torch._dynamo.pgo
import torch._inductor
import torch.distributed as dist
from torch import fx, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    is_fake,
)
from torch.distributed import _functional_collectives
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from recut.compat.fake_values import ValuedFakeMode
from recut.compat.modules import MODULE_INTERNALS
from recut.compat.recompiling import OWN_RECOMPILE_LIMIT

all_to_all = _functional_collectives.all_to_all_single
all_to_all_with_gradient = _functional_collectives.all_to_all_single_autograd
_MAX_REAL_ELEMENTS = 1 << 17  # enough for a mesh of the most ranks that a trace may simulate


@contextlib.contextmanager
def fake_ranks(world_size: int, rank: int) -> Iterator[None]:
    """Makes this process one rank of a default group whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the backend

    dist.init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_tensors(device: torch.device) -> Iterator[None]:
    """New tensors have no storage unless they are small, and lie on `device` unless they ask for the CPU.

    That covers the meta device, on which attention would be traced in its quadratic form.
    """
    mode, dtype = FakeTensorMode(allow_non_fake_inputs=True), torch.get_default_dtype()
    try:
        with torch.random.fork_rng(devices=[]), _FakeIfLarge(mode), device, _Building(mode, device):
            yield
    finally:
        torch.set_default_dtype(dtype)


class _FakeIfLarge(TorchDispatchMode):
    """Constructors read small tensors, such as a device mesh's ranks or a schedule of rates, so those stay real."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        run = functools.partial(func, *args, **(kwargs or {}))
        if any(map(is_fake, tree_leaves((args, kwargs)))) or func.is_view or func._schema.is_mutable:
            return run()
        with contextlib.suppress(DataDependentOutputException, DynamicOutputShapeException), self._mode:
            result = run()
            if any(leaf.numel() > _MAX_REAL_ELEMENTS for leaf in tree_leaves(result) if is_fake(leaf)):
                return result
        return run()


class _Building(TorchFunctionMode):
    """Lets constructors that were written for a GPU run as they are."""

    def __init__(self, mode: FakeTensorMode, device: torch.device) -> None:
        super().__init__()
        self._memo, self._device = mode.fake_tensor_converter.tensor_memo, device

    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if getattr(func, "__self__", None) is torch.Tensor.is_meta and is_fake(args[0]):
            return True  # how an initialiser such as trunc_normal_ asks whether there is any data to look at
        if func is torch.Tensor.cuda:
            func, args, keywords = torch.Tensor.to, (args[0], self._device), {}
        elif func in (torch.Tensor.to, torch._C._nn._parse_to):
            at = 1 if func is torch.Tensor.to else 0
            args = [*args[:at], *map(self._redirect, args[at : at + 1]), *args[at + 1 :]]
        if "device" in keywords:
            keywords["device"] = self._redirect(keywords["device"])
        result = func(*args, **keywords)
        self._memo.clear()  # Module.to swaps fake parameters, and a tensor with a weak reference cannot be swapped
        return result

    def _redirect(self, target: Any) -> Any:
        if isinstance(target, str | torch.device) and torch.device(target).type != "cpu":
            return self._device
        return self._device if isinstance(target, int) else target


class FakeCopies:
    """Makes fake copies of tensors on one device. A tensor that is met twice, such as a tied weight, gets one copy."""

    def __init__(self, device: str) -> None:
        self._device, self.mode = torch.device("cuda:0" if device == "cuda" else device), ValuedFakeMode()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # holding the original keeps its id its own

    def of(self, tree: Any) -> Any:
        """A tensor's copy, or plain containers with a copy in place of each tensor."""
        return tree_map_only(torch.Tensor, self._copy, tree)

    @contextlib.contextmanager
    def inside(self, model: object) -> Iterator[None]:
        """Puts copies in place of a model's parameters, buffers and tensor attributes, for a while."""
        modules = model.modules() if isinstance(model, nn.Module) else ()
        tables: list[dict[str, Any]] = [
            table for one in modules for table in (vars(one), one._parameters, one._buffers)
        ]
        held = [
            (table, name, value) for table in tables for name, value in table.items() if name not in MODULE_INTERNALS
        ]
        replaced = [entry for entry in held if any(map(torch.is_tensor, tree_leaves(entry[2])))]
        try:
            for table, name, original in replaced:
                table[name] = self.of(original)
            yield
        finally:
            for table, name, original in replaced:
                table[name] = original

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._copies:
            if is_traceable_wrapper_subclass(tensor):  # such as a DTensor
                names, context = tensor.__tensor_flatten__()
                parts = {name: self.of(getattr(tensor, name)) for name in names}
                copy = tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
                copy = copy.detach().requires_grad_(tensor.requires_grad)
            else:
                copy = self.mode.copy_of(tensor, self._device)
            copy._is_param = isinstance(tensor, nn.Parameter)
            self._copies[id(tensor)] = tensor, copy
        return self._copies[id(tensor)][1]


def forget_traces(function: Any) -> Callable[..., Any]:
    """A copy of a function of which Dynamo knows nothing, so that no earlier call makes a size symbolic."""
    torch._dynamo.pgo.reset_code_state()
    return _with_own_code(function)


def _with_own_code(function: Any) -> Callable[..., Any]:
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def make_symbolic(tensor: torch.Tensor, dimension: int) -> None:
    """Asks Dynamo to give a dimension a symbol of its own. It stays a number if the model needs that number."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def backend_error(error: BaseException) -> BaseException:
    """What a backend raised, from inside Dynamo's wrapping; any other error as it is."""
    return error.inner_exception if isinstance(error, torch._dynamo.exc.BackendCompilerFailed) else error


def stack_of(error: BaseException) -> Sequence[traceback.FrameSummary]:
    """Where an error arose. Dynamo only simulates the user's frames, so it keeps those apart."""
    return getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)


def compile_as_stock(graph: fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    """What PyTorch's own Inductor backend makes of a Dynamo graph."""
    return torch._inductor.compile(graph, list(inputs), dict(settings))


def is_tracing_failure(error: BaseException) -> bool:
    """Whether Dynamo could not make one graph of a call."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) and backend_error(error) is error


def compile_apart(
    function: Callable[..., Any], backend: Callable[..., Any], fullgraph: bool, **keywords: Any
) -> Callable[..., Any]:
    """torch.compile at fixed sizes, without using up the recompiles that Dynamo allows the user's code."""
    # Dynamo counts against a function's code. Only later releases can isolate the frames beneath it too.
    fresh = _with_own_code(function)
    return torch.compile(fresh, backend=backend, fullgraph=fullgraph, dynamic=False, **OWN_RECOMPILE_LIMIT, **keywords)
