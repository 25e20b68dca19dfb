"""The check by value: compares samples of a replay's tensors with forward's, and raises if they differ.

No list of the places where Python keeps state is complete, but any change that matters shows in the values. Each
replay starts a copy of its samples to the host, which waits for all of them once, as backward ends. A step that is
being captured as a CUDA graph cannot wait, so there the device compares them.
"""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recut.compat.autograd import after_backward, is_in_backward
from recut.compat.direct import call_directly, flatten_together
from recut.compat.tensors import fail_if, host_bytes, is_capturing, running_backward, storage_key
from recut.errors import ReplayError
from recut.runtime.replay.samples import SAMPLE_SIZE, Sample, Source, data_of
from recut.runtime.replay.tolerance import errors_over_limit, kind_of
from recut.runtime.replay.uninitialised import open_gaps

Wording = Callable[[str], ReplayError]  # makes the error, given how a replay differs
_GAVE_UP = (
    " Or Dynamo gave up on its code in between, as it does at a graph break in a loop: then call the model once "
    "before training."
)


def diverged(region: str, is_compiled: bool, how: str) -> ReplayError:
    """The error for a replay that computed something other than its forward did."""
    return ReplayError(
        f"the replay of {region} differs from its forward: {how}. Do not use this backward's gradients. The likely "
        "cause is state that recut cannot rewind and that has changed since forward: an entry of a global container, "
        "a generator in a global, an iterator, a queue, or a tensor that was written through .data. Keep that state "
        "on the module, register it with recut.register_replay_state, or mark the code that reads or writes it with "
        "recut.effect. If a library delivers rows in another order each time, name it as the transport in the "
        f"structure option.{_GAVE_UP if is_compiled else ''}"
    )


class _Pair(NamedTuple):
    """The same elements from both passes."""

    source: Source
    recorded: Tensor
    replayed: Tensor
    defined: Tensor | None  # which of them count, if not all
    stream: torch.Stream | None = None  # the one that took them, on an accelerator


class ValueCheck:
    """Collects what one replay computed, beside forward's samples."""

    def __init__(self, error: Wording, is_unpadded: Tensor | None = None, is_lossy: bool = False) -> None:
        """With `is_lossy`, the replay starts from quantized results."""
        self._error, self._is_unpadded, self._is_lossy = error, is_unpadded, is_lossy
        self._pairs: dict[Hashable, _Pair] = {}

    def compare(self, sample: Sample | None, tensor: Tensor) -> None:
        """Adds the replay's counterpart of a sample."""
        if sample is None:
            return
        defined = None
        if sample.gaps and (gaps := open_gaps(sample.gaps)):
            is_padding = all(gap.is_padding for gap in gaps)
            defined = self._is_unpadded if sample.defined is None and is_padding else sample.defined
            if defined is None:
                return
        data = data_of(tensor)
        if data is None or (key := (sample, storage_key(data), data.storage_offset())) in self._pairs:
            return
        if (replayed := sample.retake(data)) is not None:
            stream = None if data.is_cpu else torch.accelerator.current_stream(data.device)
            self._pairs[key] = _Pair(sample.source, sample.values, replayed, defined, stream)

    def conclude(self, is_urgent: bool = False) -> None:
        """Raises if anything differs: at once if it `is_urgent`, and otherwise as the running backward ends."""
        pairs, self._pairs = list(self._pairs.values()), {}
        devices = {pair.source.device for pair in pairs}
        if captured := set(filter(is_capturing, devices)):
            call_directly(self._assert_on_device, [pair for pair in pairs if pair.source.device in captured])
        elif pairs:
            verdicts = _Verdicts() if is_urgent or not is_in_backward() else _Verdicts.of_running_backward()
            call_directly(verdicts.add, pairs, self._error, self._is_lossy)
            if not verdicts.is_queued:
                verdicts.read()

    def _assert_on_device(self, pairs: list[_Pair]) -> None:
        fail_if(_judge(pairs, self._is_lossy).any(), f"recut: {self._error('it computed other values')}")


