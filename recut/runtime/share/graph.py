"""A share of the device for a step that is one graph. Each size runs at its lowest peak until it has been measured."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Literal

from recut.errors import BudgetError
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.options import Options
from recut.partitioner.check import measure
from recut.partitioner.describe import advice_on_peak, budget_error
from recut.passes.rewrites.expose_sizes import Sizes
from recut.runtime.in_flight import InFlight
from recut.runtime.share.budget import DeviceBudget
from recut.runtime.share.meter import Measured, OutsideMemory


@dataclasses.dataclass
class _MeasuredSizes:
    """What the steps of one size have shown."""

    outside: OutsideMemory
    graph: Graph
    lowest: Plan  # with the peak that it was predicted to have at these sizes
    least_bytes: int = 0  # that the lowest plan was seen to take, if that was over the limit


class GraphShare:
    """A graph's plan does not know what runs outside it, so all of that is taken off its budget."""

    def __init__(self, options: Options, forwards: InFlight) -> None:
        self.device, self._options = DeviceBudget(options, forwards), options
        self._measured: dict[Sizes, _MeasuredSizes] = {}

    def _covering(self, sizes: Sizes) -> _MeasuredSizes | None:
        return next((known for own, known in self._measured.items() if _is_within(sizes, own)), None)

    def budget(self, sizes: Sizes) -> int | Literal["min"]:
        """For a call with these sizes."""
        if (known := self._covering(sizes)) is None or known.outside.bounds is None:
            return "min"
        budget_bytes = self.device.bytes - known.outside.bounds.most_bytes
        return budget_bytes if budget_bytes > known.lowest.peak_bytes else "min"

    def refusal(self, sizes: Sizes) -> BudgetError | None:
        """The error for a call, if the lowest plan has been seen not to fit one that was no larger."""
        for own, known in self._measured.items():
            if known.least_bytes > max(0, self.device.limit_bytes) and _is_within(own, sizes):
                lowest = dataclasses.replace(known.lowest, peak_bytes=known.least_bytes)
                advice = advice_on_peak(known.graph, self._options, lowest)
                return budget_error(lowest, max(0, self.device.limit_bytes), *advice)
        return None

    def measuring(self, graph: Graph, plan: Plan, sizes: Sizes) -> contextlib.AbstractContextManager[None]:
        """For one call of the graph."""
        planned = (graph, plan) if self._covering(sizes) is not None else None
        return self.device.measuring(planned, functools.partial(self._learn, graph, plan, sizes))

    def _learn(self, graph: Graph, plan: Plan, sizes: Sizes, measured: Measured) -> int:
        if (known := self._covering(sizes)) is None:
            symbols = graph.bind(self._options.imbalance, dict(sizes))
            lowest = dataclasses.replace(plan, peak_bytes=measure(graph, plan, symbols.items()))
            known = self._measured[sizes] = _MeasuredSizes(OutsideMemory(), graph, lowest)
        if plan.budget_bytes is None and sizes in self._measured:
            known.least_bytes = measured.peak.least_bytes if measured.peak.least_bytes > self.device.limit_bytes else 0
        known.outside.learn(measured.outside, sizes in self._measured, self.device.tolerance_bytes)
        if measured.in_flight > plan.in_flight or plan.budget_bytes is None:
            symbols = graph.bind(self._options.imbalance, dict(sizes))
            peak_bytes = measure(graph, dataclasses.replace(plan, in_flight=measured.in_flight), symbols.items())
        else:
            peak_bytes = plan.budget_bytes
        return peak_bytes + (known.outside.bounds or measured.outside).most_bytes


def _is_within(sizes: Sizes, larger: Sizes) -> bool:
    limits = dict(larger)
    return all(size <= limits.get(name, size) for name, size in sizes)
