"""Running a model apart from the real job: on fake tensors and fake ranks, or under the stock compiler."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo.exc
import torch._inductor
import torch.distributed as dist
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode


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
    """New tensors have no storage, and lie on `device` whichever accelerator they ask for."""
    mode, dtype = FakeTensorMode(allow_non_fake_inputs=True), torch.get_default_dtype()
    try:
        with mode, device, _Building(mode, device):
            yield
    finally:
        torch.set_default_dtype(dtype)


class _Building(TorchFunctionMode):
    def __init__(self, mode: FakeTensorMode, device: torch.device) -> None:
        super().__init__()
        self._memo, self._device = mode.fake_tensor_converter.tensor_memo, device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            func, args, keywords = torch.Tensor.to, (args[0], self._device), {}
        elif func is torch.Tensor.to:
            args = [args[0], *map(self._redirect, args[1:2]), *args[2:]]
        if "device" in keywords:
            keywords["device"] = self._redirect(keywords["device"])
        result = func(*args, **keywords)
        self._memo.clear()  # Module.to swaps fake parameters, and a tensor with a weak reference cannot be swapped
        return result

    def _redirect(self, target: Any) -> Any:
        if isinstance(target, str | torch.device) and torch.device(target).type not in ("cpu", "meta"):
            return self._device
        return self._device if isinstance(target, int) else target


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
