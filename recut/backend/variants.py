"""Runs a compiled training graph, and compiles another variant of it when its plan no longer holds."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recut.compat.compilers import CompiledFn
from recut.compat.dynamo import current_shape_env, original_module
from recut.distributed.agreement import Proposal, agree, propose
from recut.distributed.imbalance import GraphSizeWatch, warn_over_budget
from recut.errors import BudgetError
from recut.ir.graph import Graph
from recut.ir.plan import NOTHING_AGREED, Agreement, Plan
from recut.options import Options
from recut.partitioner.check import measure
from recut.passes.rewrites.expose_sizes import Sizes, SizeSignature
from recut.registry import register


@dataclass(frozen=True)
class Variant:
    """One compile of a training graph."""

    graph: Graph
    plan: Plan | BudgetError
    run: CompiledFn
    agreed: Agreement = NOTHING_AGREED
    # Whether some sizes meet the guards that this compile added and Dynamo does not check.
    accepts: Callable[[Mapping[str, int]], bool] = lambda sizes: True

    @functools.cached_property
    def proposal(self) -> Proposal:
        return propose(self.graph, self.plan)


class CompiledGraph:
    """The variants of one graph. It adds one when larger inputs would break the budget, or the ranks' plans differ."""

    spans_graphs = False

    def __init__(
        self,
        first: Variant,
        recompile: Callable[[Sizes, Agreement], Variant],
        signature: SizeSignature,
        options: Options,
    ) -> None:
        self.graph = first.graph
        self.observed: dict[str, int] = {}  # the data-dependent sizes of the latest call, under a budget
        self._variants, self._recompile = [first], recompile
        self._signature, self._options = signature, options
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()  # models of one class share their graphs
        self._chosen: dict[tuple[Sizes, Agreement], Variant] = {(signature.traced, NOTHING_AGREED): first}
        self._agreed: Agreement = NOTHING_AGREED
        # Whether ranks meet must not depend on sizes. Regions alone replay a collective on all ranks or on none.
        meets = options.budget is not None or any(first.proposal.replayed)
        self._groups = list(dict.fromkeys(op.group for op in first.graph.ops if op.group and meets))
        self._watch = GraphSizeWatch(first.graph, options.imbalance) if signature.observed else None
        register(self)

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and original_module(model) not in self.models:
            return []
        return [variant.plan for variant in self._variants if isinstance(variant.plan, Plan)]

    def plan_for(self, args: Sequence[Any]) -> Plan | BudgetError:
        """The plan that a call with these arguments ran under."""
        return self._choose(tuple((name, args[position]) for name, position in self._signature.inputs)).plan

    def __call__(self, *args: Any) -> Sequence[Any]:
        if current_shape_env() is not None:  # on fake tensors, no size is known and no rank is met
            return self._variants[0].run(*args)
        sizes = tuple((name, args[position]) for name, position in self._signature.inputs)
        if self._groups:
            agree(self._groups, self._choose(sizes).proposal, functools.partial(self._adopt, sizes))
        results = self._choose(sizes).run(*args)
        self.observed = dict(zip(reversed(self._signature.observed), reversed(results), strict=False))
        if self._watch is not None and (excess := self._watch.excess(dict(sizes), self.observed)):
            self._watch = None
            warn_over_budget(excess)
        return self._signature.users_results(results)

    def _adopt(self, sizes: Sizes, agreed: Agreement) -> Proposal:
        self._agreed = agreed
        return self._choose(sizes).proposal

    def _choose(self, sizes: Sizes) -> Variant:
        """The earliest variant that serves these sizes. Later ones were made for larger inputs, and are slower."""
        key = sizes, self._agreed
        if key not in self._chosen:
            variant = next((variant for variant in self._variants if self._serves(variant, dict(sizes))), None)
            if variant is None:
                self._variants.append(variant := self._recompile(*key))
            self._chosen[key] = variant
        return self._chosen[key]

    def _serves(self, variant: Variant, sizes: dict[str, int]) -> bool:
        if not isinstance(variant.plan, Plan) or variant.agreed != self._agreed or not variant.accepts(sizes):
            return False
        if variant.plan.budget_bytes is None or sizes.items() <= dict(variant.plan.sizes).items():
            return True
        bound = variant.graph.bind(self._options.imbalance, sizes)
        return measure(variant.graph, variant.plan, bound.items()) <= variant.plan.budget_bytes