def _judge(pairs: list[_Pair], is_lossy: bool) -> Tensor:
    """Sorts the pairs by kind, and gives the error of each that is over its limit."""
    pairs.sort(key=lambda pair: kind_of(pair.source))
    parts = [*(pair.recorded for pair in pairs), *(pair.replayed for pair in pairs)]
    values = flatten_together([(part.real + part.imag if part.is_complex() else part).float() for part in parts])
    counted = torch.ones(len(pairs), SAMPLE_SIZE, dtype=torch.bool, device=values.device)
    for index, pair in enumerate(pairs):
        if pair.defined is not None:
            counted[index] = pair.defined.view(-1)
    return errors_over_limit(values.view(2, -1, SAMPLE_SIZE), counted, [pair.source for pair in pairs], is_lossy)


class _Comparison:
    """One replay's pairs on their way to the host, in one copy for each dtype. It holds no memory of a device."""

    def __init__(self, pairs: Sequence[_Pair], error: Wording, is_lossy: bool) -> None:
        self._sources, self._error, self._is_lossy = [pair.source for pair in pairs], error, is_lossy
        groups = collections.defaultdict(list)
        for index, pair in enumerate(pairs):
            groups[pair.stream, pair.source.dtype].append(index)
        self._copies: list[tuple[list[int], Tensor]] = []
        self._masks: dict[int, Tensor] = {}
        for (stream, _), indices in groups.items():
            with stream or contextlib.nullcontext():  # the replay may have stopped before it joined a side stream
                parts = [*(pairs[index].recorded for index in indices), *(pairs[index].replayed for index in indices)]
                self._copies.append((indices, flatten_together(parts).to("cpu", non_blocking=True)))
                masks = {id(mask): mask for index in indices if (mask := pairs[index].defined) is not None}
                copied = {key: mask.to("cpu", non_blocking=True) for key, mask in masks.items()}
                self._masks |= {index: copied[key] for index in indices if (key := id(pairs[index].defined)) in copied}
        self.streams = {stream for stream, _ in groups if stream is not None}

    def failure(self) -> ReplayError | None:
        """Once the copies have arrived: the error for the first pair that differs by more than rounding."""
        contents = (host_bytes(values) for _, values in self._copies)
        if all(content.endswith(content[: len(content) // 2]) for content in contents):  # as with most kernels
            return None
        found = {
            index: _Pair(self._sources[index], recorded, replayed, self._masks.get(index))
            for indices, values in self._copies
            for index, recorded, replayed in zip(indices, *values.view(2, -1, SAMPLE_SIZE), strict=True)
        }
        pairs = [found[index] for index in sorted(found)]
        errors = array.array("f", host_bytes(_judge(pairs, self._is_lossy)))
        differing = (f"{pair.source} is off by {error:.1%}" for pair, error in zip(pairs, errors, strict=True) if error)
        return next(map(self._error, differing), None)


class _Verdicts:
    """The comparisons that one backward has begun."""

    def __init__(self, is_queued: bool = False) -> None:
        self.is_queued = is_queued
        self._waiting: list[_Comparison] = []
        self._failure: ReplayError | None = None

    @staticmethod
    def of_running_backward() -> _Verdicts:
        """Those that will be read when it ends. The engine holds them until then, even if backward fails."""
        if (verdicts := _QUEUED.get(running_backward())) is None:
            verdicts = _QUEUED[running_backward()] = _Verdicts(is_queued=True)
            # In two steps, so that the callbacks of DDP and FSDP run first and leave them ready for another step.
            after_backward(functools.partial(after_backward, verdicts.read))
        return verdicts

    def add(self, pairs: Sequence[_Pair], error: Wording, is_lossy: bool) -> None:
        """Starts a comparison. On the CPU it ends at once, but it raises only later, since other ranks go on."""
        if (comparison := _Comparison(pairs, error, is_lossy)).streams:
            self._waiting.append(comparison)
        else:
            self._failure = self._failure or comparison.failure()

    def read(self) -> None:
        """Waits for the device, and raises for the first difference."""
        for stream in {stream for comparison in self._waiting for stream in comparison.streams}:
            stream.synchronize()
        for comparison in self._waiting:
            self._failure = self._failure or call_directly(comparison.failure)
        if self._failure is not None:
            self._failure.is_after_backward = self.is_queued
            raise copy.copy(self._failure)  # or its traceback would hold it through this frame


_QUEUED: weakref.WeakValueDictionary[int, _Verdicts] = weakref.WeakValueDictionary()  # by backward
