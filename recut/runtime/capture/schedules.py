"""The schedules that a captured block chooses by itself: under a policy, and where its step's plan has none for it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from recut.distributed.agreement import Proposal, agree
from recut.distributed.host_reduce import on_accelerator
from recut.ir.plan import NOTHING_AGREED, Agreement, Footprint, Plan, Schedule
from recut.ir.sizes import evaluate
from recut.ops import tensors_in
from recut.options import Policy
from recut.partitioner.planner import make_plan, schedules_by_speed
from recut.passes.rewrites.expose_sizes import Sizes
from recut.runtime.capture.graph import BlockGraph
from recut.runtime.progress import noting_if_slow

_AS_IN_EAGER = Agreement((), ())  # backward runs the collectives that it would with no recompute
_WEIGHTS_OF_SAVES = (1, 3, 1024)  # beside the block's own peak
_MOST_FOUND = 16  # schedules that are remembered for one graph


class BlockPlanner:
    """Plans one block's graph. What it finds serves every equal block."""

    def __init__(self, graph: BlockGraph) -> None:
        self.graph = graph
        self.policy_plans: dict[Agreement, Plan] = {}
        self._lowest: dict[object, dict[float, Schedule]] = {}  # by request, and by the scale of its sizes
        self._low: dict[Schedule, list[Schedule]] = {}
        self._found: dict[object, list[Schedule]] = {}
        self._missed: collections.deque[object] = collections.deque(maxlen=_MOST_FOUND)

    def by_policy(self, sizes: Sizes, agreed: Agreement = NOTHING_AGREED) -> Schedule:
        """The fastest schedule that replays the block's regions. It is made once, since sizes hardly bear on it."""
        if agreed not in self.policy_plans:
            self.policy_plans[agreed] = make_plan(self.graph.graph, self.graph.options, dict(sizes), agreed)
        return self.policy_plans[agreed].schedule

    def first(self, sizes: Sizes, copies: int, earlier: int, budget: int | None) -> Schedule:
        """For a step with no plan yet, which holds the saves of `copies` blocks at once. `earlier` of them have run.

        That step must fit if any plan does, so it takes the lowest peak, unless plain checkpointing fits with ease.
        """
        if budget is not None:
            footprint = self.graph.footprint(self._checkpointed, sizes)
            if copies * (footprint.saved_bytes + footprint.gradient_bytes) + footprint.peak_bytes <= budget // 2:
                return self._checkpointed
        graph, ways = self.graph.graph, self._low_schedules(self.lowest(sizes, copies), sizes)
        symbols, footprints = graph.bind(1.0, dict(sizes)), [self.graph.footprint(way, sizes) for way in ways]
        result_bytes, peak_bytes = sum(evaluate(graph.values[value].bytes, symbols) for value in graph.outputs), 0
        # From the last block back to this one: each block's saves lie under the peaks of all the later ones.
        for _ in range(max(1, copies - earlier)):
            later_bytes = peak_bytes and peak_bytes + result_bytes
            scores = [(max(own.peak_bytes, own.saved_bytes + later_bytes), own.saved_bytes) for own in footprints]
            peak_bytes = min(scores)[0]
        return ways[scores.index(min(scores))]

    def _low_schedules(self, lowest: Schedule, sizes: Sizes) -> list[Schedule]:
        """The lowest schedules with the same rewrites, from one that minds only its peak to one that saves least."""
        if lowest not in self._low:
            chosen = lowest.alternatives
            graph = dataclasses.replace(self.graph.alone.with_alternatives(chosen), alternatives=())
            options = (dataclasses.replace(self.graph.options, in_flight=count) for count in _WEIGHTS_OF_SAVES)
            plans = (make_plan(graph, one, dict(sizes)) for one in options)
            self._low[lowest] = [lowest, *(dataclasses.replace(plan.schedule, alternatives=chosen) for plan in plans)]
        return self._low[lowest]

    @functools.cached_property
    def _checkpointed(self) -> Schedule:
        options = dataclasses.replace(self.graph.options, budget=None, policy=(Policy.PER_BLOCK,), rewrites=())
        return make_plan(self.graph.alone, options, None, _AS_IN_EAGER).schedule

    def lowest(self, sizes: Sizes, copies: int, agreed: Agreement = NOTHING_AGREED) -> Schedule:
        """The schedule with the lowest peak. It is searched for again once the sizes have doubled or halved."""
        scale = math.prod(size for _, size in sizes) ** (1 / max(1, len(sizes) // 2))
        searched = self._lowest.setdefault((copies, agreed), {})
        if (near := next((known for known in searched if known / 2 < scale < 2 * known), scale)) not in searched:
            options = dataclasses.replace(self.graph.options, in_flight=copies)
            with noting_if_slow(f"planning {self.graph.path}"):
                searched[near] = make_plan(self.graph.alone, options, dict(sizes), agreed).schedule
        return searched[near]

    def within(
        self, sizes: Sizes, room: Footprint, rewrites: Sequence[tuple[str, str, int]], agreed: Agreement
    ) -> Schedule | None:
        """A fast schedule that takes no more than the room that a plan left for another, with that plan's rewrites."""

        def fits(schedule: Schedule) -> bool:
            return self.graph.footprint(schedule, sizes).fits_in(room)

        graph, request = self.graph.graph, (room, tuple(rewrites), agreed)
        found = self._found.setdefault(request, [])
        if (known := next(filter(fits, found), None)) is None and (request, sizes) not in self._missed:
            wanted = (index for setting in rewrites for index in graph.alternatives_by_setting().get(setting, ()))
            free = (index for index in wanted if agreed.alternatives is None or not graph.changes_collectives(index))
            chosen = graph.without_overlaps(itertools.chain(agreed.alternatives or (), free))
            schedules = schedules_by_speed(self.graph.alone, self.graph.options, dict(sizes), chosen, agreed.replayed)
            found += filter(None, [known := next(filter(fits, schedules), None)])
            self._missed += [(request, sizes)] if known is None else []
        while len(self._found) > _MOST_FOUND:
            del self._found[next(iter(self._found))]
        return known

    def agreed(self, wanted: Schedule, args: Sequence[Any], replan: Callable[[Agreement], Schedule]) -> Schedule:
        """The schedule to run, once all ranks' backwards have the same collectives in the same order."""
        graph, chosen = self.graph, wanted
        if not graph.groups:
            return wanted

        def adopt(agreement: Agreement) -> Proposal:
            nonlocal chosen
            taken = tuple(index for index, is_taken in enumerate(graph.proposal(wanted).alternatives) if is_taken)
            chosen = wanted if agreement == Agreement(taken) else replan(agreement)
            return graph.proposal(chosen)

        with on_accelerator(tensor.device for tensor in tensors_in(args)):
            agree(graph.groups, graph.proposal(wanted), adopt, has_fallback=True)
        return chosen
