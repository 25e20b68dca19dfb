"""Runs a compiled training graph, and compiles another variant of it when its plan no longer holds."""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from recut import scope
from recut.compat.autograd import is_compiled_node, next_sequence_number, nodes_since
from recut.compat.compilers import CompiledFn
from recut.compat.dynamo import current_shape_env, original_module
from recut.distributed.agreement import Proposal, agree, leave_agreement, propose
from recut.distributed.host_reduce import on_accelerator
from recut.distributed.imbalance import GraphSizeWatch, warn_over_budget
from recut.errors import BudgetError, GraphBreakError
from recut.ir.graph import Graph
from recut.ir.plan import NOTHING_AGREED, Agreement, Plan
from recut.ir.sizes import evaluate
from recut.ops import tensors_in
from recut.ops.custom.accumulate import give_weights
from recut.options import DeviceShare, Options
from recut.partitioner.check import measure, measure_passes
from recut.passes.rewrites.accumulate import accumulated_positions
from recut.passes.rewrites.expose_sizes import Sizes, SizeSignature
from recut.registry import register
from recut.runtime.in_flight import InFlight, warn_of_more_in_flight
from recut.runtime.rereads import NO_REREADS, Rereads
from recut.runtime.share.graph import GraphShare


@dataclass(frozen=True)
class Variant:
    """One compile of a training graph."""

    graph: Graph
    plan: Plan | BudgetError
    run: CompiledFn
    agreed: Agreement = NOTHING_AGREED
    rereads: Rereads = NO_REREADS
    # Whether some sizes meet the guards that this compile added and Dynamo does not check.
    accepts: Callable[[Mapping[str, int]], bool] = lambda sizes: True

    @functools.cached_property
    def proposal(self) -> Proposal:
        return propose(self.graph, self.plan.schedule if isinstance(self.plan, Plan) else self.plan)

    @functools.cached_property
    def _accumulated(self) -> list[int]:
        return accumulated_positions(self.graph)

    def call(self, args: Sequence[Any]) -> Sequence[Any]:
        """Runs forward on real tensors."""
        began, results = next_sequence_number(), self.run(*args)
        nodes = nodes_since(tensors_in(results), began) if self._accumulated or self.rereads else ()
        for node in filter(is_compiled_node, nodes):
            if self._accumulated:
                give_weights(node, {position: args[position] for position in self._accumulated})
            self.rereads.watch(node, args, results)
        return results


def raising(error: Exception) -> CompiledFn:
    """A compiled function that only raises an error."""
    blank = copy.copy(error)  # with no traceback, which would hold the compiler's frames and the first inputs

    def run(*args: Any) -> NoReturn:
        raise copy.copy(blank)

    return run


class Request(NamedTuple):
    """What a variant is compiled for, besides the graph's settings."""

    sizes: Sizes = ()
    agreed: Agreement = NOTHING_AGREED
    in_flight: int | None = None  # if more forwards have been in flight than the options say
    budget: int | Literal["min"] | None = None  # what a share of the device comes to


