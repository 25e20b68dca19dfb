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
from recut.offline.replan import Progress

_LORA_RANK = 16
_GPU_COUNTS = [1 << power for power in range(1, 11)]
_LENGTHS = [eighths << power for power in range(2, 22) for eighths in range(8, 16)]  # from 32, eight to each doubling
_GUESSES = 4  # after which a search bisects
_MOST_COMPILED_GAIN = 3  # compiling is slow to trace, and is tried only if the peak is within this many budgets


@dataclass(frozen=True)
class Suggestion:
    """Flags to add to the command, with which the job fits."""

    flags: str
    reason: str
    peak_bytes: int
    added_time: float


def suggest(source: ModelSource, job: Job, answer: FitAnswer, progress: Progress) -> list[Suggestion]:
    """Single changes that make a job fit. Where LoRA is not enough, it is joined with another."""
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
        yield self._largest_inputs("", answer.step_peak_bytes)

    def cheaper_state(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        if self._job.optimizer is Optimizer.ADAMW:
            yield self._offer("8-bit optimizer state", optimizer=Optimizer.ADAMW_8BIT)
        if self._job.precision in (Precision.FP32, Precision.MIXED) and not self._job.card.is_before_ampere:
            yield self._offer("BF16 weights", precision=Precision.BF16)

    def other_kernels(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        if not self._estimate().has_room:
            return
        is_near = answer.step_peak_bytes <= _MOST_COMPILED_GAIN * answer.budget_bytes
        if is_near and self._job.gpus == 1 and not self._job.compile:
            yield self._offer("one compiled graph", compile=True)
        if self._source.may_use_flash(self._job):
            yield self._offer("flash attention", attention=AttentionKernel.FLASH)

    def lora(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        if self._job.lora is None:
            lora = {"lora": _LORA_RANK}
            yield (
                self._offer("LoRA", **lora)
                or self._largest_inputs("LoRA, at ", self._estimate(**lora).lowest_peak_bytes(), **lora)
                or self._fewest_gpus("LoRA, on ", **lora)
            )

    def hardware(self, answer: FitAnswer) -> Iterator[Suggestion | None]:
        yield self._fewest_gpus("")
        if self._job.card.device == "cuda":
            able = (card for card in CARDS if self._job.card.is_before_ampere or not card.is_before_ampere)
            large = (card for card in able if usable_bytes(self._with(card=card)) > answer.peak_bytes)
            if card := min(large, key=lambda it: it.memory_bytes, default=None):
                yield self._offer("the smallest card that holds it", card=card)

    def _with(self, **changes: Any) -> Job:
        return dataclasses.replace(self._job, **changes)

    def _estimate(self, **changes: Any) -> Estimate:
        job = self._with(**changes)
        return Estimate(job, self._source.traced(job))

    def _offer(self, reason: str, **changes: Any) -> Suggestion | None:
        flags = " ".join(_flag(name, value) for name, value in changes.items() if value != getattr(self._job, name))
        if "card" in changes and self._job.card not in CARDS:  # the command has a --memory, which outranks any --gpu
            flags += f" --memory {changes['card'].memory_bytes >> 20}MiB"
        if not (estimate := self._estimate(**changes)).has_room:
            return None
        self._progress(f"planning with {flags}")
        answer = estimate.answer()
        return Suggestion(flags, reason, answer.peak_bytes, answer.added_time) if answer.fits else None

    def _largest_inputs(self, prefix: str, peak_bytes: int, **changes: Any) -> Suggestion | None:
        """The largest batch; or, if not even one sequence fits, the greatest length for one."""
        batch, seq, estimate = self._job.batch or 1, self._job.seq, self._estimate(**changes)
        if not estimate.has_room:
            return None

        # The inputs grow too, so here they count with the step.
        input_bytes = self._source.traced(self._with(**changes)).input_bytes
        room_bytes, peak_bytes = estimate.budget_bytes + input_bytes, peak_bytes + input_bytes

        def peak_at(at_batch: int, at_seq: int | None) -> int:
            smaller = self._estimate(**changes, batch=at_batch, seq=at_seq)
            return smaller.lowest_peak_bytes() + room_bytes - smaller.budget_bytes

        # One sequence needs at least its share of the batch's peak.
        batches = range(1, batch) if peak_bytes // batch <= room_bytes else ()
        if largest := _largest(batches, (batch, peak_bytes), room_bytes, lambda it: peak_at(it, seq), is_exact=True):
            return self._offer(f"{prefix}the largest batch", **changes, batch=largest)
        lengths, failed = (
            [it for it in _LENGTHS if it < (seq or 0)],
            (seq or 1, max(room_bytes + 1, peak_bytes // batch)),
        )
        if longest := _largest(lengths, failed, room_bytes, functools.partial(peak_at, 1), is_exact=False):
            return self._offer(f"{prefix}about the longest sequence", **changes, batch=1, seq=longest)
        return None

    def _fewest_gpus(self, prefix: str, **changes: Any) -> Suggestion | None:
        changes |= {"sharding": Sharding.FSDP, "compile": False}
        counts = [it for it in _GPU_COUNTS if it >= self._job.gpus and it > self._job.shards]
        counts = [it for it in counts if self._estimate(**changes, gpus=it).has_room]
        for tried, count in enumerate(counts):
            if found := self._offer(f"{prefix}the fewest GPUs, with FSDP", **changes, gpus=count):
                return found
            if not tried and not self._estimate(**changes, gpus=counts[-1]).fits():
                break
        return None


def _largest(
    sizes: Sequence[int], failed: tuple[int, int], room_bytes: int, peak_at: Callable[[int], int], is_exact: bool
) -> int | None:
    """The last of some ascending sizes whose peak is within the room. `failed` is a size that is not, with its peak.

    Each trial takes a trace, so the next is guessed from the last two. Unless `is_exact`, a guess may end the search.
    """
    trials, low, high = [failed], -1, len(sizes)
    while high - low > 1:
        at = (low + high) // 2
        if len(trials) <= _GUESSES:
            guess = bisect.bisect_right(sizes, float(room_bytes), low + 1, high, key=_peak_curve(trials[-2:])) - 1
            if guess == low >= 0 and len(trials) > 2 and not is_exact:
                break
            at = max(guess, low + 1)
        trials.append((sizes[at], peak_at(sizes[at])))
        low, high = (at, high) if trials[-1][1] <= room_bytes else (low, at)
    return sizes[low] if low >= 0 else None


def _peak_curve(trials: Sequence[tuple[int, int]]) -> Callable[[int], float]:
    """The peak at any size. It is a parabola if it grows faster than the size, as with attention, and else a line."""
    (first, first_peak), (last, last_peak) = trials[0], trials[-1]
    if first == last:
        return lambda size: last_peak * size / last
    if (bend := (last_peak / last - first_peak / first) / (last - first)) > 0:
        return lambda size: size * (last_peak / last + bend * (size - last))
    return lambda size: last_peak + (last_peak - first_peak) * (size - last) / (last - first)


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--gpu {value.name}" if name == "card" else f"--{name} {getattr(value, 'value', value)}"
