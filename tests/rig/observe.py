"""Measures a step, and compiles its kernels. All of this works on a real GPU as on the doubles."""

import collections
import contextlib
import dataclasses
import gc
import re
from unittest import mock

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One steady step. Peaks are above the resident state, and the fields after them cover only Inductor's graphs."""

    peak_bytes: int  # as `max_memory_allocated` counts: with kernel scratch, in the allocator's blocks
    requested_peak_bytes: int  # with kernel scratch, but not the allocator's rounding
    tensor_peak_bytes: int  # between one kernel or extern call and the next, so with neither
    kernels: int  # launches of Triton kernels
    extern_calls: collections.Counter  # by operator, leaving out views and allocations
    moved_bytes: int  # Inductor's own estimate of what its kernels and extern calls read and write

    @property
    def launches(self):
        return self.kernels + self.extern_calls.total()


def record_moved_bytes():
    """Makes each graph that Inductor compiles from now on carry its estimate, into the graph cache too."""
    initialize = CompiledFxGraph.__init__

    def initialize_and_record(self, current_callable, graph, *args, **kwargs):
        initialize(self, current_callable, graph, *args, **kwargs)
        self.moved_bytes = sum(node.get_read_write_buffers_sizes() for node in graph.scheduler.nodes)

    CompiledFxGraph.__init__ = initialize_and_record


@contextlib.contextmanager
def launched_kernels(on_launch=lambda: None):
    """Gives a list that gains each Triton kernel that Inductor's code launches. `kernel.fn.src` is its source."""
    kernels, run = [], CachingAutotuner.run

    def record_and_run(kernel, *args, **kwargs):
        kernels.append(kernel)
        on_launch()
        return run(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", record_and_run):
        yield kernels


def compile_kernels(kernels, capability):
    """The cubin of each distinct kernel, for a compute capability such as 80."""
    import triton
    from triton.backends.compiler import GPUTarget

    cubins = []
    for kernel in dict.fromkeys(kernels):
        config = kernel.launchers[0].config if kernel.launchers else kernel.configs[0]
        meta = kernel._create_compile_meta(config)
        source = triton.compiler.ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
        options = kernel._create_compile_options(config, meta)
        cubins.append(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).asm["cubin"])
    return cubins


def _bytes(kind, moment):
    return torch.cuda.memory_stats_as_nested_dict()[f"{kind}_bytes"]["all"][moment]


class _GraphWatcher(TorchDispatchMode):
    """Counts the extern calls of Inductor's code, and samples the allocator after each."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls, self.peak_bytes, self.moved_bytes = collections.Counter(), 0, 0

    def sample(self):
        self.peak_bytes = max(self.peak_bytes, _bytes("requested", "current"))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not getattr(op, "is_view", False) and not re.match("aten::(empty|set_)|prim::|profiler::", op.name()):
            self.calls[op.name()] += 1
        self.sample()
        return result

    def watching_graphs(self):
        call = CompiledFxGraph.__call__

        def watched(graph, inputs):
            self.moved_bytes += graph.moved_bytes
            with self:
                return call(graph, inputs)

        return mock.patch.object(CompiledFxGraph, "__call__", watched)


def measure(step, model, warm_ups=1):
    """Runs `step()`, a forward and a backward of `model`, until it is steady, and then measures it."""
    for _ in range(warm_ups):
        model.zero_grad()
        step()
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()  # or the blocks that a step gets would depend on what ran before it
    torch.cuda.reset_peak_memory_stats()
    resident = {kind: _bytes(kind, "current") for kind in ("allocated", "requested")}
    step()
    peaks = [_bytes(kind, "peak") - before for kind, before in resident.items()]
    model.zero_grad()
    watcher, before = _GraphWatcher(), _bytes("requested", "current")
    with watcher.watching_graphs(), launched_kernels(watcher.sample) as kernels:
        step()
    model.zero_grad()
    return Measurement(*peaks, max(0, watcher.peak_bytes - before), len(kernels), watcher.calls, watcher.moved_bytes)
