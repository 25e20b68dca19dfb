"""Measures a step from its first call of the model until its last backward returns."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

from recut.runtime.controller.memory import DeviceMemory, Span

_REMEMBERED = 16  # steps, so that a teacher that runs only in some of them is still allowed for


class Bounds(NamedTuple):
    """A number of bytes that is known only so closely."""

    least_bytes: int = 0
    most_bytes: int = 0


class Measured(NamedTuple):
    """What one step took."""

    peak: Bounds  # above what was resident
    outside: Bounds  # the most that code between a call's return and its backward added, such as a loss or a teacher
    after: Bounds  # above what was resident, if counting went on past the step
    in_flight: int


# Is told of the step that a call was part of. Returns the peak that its plan would now predict, if it can tell.
Listener = Callable[[Measured], int | None]


class OutsideMemory:
    """What is known of `Measured.outside` for inputs of one size. It is taken to be no more than `limit_bytes`."""

    def __init__(self, limit_bytes: int | None = None) -> None:
        self._least_bytes, self._limit_bytes = 0, limit_bytes
        self._recent: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self.bounds, self.is_measured = Bounds(), False

    def learn(self, outside: Bounds, is_full_size: bool, tolerance_bytes: int) -> None:
        """Smaller inputs can show only that it takes more. It falls only by over `tolerance_bytes`."""
        self._least_bytes = max(self._least_bytes, outside.least_bytes)
        if is_full_size:
            self._recent.append(min(outside.most_bytes, self._limit_bytes or outside.most_bytes))
        if self._recent:
            most_bytes = max(self._least_bytes, *self._recent)
            if not self.is_measured or not 0 <= self.bounds.most_bytes - most_bytes <= tolerance_bytes:
                self.bounds, self.is_measured = Bounds(self._least_bytes, most_bytes), True


class Phase(enum.Enum):
    """What is running."""

    MODEL = enum.auto()  # its forward or its backward
    OUTSIDE = enum.auto()  # other code, while a forward waits for its backward
    AFTER = enum.auto()  # the step is over, but counting could not be stopped from the thread that ended it


class StepMeter:
    """Divides a step into spans, each of one phase."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._phases: list[Phase] = []  # for each span so far
        self._listeners: list[Listener] = []
        self._in_flight = 0  # the most so far; 0 until a backward begins

    @property
    def phase(self) -> Phase | None:
        """None if no step is being measured."""
        return self._phases[-1] if self._phases else None

    def call_began(self, listener: Listener, may_start: bool) -> None:
        if self._phases:
            self.move(Phase.MODEL)
        elif may_start and self._memory.start():
            self._phases, self._in_flight = [Phase.MODEL], 0
        if self._phases:
            self._listeners.append(listener)

    def backward_began(self, in_flight: int) -> None:
        self._in_flight = max(self._in_flight, in_flight)
        self.move(Phase.MODEL)

    def move(self, phase: Phase) -> None:
        if self._phases:
            self._memory.mark()
            self._phases.append(phase)

    def finish(self) -> tuple[Measured, int | None] | None:
        """What the step took, and the peak that was predicted. None if it cannot end here, or was not seen whole."""
        if not self._phases:
            return None
        if (spans := self._memory.stop()) is None:
            self.move(Phase.AFTER)
            return None
        phases, listeners, self._phases, self._listeners = self._phases, self._listeners, [], []
        if len(spans) != len(phases):  # another thread ran a part of the step
            return None
        if not self._in_flight:  # with no backward it was no step, and only its peak matters
            phases, listeners = [Phase.AFTER] * len(phases), []
        level, pairs = spans[0].start_bytes, list(zip(spans, phases, strict=True))
        measured = Measured(
            _highest((span, level) for span, phase in pairs if phase is not Phase.AFTER),
            _highest((span, span.start_bytes) for span, phase in pairs if phase is Phase.OUTSIDE),
            _highest((span, level) for span, phase in pairs if phase is Phase.AFTER),
            self._in_flight,
        )
        predicted = [listener(measured) for listener in listeners]
        return measured, None if None in predicted else max(filter(None, predicted), default=None)


def _highest(spans: Iterable[tuple[Span, int]]) -> Bounds:
    """The highest of some spans' peaks, each above a level of its own."""
    peaks = [Bounds(span.least_bytes - level, span.most_bytes - level) for span, level in spans]
    return Bounds(max([0, *(peak.least_bytes for peak in peaks)]), max([0, *(peak.most_bytes for peak in peaks)]))
