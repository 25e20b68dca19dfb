"""The one line that says what a steady step was measured to take."""

from __future__ import annotations

import time
from typing import NamedTuple

from recut.ir.graph import PRODUCTS, Graph
from recut.ir.plan import Plan
from recut.ir.sizes import evaluate
from recut.partitioner.describe import notes_on_heads
from recut.quantities import show_bytes, show_time
from recut.runtime.controller.meter import Bounds
from recut.runtime.progress import say

_MOST_BATCHES = 128  # in one step of the optimizer. A loop may zero its gradients in place, and so never drop them.


class _Period(NamedTuple):
    """The calls since the gradients were last dropped."""

    began_s: float
    batches: int = 0
    is_steady: bool = True


class SteadyReport:
    """A plan is steady once a whole step of the optimizer has followed only plans that had run before."""

    def __init__(self) -> None:
        self._period: _Period | None = None
        self._first_batch_s: float | None = None
        self._latest: tuple[Graph, Plan] | None = None
        self._peak = Bounds()  # since the latest new plan
        self._is_done = False

    def batch_began(self, has_gradients: bool, device_bytes: int) -> None:
        now, period = time.perf_counter(), self._period
        if period is not None and (not has_gradients or period.batches >= _MOST_BATCHES):
            batch_s, self._period = (now - period.began_s) / period.batches, None
            self._first_batch_s = self._first_batch_s or batch_s
            if period.is_steady and self._latest is not None and self._peak.most_bytes and not self._is_done:
                say(self._line(*self._latest, device_bytes, batch_s, self._first_batch_s))
                self._is_done = True
        period = self._period or _Period(now)
        self._period = period._replace(batches=period.batches + 1)

    def call_began(self, planned: tuple[Graph, Plan] | None, is_new: bool) -> None:
        self._latest = planned
        if is_new and self._period is not None:
            self._period, self._peak = self._period._replace(is_steady=False), Bounds()

    def note_peak(self, peak: Bounds) -> None:
        self._peak = Bounds(*map(max, self._peak, peak))

    def _line(self, graph: Graph, plan: Plan, device_bytes: int, batch_s: float, first_batch_s: float) -> str:
        sizes, rewrites = dict(plan.sizes), sorted({name for name, _, _ in plan.rewrites})
        flops = sum(evaluate(op.flops, sizes) for op in graph.ops if op.work in PRODUCTS)
        bound = "" if self._peak.least_bytes == self._peak.most_bytes else "no more than "
        sentences = [
            f"the plan is steady. The process peaks at {bound}{show_bytes(self._peak.most_bytes)} of the device's "
            f"{show_bytes(device_bytes)}, and a batch takes {show_time(batch_s * 1e9)}, against "
            f"{show_time(first_batch_s * 1e9)} in the first step, which was traced and had no plan",
            f"It repeats {plan.replay_flops / max(1, flops):.0%} of its FLOPs and {plan.replayed_transport} "
            f"collectives{', with ' if rewrites else ''}{' and '.join(rewrites)}",
            *plan.notes,
            *notes_on_heads(graph),
        ]
        return f"{'. '.join(sentences)}."
