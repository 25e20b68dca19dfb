"""A test double of Triton's driver and launchers, for Inductor's kernels and for users' own."""

import copy
import inspect
import types

import torch
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tests.rig import cuda_double, interpreter

_BLOCK_ELEMENTS = 2**16  # the interpreter's cost is mostly per program, so a few large ones are fastest


class DriverDouble(CudaDriver):
    """Names the target, and loads nothing."""

    def __init__(self):
        GPUDriver.__init__(self)
        properties = {"max_shared_mem": 227 << 10, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}
        properties |= {"sm_clock_rate": 1_980_000, "mem_clock_rate": 2_619_000, "mem_bus_width": 5120}
        self.utils = types.SimpleNamespace(get_device_properties=lambda _: properties)


def _config(kernel):
    """The kernel's first configuration, with larger blocks where their size is free."""
    config = copy.deepcopy(kernel.configs[0])
    if kernel.inductor_meta["grid_type"] in ("Grid1D", "Grid2D") and not kernel.custom_kernel and kernel.size_hints:
        room = _BLOCK_ELEMENTS
        for prefix in ("r0_", "x", "y"):
            name, size = f"{prefix.upper()}BLOCK", kernel.size_hints.get(prefix, 1)
            if name in config.kwargs:
                # Inductor drops the mask of a size that its largest block divides, so a block may not be larger.
                largest = torch._inductor.runtime.hints.TRITON_MAX_BLOCK[prefix.upper()]
                size = config.kwargs[name] = max(config.kwargs[name], min(size, room, largest))
            room = max(1, room // size)
    return config


def _run_generated(kernel, *args, stream, **kwargs):
    if cuda_double.load().count_triton_launch():
        config = _config(kernel)
        args, grid = kernel._interpret_args_grid(args, config)
        passed = [parameter.name for parameter in kernel.fn.params if not parameter.is_constexpr]
        given = kernel._create_compile_meta(config)["constants"] | dict(zip(passed, args, strict=True)) | kwargs
        arguments = {name: given[name] for name in kernel.fn.arg_names if name in given}
        interpreter.launch(kernel.fn, grid, arguments, kernel.triton_meta["signature"])


@torch.compiler.disable
def _run_users(function, *args, grid, warmup, **kwargs):
    if not warmup and cuda_double.load().count_triton_launch():
        bound = inspect.signature(function.fn).bind(*args, **{n: kwargs[n] for n in function.arg_names if n in kwargs})
        bound.apply_defaults()
        interpreter.launch(function, grid(bound.arguments) if callable(grid) else grid, bound.arguments)


def install():
    triton.runtime.driver.set_active(DriverDouble())
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _run_generated
    JITFunction.run = _run_users
    Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]  # so the first configuration wins
