"""What the backend hands to Dynamo: it runs a compiled graph, and keeps the plan's promises from call to call."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recut import compat
from recut.errors import BudgetError, BudgetWarning
from recut.options import Options
from recut.partitioner.check import measure
from recut.partitioner.graph import Graph
from recut.partitioner.plan import Plan
from recut.passes.watch import Signature, Sizes
from recut.runtime.agreement import Proposal, agree, propose
from recut.runtime.registry import register
from recut.runtime.rows import RowWatch

Transport = frozenset[int] | None


@dataclass(frozen=True)
class Variant:
    """One compile of a training graph. `accepts` tests the facts about sizes that Dynamo does not guard."""

    graph: Graph
    plan: Plan | BudgetError
    run: compat.Compiled
    transport: Transport = None
    accepts: Callable[[Mapping[str, int]], bool] = lambda sizes: True

    @functools.cached_property
    def proposal(self) -> Proposal:
        return propose(self.graph, self.plan)


class CompiledStep:
    """Compiles again when larger inputs would break the budget, or when the ranks' plans differ."""

    spans_graphs = False

    def __init__(
        self,
        first: Variant,
        recompile: Callable[[Sizes, Transport], Variant],
        signature: Signature,
        options: Options,
    ) -> None:
        self.graph = first.graph
        self.observed: dict[str, int] = {}  # the data-dependent sizes of the latest call, under a budget
        self._variants, self._recompile = [first], recompile
        self._signature, self._options = signature, options
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()  # models of one class share their graphs
        self._chosen: dict[tuple[Sizes, Transport], Variant] = {(signature.traced, None): first}
        self._transport: Transport = None
        # Whether ranks meet must not depend on sizes. Regions alone replay a collective on all ranks or on none.
        meets = options.budget is not None or any(first.proposal.replayed)
        self._groups = list(dict.fromkeys(op.group for op in first.graph.ops if op.group and meets))
        self._watch = RowWatch(first.graph, options.imbalance) if signature.observed else None
        register(self)

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and compat.original_module(model) not in self.models:
            return []
        return [variant.plan for variant in self._variants if isinstance(variant.plan, Plan)]

    def variant_for(self, args: Sequence[Any]) -> Variant:
        """The variant that a call with these arguments ran."""
        return self._choose(tuple((name, args[position]) for name, position in self._signature.inputs))

    def __call__(self, *args: Any) -> Sequence[Any]:
        if compat.shape_env() is not None:  # on fake tensors, no size is known and no rank is met
            return self._variants[0].run(*args)
        sizes = tuple((name, args[position]) for name, position in self._signature.inputs)
        if self._groups:
            agree(self._groups, self._choose(sizes).proposal, lambda transport: self._adopt(sizes, transport))
        results = self._choose(sizes).run(*args)
        self.observed = dict(zip(reversed(self._signature.observed), reversed(results), strict=False))
        if self._watch is not None and (excess := self._watch.excess(dict(sizes), self.observed)):
            self._watch = None
            warnings.warn(f"this step may exceed its budget: {excess}", BudgetWarning, stacklevel=2)
        return self._signature.users_results(results)

    def _adopt(self, sizes: Sizes, transport: frozenset[int]) -> Proposal:
        self._transport = transport
        return self._choose(sizes).proposal

    def _choose(self, sizes: Sizes) -> Variant:
        """The earliest variant that serves these sizes. Later ones were made for larger inputs, and are slower."""
        key = sizes, self._transport
        if key not in self._chosen:
            variant = next((variant for variant in self._variants if self._serves(variant, dict(sizes))), None)
            if variant is None:
                self._variants.append(variant := self._recompile(*key))
            self._chosen[key] = variant
        return self._chosen[key]

    def _serves(self, variant: Variant, sizes: dict[str, int]) -> bool:
        if not isinstance(variant.plan, Plan) or variant.transport != self._transport or not variant.accepts(sizes):
            return False
        if variant.plan.budget_bytes is None or sizes.items() <= dict(variant.plan.sizes).items():
            return True
        bound = variant.graph.bind(self._options.imbalance, sizes)
        return measure(variant.graph, variant.plan, bound.items()) <= variant.plan.budget_bytes
