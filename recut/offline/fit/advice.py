"""Finds changes with which a job would fit. Each is traced and planned before it is offered."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.offline.fit.cards import CARDS
from recut.offline.fit.estimate import Estimate, FitAnswer
from recut.offline.fit.job import AttentionKernel, Job, Optimizer, Precision, Sharding
from recut.offline.fit.memory import usable_bytes
from recut.offline.fit.models import ModelSource
from recut.offline.trace import Progress

_LORA_RANK = 16
_GPU_COUNTS = [1 << power for power in range(1, 11)]
_LENGTHS = [eighths << power for power in range(2, 22) for eighths in range(8, 16)]  # from 32, eight to each doubling
_INTERPOLATIONS = 4  # after which a search bisects


@dataclass(frozen=True)
class Suggestion:
    """Flags to add to the command, with which the job fits."""

    flags: str
    reason: str
    peak_bytes: int
    added_time: float


def suggest(source: ModelSource, job: Job, answer: FitAnswer, progress: Progress) -> list[Suggestion]:
    """Single changes that make a job fit. Where LoRA or flash attention is not enough, it is joined with another."""
    advisor = _Advisor(source, job, progress)
    found: list[Suggestion | None] = []
    for find in (advisor.smaller_inputs, advisor.cheaper_state, advisor.other_kernels, advisor.lora, advisor.hardware):
        with contextlib.suppress(DumpError, OptionError):  # the model cannot be built or traced with such a change
            for suggestion in find(answer):
                found.append(suggestion)
    return [suggestion for suggestion in found if suggestion is not None]


class _Advisor:
    def __init__(self, source: ModelSource, job: Job, progress: Progress) -> None:
        self._source, self._job, self._progress = source, job, progress

    def smaller_inputs(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        yield self._largest_inputs("", answer.budget_bytes - answer.step_peak_bytes)

    def cheaper_state(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        if self._job.optimizer is Optimizer.ADAMW:
            yield self._offer("8-bit optimizer state", optimizer=Optimizer.ADAMW_8BIT)
        if self._job.precision in (Precision.FP32, Precision.MIXED) and not self._job.is_before_ampere:
            yield self._offer("BF16 weights", precision=Precision.BF16)

    def other_kernels(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        if not self._estimate().has_room:
            return
        if self._job.gpus == 1 and not self._job.compile:
            yield self._offer("one compiled graph", compile=True)
        if self._source.may_use_flash(self._job):
            yield self._offer("flash attention", attention=AttentionKernel.FLASH)

    def lora(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        if self._job.lora is None:
            lora = {"lora": _LORA_RANK}
            yield (
                self._offer("LoRA", **lora)
                or self._largest_inputs("LoRA, at ", self._estimate(**lora).spare_bytes(), **lora)
                or self._fewest_gpus("LoRA, on ", **lora)
            )

    def hardware(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        yield self._fewest_gpus("")
        if self._job.card.device == "cuda":
            large = (card for card in CARDS if usable_bytes(self._with(card=card)) > answer.peak_bytes)
            if card := min(large, key=lambda it: it.memory_bytes, default=None):
                yield self._offer("the smallest card that holds it", card=card)

    def _with(self, **changes: Any) -> Job:
        return dataclasses.replace(self._job, **changes)

    def _estimate(self, **changes: Any) -> Estimate:
        job = self._with(**changes)
        return Estimate(job, self._source.traced(job))

    def _offer(self, reason: str, **changes: Any) -> Suggestion | None:
        flags = " ".join(_flag(name, value) for name, value in changes.items() if value != getattr(self._job, name))
        if not (estimate := self._estimate(**changes)).has_room:
            return None
        self._progress(f"planning with {flags}")
        answer = estimate.answer()
        return Suggestion(flags, reason, answer.peak_bytes, answer.added_time) if answer.fits else None

    def _largest_inputs(self, prefix: str, spare_bytes: int, **changes: Any) -> Suggestion | None:
        """The largest batch; or, if not even one sequence fits, the greatest length for one."""
        batch, seq, estimate = self._job.batch or 1, self._job.seq, self._estimate(**changes)
        if not estimate.has_room:
            return None

        @functools.cache
        def spare_at(at_batch: int, at_seq: int | None) -> int:
            if (at_batch, at_seq) == (batch, seq):
                return spare_bytes
            return self._estimate(**changes, batch=at_batch, seq=at_seq).spare_bytes()

        if largest := _largest(range(1, batch), batch, estimate.budget_bytes, lambda it: spare_at(it, seq)):
            return self._offer(f"{prefix}the largest batch", **changes, batch=largest)
        lengths = [length for length in _LENGTHS if length < (seq or 0)]
        if seq and (longest := _largest(lengths, seq, estimate.budget_bytes, functools.partial(spare_at, 1))):
            return self._offer(f"{prefix}the longest sequence", **changes, batch=1, seq=longest)
        return None

    def _fewest_gpus(self, prefix: str, **changes: Any) -> Suggestion | None:
        changes |= {"sharding": Sharding.FSDP, "compile": False}
        counts = [it for it in _GPU_COUNTS if it >= self._job.gpus and it > self._job.shards]
        counts = [it for it in counts if self._estimate(**changes, gpus=it).has_room]
        for tried, count in enumerate(counts):
            if found := self._offer(f"{prefix}the fewest GPUs, with FSDP", **changes, gpus=count):
                return found
            if not tried and self._estimate(**changes, gpus=counts[-1]).spare_bytes() < 0:
                break
        return None


def _largest(sizes: Sequence[int], failed: int, room_bytes: int, spare_at: Callable[[int], int]) -> int | None:
    """The last of some ascending sizes that leaves bytes to spare. `failed` leaves none, and a size of 0 leaves all.

    Memory is nearly linear in a size, so the line through the last two trials usually lands beside the answer.
    """
    trials, low, high = [(0, room_bytes), (failed, spare_at(failed))], -1, len(sizes)
    while high - low > 1:
        (before, spare_before), (last, spare) = trials[-2:]
        at = (low + high) // 2
        if len(trials) < 2 + _INTERPOLATIONS and spare != spare_before:
            guess = last - spare * (last - before) / (spare - spare_before)
            at = min(max(bisect.bisect_right(sizes, guess) - 1, low + 1), high - 1)
        trials.append((sizes[at], spare_at(sizes[at])))
        low, high = (at, high) if trials[-1][1] >= 0 else (low, at)
    return sizes[low] if low >= 0 else None


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--gpu {value.name}" if name == "card" else f"--{name} {getattr(value, 'value', value)}"
