"""The geometry of the page's two charts, in the units of their SVG. The template draws it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recut.dumps.dump import Dump
from recut.errors import show_bytes
from recut.offline.replan import ComparedPlan
from recut.offline.timeline import Timeline

WIDTH, HEIGHT = 560, 270

_MAX_COLUMNS = 560
_LABEL_HEIGHT, _LETTER_WIDTH = 14, 6.4
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


@dataclass(frozen=True)
class Axis:
    """A range of round numbers. `unit` is how many of the data's units make one of the ticks'."""

    title: str
    ticks: list[float]
    unit: float

    def share(self, number: float) -> float:
        """How far along the axis a number lies, from 0 to 1."""
        return (number / self.unit - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Column(NamedTuple):
    """One or more kernels of the timeline, shown by the highest."""

    kind: str
    height: float
    tip: str


class Point(NamedTuple):
    """One or more plans that fall together on the frontier, with the place of their label."""

    x: float
    y: float
    label: str
    label_x: float
    label_y: float
    tip: str
    own: bool


@dataclass(frozen=True)
class MemoryChart:
    """`backward` and `peak` are positions among the columns."""

    axis: Axis
    columns: list[Column]
    backward: int
    peak: int
    budget_y: float | None


@dataclass(frozen=True)
class FrontierChart:
    """Added time against peak. Each curve is a staircase: a budget between two plans gets the slower."""

    peaks: Axis
    times: Axis
    curves: dict[str, list[tuple[float, float]]]
    points: list[Point]


def memory_chart(dump: Dump, timeline: Timeline) -> MemoryChart:
    """The bytes held at each kernel."""
    moments, budget = timeline.moments, dump.options.budget
    # A budget far above the peak would flatten the picture.
    limit = budget if isinstance(budget, int) and budget <= 2 * dump.plan.peak_bytes else None
    axis = _bytes_axis("held", max(dump.plan.peak_bytes, limit or 0))
    stride = max(1, math.ceil(len(moments) / _MAX_COLUMNS))
    highest = [max(moments[at : at + stride], key=lambda m: m.bytes) for at in range(0, len(moments), stride)]
    columns = []
    for moment in highest:
        op = timeline.graph.ops[moment.op]
        kind = "replay" if moment.replays else "backward" if moment.backward else "forward"
        tip = f"{show_bytes(moment.bytes)} in the {kind} of {dump.graph.path(op) or 'the model'} ({op.target})"
        columns.append(Column(kind, round(HEIGHT * axis.share(moment.bytes), 1), tip))
    peak = max(range(len(highest)), key=lambda at: (highest[at].bytes, highest[at].backward), default=0)
    budget_y = None if limit is None else HEIGHT * (1 - axis.share(limit))
    return MemoryChart(axis, columns, sum(not moment.backward for moment in highest), peak, budget_y)


def frontier_chart(plans: Sequence[ComparedPlan], curves: Mapping[str, Sequence[tuple[int, int]]]) -> FrontierChart:
    """The named plans among the budgets' curves. The first plan is the one with no recompute; the last, the dump's."""
    base_ns = max(1, plans[0].step_ns)
    every = [*((plan.peak_bytes, plan.step_ns) for plan in plans), *itertools.chain(*curves.values())]
    added = [ns / base_ns - 1 for _, ns in every]
    peaks = _bytes_axis("peak", max(peak for peak, _ in every))
    times = _axis("added time, %", min(0.0, round(min(added), 2)), max(0.01, *added), 0.01)

    def place(peak: int, ns: int) -> tuple[float, float]:
        return round(WIDTH * peaks.share(peak), 1), round(HEIGHT * (1 - times.share(ns / base_ns - 1)), 1)

    together: dict[tuple[float, float], list[ComparedPlan]] = {}
    for plan in plans:
        together.setdefault(place(plan.peak_bytes, plan.step_ns), []).append(plan)
    points, taken = [], [(x - 5, y, 10.0) for x, y in together]
    for (x, y), some in together.items():
        label = " = ".join(plan.name for plan in some)
        tip = f"{label}: {show_bytes(some[0].peak_bytes)}, {some[0].added_time:+.1%}"
        points.append(Point(x, y, label, *_free_place(x, y, label, taken), tip, some[-1] is plans[-1]))
    return FrontierChart(peaks, times, {name: [place(*p) for p in curve] for name, curve in curves.items()}, points)


def _free_place(x: float, y: float, label: str, taken: list[tuple[float, float, float]]) -> tuple[float, float]:
    """The left end and middle height of a label near a point. It joins `taken`, which holds those and a width."""
    width = _LETTER_WIDTH * len(label)
    sides = [left for left in (x + 8, x - 8 - width) if 0 <= left <= WIDTH - width] or [max(0, WIDTH - width)]
    heights = [y - 9 + _LABEL_HEIGHT * step for step in (0, -1, 1, -2, 2, -3, 3, -4, -5)]
    places = [(left, middle) for middle in heights if -10 < middle < HEIGHT - 5 for left in sides] or [(sides[0], y)]

    def overlaps(place: tuple[float, float]) -> int:
        return sum(abs(place[1] - m) < _LABEL_HEIGHT - 1 and -width < place[0] - left < w for left, m, w in taken)

    left, middle = min(places, key=overlaps)
    taken.append((left, middle, width))
    return left, middle


def _bytes_axis(what: str, most: int) -> Axis:
    power = max(0, most.bit_length() - 2) // 10
    return _axis(f"{what}, {_UNITS[power]}", 0, max(1, most), 1024**power)


def _axis(title: str, least: float, most: float, unit: float) -> Axis:
    """About five ticks, 1, 2 or 5 times a power of ten apart."""
    rough = (most - least) / unit / 7
    step = next(s for digit in (1, 2, 5, 10) if (s := digit * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first, last = math.floor(least / unit / step), math.ceil(most / unit / step)
    return Axis(title, [count * step for count in range(first, last + 1)], unit)
