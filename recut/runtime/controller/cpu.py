"""The memory of a device with no statistics, such as a CPU: a search for its tensors, and a trace of allocations."""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from recut.compat.allocations import heap_bytes, mark_allocation_trace, start_allocation_trace, stop_allocation_trace
from recut.compat.autograd import is_in_backward
from recut.compat.deferring import without_torch_function
from recut.compat.frames import never_compiled
from recut.compat.tensors import is_functional
from recut.ops import tensors_in
from recut.runtime.controller.memory import Span, Usage, gradients_of, storage_bytes_on


class CpuMemory:
    """The search looks at every Python object, so it is made again only when the heap has changed in size."""

    is_always_counted = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._other_bytes = 0  # of the tensors that the search found besides the job's, such as a teacher's
        self._other_heap_bytes: int | None = None  # the heap without the job's tensors, at the latest search
        self._tracing_thread: int | None = None
        self._hooks: list[Any] = []  # on optimizers, until one step has been measured
        self._traced_step: tuple[int, int] | None = None  # the optimizer's id, and the bytes as its step began
        self._step_peak_bytes = 0

    def usage(self, tensors: Sequence[Tensor], tolerance_bytes: int) -> Usage:
        known_bytes, heap = self._known_bytes(tensors), heap_bytes()
        searched = self._other_heap_bytes
        if heap is None or searched is None or abs(heap - known_bytes - searched) > tolerance_bytes:
            all_bytes, known_bytes = self._search(tensors), self._known_bytes(tensors)
            self._other_bytes = max(0, all_bytes - known_bytes)
            self._other_heap_bytes = heap and heap - known_bytes
        return Usage(None, known_bytes + self._other_bytes, known_bytes)

    def _known_bytes(self, tensors: Sequence[Tensor]) -> int:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        own = [*tensors, *(weight for group in groups for weight in group["params"])]
        states = tensors_in(list(optimizer.state.values()) for optimizer in self._optimizers)
        return storage_bytes_on(self._device, [*own, *gradients_of(own), *states])

    def _search(self, tensors: Sequence[Tensor]) -> int:
        """Finds the model's optimizers, and returns the bytes of all the process's tensors."""
        kinds = {kind for base in (Tensor, Optimizer, DistributedDataParallel) for kind in _with_subclasses(base)}
        own = set(map(id, tensors))
        found = [value for value in gc.get_objects() if type(value) in kinds]
        # A trainer's wrapper passes for an optimizer, and holds the real one.
        for optimizer in (one for one in found if isinstance(one, Optimizer) and "param_groups" in vars(one)):
            stepped = (id(weight) for group in optimizer.param_groups for weight in group["params"])
            if optimizer not in self._optimizers and not own.isdisjoint(stepped):
                self._watch(optimizer)
        # DDP's buckets, which hold a copy of each gradient, are no Python objects.
        reduced = (weight for one in found if isinstance(one, DistributedDataParallel) for weight in _reduced_by(one))
        bucket_bytes = storage_bytes_on(self._device, reduced)
        with without_torch_function():
            everything = [value for value in found if isinstance(value, Tensor) and not is_functional(value)]
            return bucket_bytes + storage_bytes_on(self._device, [*everything, *gradients_of(everything)])

    def _watch(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # a subclass need not have run `Optimizer.__init__`
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    @never_compiled
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._step_peak_bytes and self.start():
            self._traced_step = id(optimizer), self._known_bytes(()) + self._other_bytes

    @never_compiled
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if (step := self._traced_step) is not None and step[0] == id(optimizer) and (spans := self.stop()):
            self._step_peak_bytes = step[1] + spans[0].most_bytes

    def start(self) -> bool:
        if self._device.type != "cpu" or is_in_backward() or not start_allocation_trace():
            return False
        self._tracing_thread = threading.get_ident()
        return True

    def mark(self) -> None:
        mark_allocation_trace()

    def stop(self) -> list[Span] | None:
        if self._tracing_thread != threading.get_ident() or is_in_backward():
            return None
        self._tracing_thread, self._traced_step, spans, start_bytes = None, None, [], 0
        for changes in stop_allocation_trace():
            levels = list(itertools.accumulate(changes, initial=start_bytes))
            spans.append(Span(start_bytes, max(levels), max(levels)))
            start_bytes = levels[-1]
        return spans

    def peak_between_steps(self) -> int:
        """That of the optimizer's first step."""
        if self._traced_step is not None:  # the step raised an error, or has called the model itself
            self.stop()
        peak_bytes, self._step_peak_bytes = self._step_peak_bytes, 0
        if peak_bytes:
            self.close()
        return peak_bytes

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def fragmented_bytes(self) -> int:
        return 0


def _reduced_by(ddp: DistributedDataParallel) -> Iterator[Tensor]:
    named = ((name.removeprefix("module."), weight) for name, weight in ddp.named_parameters())
    return (weight for name, weight in named if weight.requires_grad and name not in ddp.parameters_to_ignore)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)
