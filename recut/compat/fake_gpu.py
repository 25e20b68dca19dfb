"""Lets Dynamo and autograd trace fake CUDA tensors on a machine with no GPU, with any build of PyTorch.

No kernel runs in a trace, so PyTorch needs only answers to its questions about the card. All are taken back afterwards.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo import trace_rules
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from recut.compat import fake_driver
from recut.compat.fake_attention import attention_as_on
from recut.ir.hardware import AMPERE

# An H100's, for any card. Libraries read them to choose among kernels.
_OTHER_PROPERTIES = {
    "multi_processor_count": 132,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
    "warp_size": 32,
    "clock_rate": 1_980_000,
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
    "L2_cache_size": 50 << 20,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_multiprocessor": 228 << 10,
}


def can_fake_gpu() -> bool:
    """Whether `fake_gpu` works with this PyTorch on this machine."""
    return torch.cuda.is_available() or fake_driver.is_supported()


@contextlib.contextmanager
def fake_gpu(name: str, capability: tuple[int, int], memory_bytes: int) -> Iterator[None]:
    """PyTorch takes this card for its GPU. Only fake tensors may be put on it. `can_fake_gpu` must hold."""
    trace_rules.get_torch_obj_rule_map()  # Dynamo lists PyTorch's functions once, and must not list the stand-ins
    properties = types.SimpleNamespace(
        name=name, major=capability[0], minor=capability[1], total_memory=memory_bytes, **_OTHER_PROPERTIES
    )
    answers: dict[str, object] = {"get_device_properties": properties, "is_bf16_supported": capability >= AMPERE}
    if is_absent := not torch.cuda.is_available():
        answers |= {"is_available": True, "device_count": 1, "current_device": 0, "is_current_stream_capturing": False}
        answers |= {"_lazy_init": None, "set_rng_state": None, "get_rng_state": torch.zeros(16, dtype=torch.uint8)}
        answers |= {"_exchange_device": 0, "_maybe_exchange_device": 0}
    settings: Any = torch._inductor.config
    tracing: Any = torch._functorch.config
    with contextlib.ExitStack() as stack:
        if is_absent:
            stack.enter_context(fake_driver.installed())
        for function, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, function, _answering(answer)))
        stack.enter_context(mock.patch.object(fake_tensor, "init_gpu_context", _answering(None)))
        stack.enter_context(mock.patch.object(fake_tensor.FakeTensorMode, "avoid_device_init", True))
        stack.enter_context(mock.patch.object(UniformValueConstantFolder, "run_node", _fold_on_cpu))
        stack.enter_context(settings.patch(shape_padding=False))  # it pads a matmul only where that times faster
        # A model that was built here may hold a tensor out of reach, such as in a closure, which is still on the CPU.
        stack.enter_context(tracing.patch(fake_tensor_prefer_device_type="cuda"))
        stack.enter_context(mock.patch("torch._prims_common.check_same_device", _answering(None)))
        stack.enter_context(attention_as_on(capability))
        yield


def _answering(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def _fold_on_cpu(folder: Any, node: Any, run_node: Any = UniformValueConstantFolder.run_node) -> Any:
    """Inductor folds a constant by computing one element of it, on the node's own device."""
    with _OnCpu():
        return run_node(folder, node)


class _OnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(
            *args, **{key: torch.device("cpu") if key == "device" else value for key, value in (kwargs or {}).items()}
        )
