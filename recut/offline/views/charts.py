"""The data of the page's charts. Every figure is worded here, so that the page rounds each in one way."""

from __future__ import annotations

import math
from typing import Any

from recut.dumps.dump import Dump
from recut.offline.timeline import Timeline
from recut.offline.views.choices import Choices, OtherPlan
from recut.offline.views.text import show_share
from recut.partitioner.clocks import COMPUTE, HOST_LINK, INTERCONNECT, Clocks
from recut.partitioner.describe import spell
from recut.quantities import BYTE_UNITS, show_peak, show_time

_MAX_COLUMNS = 240


def memory_chart(dump: Dump, timeline: Timeline) -> dict[str, Any]:
    """The bytes held at each kernel. Where there are many, a column stands for several and shows the highest."""
    kernels, peak = timeline.peak.kernels, dump.plan.peak_bytes
    unit, name = _unit(peak)
    stride = max(1, math.ceil(len(kernels) / _MAX_COLUMNS))
    spans = (reversed(kernels[at : at + stride]) for at in range(0, len(kernels), stride))
    columns = []
    for kernel in (max(span, key=lambda kernel: kernel.bytes) for span in spans):
        tip = [f"{show_peak(kernel.bytes)} in {kernel.place}", timeline.graph.ops[kernel.ops[0]].target]
        columns.append({"kind": kernel.phase, "y": kernel.bytes / unit, "tip": tip})
    return {
        "unit": name,
        "columns": columns,
        "peak": timeline.peak.at // stride,
        "peakLabel": f"peak {show_peak(peak)}",
        "budget": _budget_line(dump, unit, 0, 2 * peak),
    }


def clock_chart(clocks: Clocks) -> dict[str, Any]:
    """When each resource is busy, and what one microbatch holds on the host, against milliseconds."""
    lanes = []
    for name in (COMPUTE, INTERCONNECT, HOST_LINK):
        spans = clocks.busy.get(name, [])
        busy = f"{name}: busy for {show_time(sum(stop - start for start, stop in spans))}"
        bars = [
            {"x": [start / 1e6, stop / 1e6], "y": name, "tip": [f"{show_time(stop - start)} of {name}"]}
            for start, stop in spans
        ]
        lanes.append({"name": name, "summary": busy, "bars": bars})
    most = max((held for _, held in clocks.host_bytes), default=0)
    unit, unit_name = _unit(most)
    changes = [(0, 0), *clocks.host_bytes, (clocks.step_ns, 0)] if most else []
    host = [{"x": at / 1e6, "y": held / unit, "tip": [f"{show_peak(held)} on the host"]} for at, held in changes]
    return {"end": clocks.step_ns / 1e6, "lanes": lanes, "unit": unit_name, "host": host}


def frontier_chart(dump: Dump, choices: Choices) -> dict[str, Any]:
    """Added time against peak, for the budgets, the policies and the dump's own plan."""
    curves = [curve for curve in (choices.budgets, choices.transport_budgets) if curve]
    peaks = [plan.peak_bytes for plans in (*curves, [choices.own]) for plan in plans]
    unit, name = _unit(max(peaks))
    margin = (max(peaks) - min(peaks)) // 4

    def point(plan: OtherPlan) -> dict[str, Any]:
        tip = [
            spell(plan.options) or plan.name,
            f"peak {show_peak(plan.peak_bytes)}, time {show_share(plan.added_time)}",
        ]
        return {
            "x": plan.peak_bytes / unit,
            "y": 100 * plan.added_time,
            "name": plan.name,
            "tip": [*tip, *plan.rewrites],
        }

    return {
        "unit": name,
        "curves": [{"name": curve_name(curve), "points": [point(plan) for plan in curve]} for curve in curves],
        "policies": [point(plan) for plan in choices.policies],
        "own": point(choices.own),
        "budget": _budget_line(dump, unit, min(peaks) - margin, max(peaks) + margin),
    }


def curve_name(curve: list[OtherPlan]) -> str:
    """What the budgets of one curve have in common."""
    shared = {name: value for name, value in curve[0].options.items() if name != "budget"}
    return f"budgets with {spell(shared)}" if shared else "budgets"


def _budget_line(dump: Dump, unit: int, least: int, most: int) -> dict[str, Any] | None:
    """The budget, unless it is so far from the data that it would flatten the picture."""
    budget = dump.options.budget
    if not isinstance(budget, int) or not least <= budget <= most:
        return None
    return {"at": budget / unit, "name": f"your budget, {show_peak(budget, round_up=dump.error is None)}"}


def _unit(most: int) -> tuple[int, str]:
    power = min(max(0, most.bit_length() - 2) // 10, len(BYTE_UNITS) - 1)
    return 1024**power, BYTE_UNITS[power]
