"""A dump in memory: one graph with its options and its plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from recut.errors import BudgetError
from recut.ir.graph import Graph
from recut.ir.hardware import Hardware, default_hardware
from recut.ir.plan import NOTHING_AGREED, Agreement, Plan
from recut.options import Options


@dataclass(frozen=True, kw_only=True)
class Dump:
    """All that `make_plan` was given, and its result."""

    rank: int = 0
    error: str | None = None  # the BudgetError's text; if there is one, `plan` has the lowest peak
    options: Options
    sizes: dict[str, int] = field(default_factory=dict)  # symbols whose values replace the traced ones
    agreed: Agreement = NOTHING_AGREED
    wrappers: tuple[tuple[str, str], ...] = ()  # the kind and module path of each wrapper around this graph
    plan: Plan = field(repr=False)
    graph: Graph = field(repr=False)

    @property
    def hardware(self) -> Hardware:
        return self.options.hardware or default_hardware(self.graph.device)

    @functools.cached_property
    def planned_graph(self) -> Graph:
        """The graph with the plan's alternatives, to which the plan's positions refer."""
        return self.graph.with_alternatives(self.plan.schedule.alternatives)


def make_dump(
    graph: Graph,
    options: Options,
    sizes: Mapping[str, int] | None = None,
    agreed: Agreement = NOTHING_AGREED,
    plan: Plan | BudgetError | None = None,
) -> Dump:
    """Plans a graph, unless `plan` already holds the result."""
    from recut.partitioner.planner import make_plan  # SciPy takes longer to import than `recut inspect` takes to run

    if plan is None:
        try:
            plan = make_plan(graph, options, sizes, agreed)
        except BudgetError as error:
            plan = error
    lowest = dataclasses.replace(options, budget="min")
    # The profile is spelled out, because a later release may price the same device differently.
    hardware = options.hardware or default_hardware(graph.device)
    # An Inductor setting may be any object. No plan depends on one, so its type's name will do.
    plain = (bool, int, float, str, type(None))
    inductor = tuple(
        (name, setting if type(setting) in plain else type(setting).__name__) for name, setting in options.inductor
    )
    return Dump(
        error=None if isinstance(plan, Plan) else str(plan),
        options=dataclasses.replace(options, dump=None, hardware=hardware, inductor=inductor),
        sizes=dict(sizes or {}),
        agreed=agreed,
        plan=plan if isinstance(plan, Plan) else plan.plan or make_plan(graph, lowest, sizes, agreed),
        graph=graph,
    )
