"""Finds a job's longest sequence, and changes with which it would fit. Each is planned before it is offered."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.offline.fit.cards import CARDS
from recut.offline.fit.estimate import Estimate, Outcome
from recut.offline.fit.job import AttentionKernel, Optimizer, Precision, Quantization, Sharding
from recut.offline.fit.memory import usable_bytes

LONGEST = 1 << 22
_LORA_RANK = 16
_GPU_COUNTS = [1 << power for power in range(1, 11)]
_LENGTHS = [steps << power for power in range(1, 18) for steps in range(16, 32)]  # 16 to each doubling
_TRUST = 0.25  # a peak follows its curve closely this near a length that was tried
_NEAR = 2  # provided that the two trials behind the curve are within this ratio
_USUAL_GAIN = 6  # in length over stock checkpointing; a good start saves planning blocks at other lengths
_GUESSES = 4  # after which a search bisects


@dataclass(frozen=True)
class Suggestion:
    """Flags to add to the command, with which the job fits."""

    flags: str
    reason: str
    peak_bytes: int
    added_time: float


class Advisor:
    """Tries other sizes and settings of one job."""

    def __init__(self, estimate: Estimate) -> None:
        self._job, self._estimate, self._progress = estimate.job, estimate.changed, estimate.models.progress

    def longest(self, outcome: Outcome) -> tuple[int | None, int | None]:
        """About the longest sequence with recut, and with stock checkpointing. It is 0 if none fits."""
        if self._job.seq is None:
            return None, None
        self._progress("planning for the longest sequence")
        try:
            stock = self._search("seq", lengths := self._sizes("seq", {}), None, Estimate.stock_bytes, _TRUST, {})
            start = min(max(_USUAL_GAIN * stock, self._job.seq), lengths[-1]) if outcome.fits else None
            own = self._largest_planned("seq", start)
            return max(own, self._job.seq if outcome.fits else 0), stock
        except DumpError:  # the model runs at one length only
            return None, None

    def suggestions(self, outcome: Outcome) -> list[Suggestion]:
        """Single changes that make the job fit. Where LoRA is not enough, it is joined with another."""
        found: list[Suggestion | None] = []
        for offers in (self._smaller_inputs(""), self._cheaper_state(), self._lora(), self._hardware(outcome)):
            with contextlib.suppress(DumpError, OptionError):  # the model cannot be built or run with such a change
                for suggestion in offers:
                    found.append(suggestion)
        return list(filter(None, found))

    def _smaller_inputs(self, prefix: str, **changes: Any) -> Iterator[Suggestion | None]:
        """The largest batch; or, if not even one sequence fits, the greatest length for one."""
        if self._job.batch != 1 and (batch := self._largest_planned("batch", **changes)):
            yield self._offer(f"{prefix}the largest batch", **changes, batch=batch)
        elif self._job.seq and (seq := self._largest_planned("seq", **changes, batch=1)):
            yield self._offer(f"{prefix}about the longest sequence", **changes, batch=1, seq=seq)

    def _cheaper_state(self) -> Iterator[Suggestion | None]:
        job, model = self._job, self._estimate().model
        if job.optimizer is Optimizer.ADAMW:
            yield self._offer("8-bit optimizer state", optimizer=Optimizer.ADAMW_8BIT)
        if job.precision in (Precision.FP32, Precision.MIXED) and not job.card.is_before_ampere:
            yield self._offer("BF16 weights", precision=Precision.BF16)
        if self._estimate().has_room and model.source.may_use_flash(model.built):
            yield self._offer("flash attention", attention=AttentionKernel.FLASH)
        if job.lora and model.built.quantization is Quantization.NONE:
            yield self._offer("4-bit weights", quantize=Quantization.NF4)

    def _lora(self) -> Iterator[Suggestion | None]:
        if self._job.lora is None:
            yield (
                self._offer("LoRA", lora=_LORA_RANK)
                or next(self._smaller_inputs("LoRA, at ", lora=_LORA_RANK), None)
                or self._offer("QLoRA", lora=_LORA_RANK, quantize=Quantization.NF4)
                or self._fewest_gpus("LoRA, on ", lora=_LORA_RANK)
            )

    def _hardware(self, outcome: Outcome) -> Iterator[Suggestion | None]:
        yield self._fewest_gpus("")
        if self._job.card.device == "cuda":
            able = (card for card in CARDS if self._job.card.is_before_ampere or not card.is_before_ampere)
            jobs = (dataclasses.replace(self._job, card=card) for card in able)
            large = (job.card for job in jobs if usable_bytes(job) > outcome.peak_bytes)
            if card := min(large, key=lambda card: card.memory_bytes, default=None):
                yield self._offer("the smallest card that holds it", card=card)

    def _may_fit(self, **changes: Any) -> bool:
        estimate = self._estimate(**changes)
        return estimate.has_room and estimate.first_step_bytes() <= estimate.usable_bytes

    def _offer(self, reason: str, **changes: Any) -> Suggestion | None:
        flags = " ".join(_flag(name, value) for name, value in changes.items() if value != getattr(self._job, name))
        if "card" in changes and self._job.card not in CARDS:  # the command has a --memory, which outranks any --gpu
            flags += f" --memory {changes['card'].memory_bytes >> 20}MiB"
        if not self._may_fit(**changes):
            return None
        self._progress(f"planning with {flags}")
        outcome = self._estimate(**changes).outcome()
        return Suggestion(flags, reason, outcome.peak_bytes, outcome.added_time) if outcome.fits else None

    def _fewest_gpus(self, prefix: str, **changes: Any) -> Suggestion | None:
        job, changes = self._job, changes | {"sharding": Sharding.FSDP, "compile": False}
        counts = [count * job.ep for count in (1, *_GPU_COUNTS) if count * job.ep >= max(job.gpus, job.shards + 1)]
        offers = (self._offer(f"{prefix}the fewest GPUs, with FSDP", **changes, gpus=count) for count in counts)
        return next(filter(None, offers), None) if counts and self._may_fit(**changes, gpus=counts[-1]) else None

    def _largest_planned(self, axis: str, start: int | None = None, **changes: Any) -> int:
        """The first step's peak is quick to find and near the lowest, so it gives the size at which plans start."""
        sizes = self._sizes(axis, changes)
        most = self._search(axis, sizes, start, Estimate.first_step_bytes, _TRUST, changes)
        sizes = sizes[: bisect.bisect_right(sizes, most)]
        return most and self._search(axis, sizes, most, Estimate.low_bytes, 0, changes)

    def _sizes(self, axis: str, changes: dict[str, Any]) -> Sequence[int]:
        job, model = self._estimate(**changes).job, self._estimate(**changes).model
        if axis == "batch":
            return range(1, (job.batch or 1) + 1)
        shortest, longest = model.source.lengths(model.built, job)
        return [*(length for length in _LENGTHS if shortest <= length < (longest or LONGEST)), longest or LONGEST]

    def _search(
        self,
        axis: str,
        sizes: Sequence[int],
        start: int | None,
        peak_of: Callable[[Estimate], int],
        trust: float,
        changes: dict[str, Any],
    ) -> int:
        own = self._estimate(**changes)
        if not own.has_room:
            return 0

        def peak_at(size: int) -> int:
            return peak_of(self._estimate(**changes | {axis: size})) - own.resident_bytes

        start, room_bytes = start or getattr(own.job, axis), own.usable_bytes - own.resident_bytes
        return largest(sizes, start, room_bytes, peak_at, trust if axis == "seq" else 0)


def largest(sizes: Sequence[int], start: int, room_bytes: int, peak_at: Callable[[int], int], trust: float) -> int:
    """The last of some ascending sizes whose peak is within the room, or 0.

    Trials are slow, so each after `start` is guessed from the last two. A guess that is within the share `trust` of the
    last trial is taken without one of its own.
    """
    trials, low, high = list[tuple[int, int]](), 0, len(sizes)  # the sizes from `low` up to `high` are undecided
    size, found = start, 0
    while True:
        trials.append((size, peak_at(size)))
        if trials[-1][1] <= room_bytes:
            found, low = size, bisect.bisect_right(sizes, size)
        else:
            high = bisect.bisect_left(sizes, size)
        if low >= high:
            return found
        at = bisect.bisect_right(sizes, float(room_bytes), low, high, key=_peak_curve(trials[-2:])) - 1
        guess = sizes[at] if at >= low else found
        is_local = len(trials) > 1 and size / _NEAR <= trials[-2][0] <= size * _NEAR
        if is_local and abs(guess - size) < trust * size:
            return guess
        size = sizes[max(at, low) if len(trials) <= _GUESSES else (low + high) // 2]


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