class CompiledGraph:
    """The variants of one graph. It adds one when larger inputs would break the budget, or the ranks' plans differ."""

    spans_graphs = False

    def __init__(
        self, first: Variant, recompile: Callable[[Request], Variant], signature: SizeSignature, options: Options
    ) -> None:
        self.graph = first.graph
        self.observed: dict[str, int] = {}  # the data-dependent sizes of the latest call, under a budget
        self._variants, self._recompile = [first], recompile
        self._signature, self._options = signature, options
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()  # models of one class share their graphs
        self._chosen: dict[Request, Variant] = {}
        self._in_flight, self._forwards = options.in_flight, InFlight()
        self._share = GraphShare(options, self._forwards) if isinstance(options.budget, DeviceShare) else None
        self._agreed: Agreement = NOTHING_AGREED
        self._chosen[self._request(signature.traced)] = first
        # Whether ranks meet must not depend on sizes. Regions alone replay a collective on all ranks or on none.
        meets = options.budget is not None or any(first.proposal.replayed)
        self._groups = list(dict.fromkeys(op.group for op in first.graph.ops if op.group and meets))
        # For a piece of a step, the step's own budget watches the routed rows, and plans for those that it sees.
        watches_rows = options.limits_bytes
        self._watch = GraphSizeWatch(first.graph, options.imbalance, watches_rows) if signature.observed else None
        register(self)

    @property
    def meets_ranks(self) -> bool:
        return bool(self._groups)

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and original_module(model) not in self.models:
            return []
        return [variant.plan for variant in self._variants if isinstance(variant.plan, Plan)]

    def peak_bytes(self, args: Sequence[Any]) -> tuple[int, int]:
        """The peaks of forward and of backward, for the plan that a call with these arguments ran."""
        variant = self._choose(sizes := self._sizes(args))
        assert isinstance(variant.plan, Plan)
        symbols = variant.graph.bind(self._options.imbalance, dict(sizes))
        return measure_passes(variant.graph, dataclasses.replace(variant.plan, in_flight=1), symbols.items())

    def refuse_uncompiled(self) -> Exception:
        """The error for a call that Dynamo will not compile. The other ranks are about to wait for this one."""
        leave_agreement(self._groups)
        return GraphBreakError(
            "Dynamo has reached its recompile limit, and would run this step uncompiled, with no budget. Compile with "
            "dynamic=True, raise torch._dynamo.config.recompile_limit, or give the budget to recut.apply."
        )

    def _sizes(self, args: Sequence[Any]) -> Sizes:
        return tuple((name, args[position]) for name, position in self._signature.inputs)

    def _backward_began(self, variant: Variant, in_flight: int) -> None:
        if isinstance(variant.plan, Plan) and in_flight > variant.plan.in_flight:
            warn_of_more_in_flight(variant.graph, variant.plan, in_flight)
            self._in_flight = max(self._in_flight, in_flight)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if current_shape_env() is not None:  # on fake tensors, no size is known and no rank is met
            return self._signature.users_results(self._variants[0].run(*args))
        if self._share is None:
            return self._call(args)
        if self._forwards.is_idle:
            self._share.device.begin_batch(tensors_in(args))
        try:
            return self._call(args)
        except BudgetError as error:
            raise self._share.device.explain(error) from None

    def _call(self, args: Sequence[Any]) -> Sequence[Any]:
        sizes = self._sizes(args)
        if self._groups:
            with on_accelerator(tensor.device for tensor in tensors_in(args)):
                agree(self._groups, self._choose(sizes).proposal, functools.partial(self._adopt, sizes))
        variant = self._choose(sizes)
        on_backward: Callable[[int], None] = functools.partial(self._backward_began, variant)
        if self._share is None or not isinstance(variant.plan, Plan):
            results = variant.call(args)
        else:
            with self._share.measuring(variant.graph, variant.plan, sizes):
                results = variant.call(args)
            on_backward = self._share.device.following(on_backward)
        if self._options.limits_bytes:
            self._forwards.track(tensors_in(results), on_backward)
        return self._watched(sizes, results)

    def _watched(self, sizes: Sizes, results: Sequence[Any]) -> Sequence[Any]:
        """Takes the data-dependent sizes off a call's results, and warns once if they are more than was assumed."""
        self.observed = dict(zip(reversed(self._signature.observed), reversed(results), strict=False))
        step = scope.current.model_call
        has_limit = self._options.limits_bytes or (step is not None and step.options.limits_bytes)
        if has_limit and self._watch is not None and (excess := self._watch.excess(dict(sizes), self.observed)):
            self._watch = None
            warn_over_budget(excess)
        return self._signature.users_results(results)

    def _adopt(self, sizes: Sizes, agreed: Agreement) -> Proposal:
        self._agreed = agreed
        return self._choose(sizes).proposal

    def _request(self, sizes: Sizes) -> Request:
        return Request(sizes, self._agreed, self._in_flight, self._share.budget(sizes) if self._share else None)

    def _choose(self, sizes: Sizes) -> Variant:
        """The earliest variant that serves these sizes. Later ones were made for larger inputs, and are slower."""
        if self._share is not None and (error := self._share.refusal(sizes)) is not None:
            return Variant(self.graph, error, raising(error), self._agreed)
        variant = self._variant_for(request := self._request(sizes))
        if isinstance(variant.plan, BudgetError) and isinstance(request.budget, int):  # a share refuses no estimate
            return self._variant_for(request._replace(budget="min"))
        return variant

    def _variant_for(self, request: Request) -> Variant:
        if request not in self._chosen:
            variant = next((variant for variant in self._variants if self._serves(variant, request)), None)
            if variant is None:
                self._variants.append(variant := self._recompile(request))
            self._chosen[request] = variant
        return self._chosen[request]

    def _fits_host(self, graph: Graph, plan: Plan, sizes: dict[str, int]) -> bool:
        graph, symbols = graph.with_alternatives(plan.schedule.alternatives), graph.bind(self._options.imbalance, sizes)
        held = (graph.block_bytes(evaluate(graph.values[it].bytes, symbols)) for it, _, _ in plan.schedule.offloads)
        return plan.in_flight * sum(held) <= (self._options.offload or 0)

    def _serves(self, variant: Variant, request: Request) -> bool:
        sizes = dict(request.sizes)
        if not isinstance(variant.plan, Plan) or variant.agreed != self._agreed or not variant.accepts(sizes):
            return False
        own = variant.plan.budget_bytes
        if request.budget is not None and (request.budget == "min") != (own is None):
            return False
        budget = request.budget if isinstance(request.budget, int) else own
        if (budget or 0) > (own or 0) and variant.plan.replay_flops:  # there is more room now
            return False
        plan = dataclasses.replace(variant.plan, in_flight=self._in_flight, budget_bytes=budget)
        if plan.schedule.offloads and not self._fits_host(variant.graph, plan, sizes):
            return False
        if plan.budget_bytes is None or (sizes.items() <= dict(plan.sizes).items() and plan == variant.plan):
            return True
        bound = variant.graph.bind(self._options.imbalance, sizes)
        return measure(variant.graph, plan, bound.items()) <= plan.budget_bytes
