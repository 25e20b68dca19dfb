"""Turns a share of the device into a budget in bytes, from what the process holds and what its steps have taken."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recut.compat.autograd import after_backward, when_backward_ends
from recut.errors import BudgetError, BudgetWarning, OptionError
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.options import DeviceShare, Options
from recut.quantities import show_bytes
from recut.runtime.controller.accelerator import AcceleratorMemory
from recut.runtime.controller.base import NOTHING_EARLY, Controller, Early, OnBackward
from recut.runtime.controller.cpu import CpuMemory
from recut.runtime.controller.memory import DeviceMemory, Usage, gradients_of, storage_bytes_on
from recut.runtime.controller.meter import Bounds, Listener, Phase, StepMeter
from recut.runtime.controller.report import SteadyReport
from recut.runtime.progress import say

_PARTS = 200  # a budget is a whole number of these parts of the device, so that small changes leave it alone
_WORTH_RAISING = 10  # such parts
_WORTH_SEARCHING = 4  # such parts of a CPU's heap, which is within the margin of "auto"
_FRAGMENT_STEP, _MOST_FRAGMENTS = 5, 40  # such parts, by which a plan is lowered each time the allocator runs short
_REMEMBERED = 16  # calls, whose least room is the budget
_BETWEEN = "between two steps"


class OutOfShareError(BudgetError, torch.OutOfMemoryError):
    """No plan fits a share of the device. A batch-size finder knows it by its one argument, and by the words in it."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum_bytes)


def controller_for(options: Options) -> Controller:
    """A new controller for the budget that some options give."""
    return ShareController(options, options.budget) if isinstance(options.budget, DeviceShare) else Controller(options)


class ShareController(Controller):
    """Sets the budget in its options before each batch, and `accumulate` once a call has found gradients there."""

    is_measuring = True

    def __init__(self, options: Options, share: DeviceShare) -> None:
        super().__init__(options)
        self._share = share
        self._device: torch.device | None = None
        self._rooms: deque[int] = deque(maxlen=_REMEMBERED)
        self._report = SteadyReport()
        self._plans_run: deque[Plan] = deque(maxlen=_REMEMBERED)
        self._usage = Usage(None, 0, 0)
        self._device_bytes = self._share_bytes = self._part_bytes = 0
        self._gradient_bytes = self._coming_bytes = 0  # the most that a call has found there, and what this one lacks
        self._uncounted_calls, self._early = 0, NOTHING_EARLY
        self._late_error: Exception | None = None  # such as a warning that is an error, from where none can be raised
        self._unplanned_bytes = 0  # the most by which a step has been over its prediction
        self._fragment_bytes = self._warned_bytes = 0

    @contextlib.contextmanager
    def calling(self, tensors: Iterable[Tensor], early: Early = NOTHING_EARLY) -> Iterator[None]:
        if self.is_idle:
            self.begin_batch(list(tensors), early)
        try:
            yield
        except BaseException as error:
            self._pass_ended()
            if isinstance(error, BudgetError) and not isinstance(error, OutOfShareError):
                raise self._out_of_memory(error) from None
            raise
        self._meter.move(Phase.OUTSIDE)

    def begin_batch(self, tensors: Sequence[Tensor], early: Early = NOTHING_EARLY) -> None:
        """Sets the budget, given the model's tensors and a call's inputs. No other forward may be in flight."""
        device = self._find_device(tensors)
        self._finish_step()
        if (error := self._late_error) is not None:
            self._late_error = None
            raise error
        self._saw_peak(Bounds(*2 * [self._memory.peak_between_steps()]), _BETWEEN)
        self._usage, self._early = self._read_usage(tensors), early
        usage, early_bytes = self._usage, sum(early)
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        gradient_bytes = storage_bytes_on(device, gradients_of(weights))
        self._report.batch_began(gradient_bytes > 0, self._device_bytes)
        accumulates = self.options.accumulate or gradient_bytes > 0
        self._gradient_bytes = max(self._gradient_bytes, gradient_bytes)
        if accumulates:
            self._coming_bytes = (self._gradient_bytes or storage_bytes_on(device, weights)) - gradient_bytes
        if not self._rooms and usage.peak > self._share_bytes > usage.tensors:
            say("the allocator's peak is already over the share, and hides lower ones. Reset it before training.")
        self._allow_for_fragments()
        held_bytes = usage.tensors - early_bytes + self._coming_bytes + self._unplanned_bytes + self._fragment_bytes
        self._rooms.append((self._share_bytes - held_bytes) // self._part_bytes * self._part_bytes)
        room_bytes, budget = max(1, min(self._rooms)), self.options.budget
        if not isinstance(budget, int) or not budget <= room_bytes < budget + self.tolerance_bytes:
            budget = room_bytes
        self.options = dataclasses.replace(self.options, budget=budget, accumulate=accumulates)
        self.limit_bytes = self._allowed_bytes(usage, self._share.percent or 100) - usage.known + early_bytes

    def free_bytes(self, tensors: Sequence[Tensor]) -> float:
        """What is left of the share now, for a call with no gradients. That may run where a share means nothing."""
        try:
            self._find_device(tensors)
        except OptionError:
            return math.inf
        usage = self._read_usage(tensors)
        return self._share_bytes - usage.tensors - self._fragment_bytes

    def _find_device(self, tensors: Sequence[Tensor]) -> torch.device:
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
        placed = (one.device for one in itertools.chain(weights, tensors) if not (one.is_cpu or one.is_meta))
        device = next(placed, torch.device("cpu"))
        if any(weight.is_cuda and weight.device != device for weight in weights):
            raise OptionError(
                f'budget="{self._share}" is a share of one device, but the model is on several. Give it in bytes.'
            )
        if device != self._device:
            self.close()
            is_counted = device.type != "cpu" and AcceleratorMemory.can_answer(device)
            if not is_counted and self.options.device_memory is None:
                raise OptionError(
                    f'budget="{self._share}" is a share of the device, and recut cannot ask a {device.type} for its '
                    'size. Add device_memory="16GiB", or give the budget in bytes.'
                )
            self._memory: DeviceMemory = AcceleratorMemory(device) if is_counted else CpuMemory(device)
            self._device, self._meter = device, StepMeter(self._memory)
            self._rooms.clear()
        return device

    def _read_usage(self, tensors: Sequence[Tensor]) -> Usage:
        assert self._device is not None
        usage = self._memory.usage(tensors, _WORTH_SEARCHING * self._part_bytes)
        self._device_bytes = self.options.device_memory or usage.total or 0
        self._part_bytes = max(1, self._device_bytes // _PARTS)
        self.tolerance_bytes = _WORTH_RAISING * self._part_bytes
        self._share_bytes = self._allowed_bytes(usage, self._share.percent_of(self._device.type))
        return usage

    def _allowed_bytes(self, usage: Usage, percent: float) -> int:
        """What the process's tensors may take. The allocator's own limit leaves out what is not in its pool."""
        own_limit = (usage.total or self._device_bytes) * usage.fraction * max(percent, 90) / 100
        return int(min(self._device_bytes * percent / 100, own_limit + max(0, usage.other))) - usage.other

    def _allow_for_fragments(self) -> None:
        most_bytes = min(self._memory.fragmented_bytes(), _MOST_FRAGMENTS * self._part_bytes)
        if most_bytes >= self._fragment_bytes + self._part_bytes:
            if not self._fragment_bytes:
                message = (
                    "the allocator ran short because its memory is fragmented, so recut plans lower. Set "
                    "PYTORCH_ALLOC_CONF=expandable_segments:True to avoid that."
                )
                warnings.warn(message, BudgetWarning, stacklevel=2)
            self._fragment_bytes = min(most_bytes, self._fragment_bytes + _FRAGMENT_STEP * self._part_bytes)

    def measure(self, planned: tuple[Graph, Plan] | None, listener: Listener) -> None:
        is_new = planned is None or not any(plan is planned[1] for plan in self._plans_run)
        if is_new and planned is not None:
            self._plans_run.append(planned[1])
        self._report.call_began(planned, is_new)
        is_due = self._memory.is_always_counted or is_new or self._uncounted_calls >= _REMEMBERED
        self._meter.call_began(listener, may_start=is_due)
        self._uncounted_calls = self._uncounted_calls + 1 if self._meter.phase is None else 0

    def _following(self, on_backward: OnBackward) -> OnBackward:
        """Adds to what is called as a forward's backward begins. If that is dropped instead, the step is over."""

        def began(in_flight: int) -> None:
            dropped.detach()
            self._meter.backward_began(in_flight)
            if self._meter.phase is not None and self._memory.is_always_counted:
                after_backward(self._pass_ended)
            elif self._meter.phase is not None:
                when_backward_ends(functools.partial(self._in_finalizer, self._pass_ended))
            on_backward(in_flight)

        dropped = weakref.finalize(began, self._in_finalizer, self._forward_dropped)
        dropped.atexit = False
        return began

    def _in_finalizer(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:
            self._late_error = error

    def close(self) -> None:
        if self._device is not None:
            self._finish_step()
            self._memory.close()

    def _pass_ended(self) -> None:
        if self.is_idle:
            self._finish_step()
        else:
            self._meter.move(Phase.OUTSIDE)

    def _forward_dropped(self) -> None:
        if self._meter.phase is Phase.OUTSIDE and self.is_idle:
            self._finish_step()

    def _finish_step(self) -> None:
        """Learns from the step that is being measured, if there is one."""
        if (result := self._meter.finish()) is None:
            return
        measured, predicted_bytes = result
        # A trace of allocations does not show the freeing of what was allocated before it began.
        unseen_bytes = 0 if self._memory.is_always_counted else self._early.freed_bytes
        if predicted_bytes is not None:
            step_bytes = measured.peak.least_bytes + sum(self._early) - unseen_bytes
            over_bytes = step_bytes - self._coming_bytes - predicted_bytes
            self._unplanned_bytes = max(self._unplanned_bytes, over_bytes)
        for peak, where in ((measured.peak, "in a step"), (measured.after, _BETWEEN)):
            self._saw_peak(Bounds(*(self._usage.tensors - unseen_bytes + size for size in peak)), where)

    def _saw_peak(self, peak: Bounds, where: str) -> None:
        """Warns of a peak over the share, unless it has warned of one nearly as high."""
        self._report.note_peak(Bounds(*(size and size + self._usage.other for size in peak)))
        if peak.least_bytes > max(self._share_bytes, self._warned_bytes):
            self._warned_bytes = peak.least_bytes + self._part_bytes
            message = (
                f"the process's tensors took {show_bytes(peak.least_bytes)} {where}, where their share is "
                f"{show_bytes(self._share_bytes)}. Later steps take less if any plan can; a smaller batch may help."
            )
            warnings.warn(message, BudgetWarning, stacklevel=2)

    def _out_of_memory(self, error: BudgetError) -> BudgetError:
        """A refusal as an out-of-memory error, with where its budget came from."""
        assert self._device is not None
        held = {"resident": self._usage.known, "outside this process's tensors": max(0, self._usage.other)}
        parts = ", ".join(f"{show_bytes(count)} {what}" for what, count in held.items() if count) or "nothing"
        allocator = " DefaultCPUAllocator: can't allocate memory:" if self._device.type == "cpu" else ""
        message = (
            f"{self._device.type.upper()} out of memory.{allocator} {error}\n"
            f"The budget is {self._share.percent or 100:g}% of {show_bytes(self._device_bytes)}, less {parts}. "
            "Weights, gradients and optimizer state shrink only with sharding, LoRA or a smaller optimizer."
        )
        return OutOfShareError(message, error.minimum_bytes)
