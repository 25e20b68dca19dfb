"""Runs a compiled training graph, and compiles another variant of it when its plan no longer holds."""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from torch import Tensor

from recut import scope
from recut.backend.settings import GraphSettings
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
from recut.options import ReplayTransport
from recut.partitioner.check import measure_passes
from recut.partitioner.describe import advice_on_peak, budget_error
from recut.passes.rewrites.accumulate import accumulated_positions
from recut.passes.rewrites.expose_sizes import Sizes, SizeSignature
from recut.registry import register
from recut.runtime.controller.meter import Measured, OutsideMemory
from recut.runtime.controller.share import controller_for
from recut.runtime.rereads import NO_REREADS, Rereads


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

    budget: int | Literal["min"] | None
    in_flight: int
    sizes: Sizes = ()  # if empty, those that were traced
    agreed: Agreement = NOTHING_AGREED


@dataclass
class _MeasuredSizes:
    """Under a share of the device: what the steps of one size have shown."""

    outside: OutsideMemory
    lowest: Plan  # with the peak that it was predicted to have at these sizes
    least_bytes: int = 0  # that the lowest plan was seen to take, if that was over the limit


class CompiledGraph:
    """The variants of one graph. It adds one when larger inputs would break the budget, or the ranks' plans differ."""

    spans_graphs = False

    def __init__(
        self, first: Variant, recompile: Callable[[Request], Variant], signature: SizeSignature, settings: GraphSettings
    ) -> None:
        self.graph, options = first.graph, settings.options
        self.observed: dict[str, int] = {}  # the data-dependent sizes of the latest call, under a budget
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()  # models of one class share their graphs
        self._variants, self._recompile = [first], recompile
        self._signature, self._options, self._controller = signature, options, controller_for(options)
        self._measured: dict[Sizes, _MeasuredSizes] = {}
        self._agreed = NOTHING_AGREED
        self._chosen = {self._request(signature.traced): first}
        # Whether ranks meet must not depend on sizes. Regions alone replay a collective on all ranks or on none.
        may_tile_exchanges = options.replay_transport is ReplayTransport.IF_CHEAPER and not settings.may_replay
        meets = options.budget is not None or may_tile_exchanges or any(first.proposal.replayed)
        self.groups = list(dict.fromkeys(op.group for op in first.graph.ops if op.group and meets))
        # For a piece of a step, the step's own budget watches the routed rows, and plans for those that it sees.
        watches_rows = options.limits_bytes
        self._watch = GraphSizeWatch(first.graph, options.imbalance, watches_rows) if signature.observed else None
        register(self)

    def plans_for(self, model: object | None) -> list[Plan]:
        if model is not None and original_module(model) not in self.models:
            return []
        return [variant.plan for variant in self._variants if isinstance(variant.plan, Plan)]

    def peak_bytes(self, args: Sequence[Any]) -> tuple[int, int]:
        """The peaks of forward and of backward, for the plan that a call with these arguments ran."""
        variant = self._choose(sizes := self._sizes(args))
        assert isinstance(variant.plan, Plan)
        return self._peaks(variant.graph, variant.plan, sizes, in_flight=1)

    def refuse_uncompiled(self) -> Exception:
        """The error for a call that Dynamo will not compile. The other ranks are about to wait for this one."""
        leave_agreement(self.groups)
        return GraphBreakError(
            "Dynamo has reached its recompile limit, and would run this step uncompiled, with no plan. Compile with "
            "dynamic=True, raise torch._dynamo.config.recompile_limit, or use recut.apply with no torch.compile."
        )

    def __call__(self, *args: Any) -> Sequence[Any]:
        if current_shape_env() is not None:  # on fake tensors, no size is known and no rank is met
            return self._signature.users_results(self._variants[0].run(*args))
        controller, sizes = self._controller, self._sizes(args)
        with controller.calling(arg for arg in args if isinstance(arg, Tensor)):
            if self.groups:
                with on_accelerator(tensor.device for tensor in tensors_in(args)):
                    agree(self.groups, self._choose(sizes).proposal, functools.partial(self._adopt, sizes))
            variant = self._choose(sizes)
            if isinstance(variant.plan, BudgetError):
                raise copy.copy(variant.plan)
            planned = variant.graph, variant.plan
            if controller.is_measuring:
                learn = functools.partial(self._learn, *planned, sizes)
                controller.measure(planned if self._covering(sizes) else None, learn)
            results = variant.call(args)
        if self._options.limits_bytes:
            controller.track(tensors_in(results), planned)
        self._watch_sizes(sizes, results)
        return self._signature.users_results(results)

    def _sizes(self, args: Sequence[Any]) -> Sizes:
        return tuple((name, args[position]) for name, position in self._signature.inputs)

    def _peaks(self, graph: Graph, plan: Plan, sizes: Sizes, in_flight: int) -> tuple[int, int]:
        symbols = graph.bind(self._options.imbalance, dict(sizes))
        return measure_passes(graph, dataclasses.replace(plan, in_flight=in_flight), symbols.items())

    def _watch_sizes(self, sizes: Sizes, results: Sequence[Any]) -> None:
        """Warns once if the data-dependent sizes among a call's results are more than was assumed."""
        self.observed = dict(zip(reversed(self._signature.observed), reversed(results), strict=False))
        step = scope.current.model_call
        has_limit = self._options.limits_bytes or (step is not None and step.options.limits_bytes)
        if has_limit and self._watch is not None and (excess := self._watch.excess(dict(sizes), self.observed)):
            self._watch = None
            warn_over_budget(excess)

    def _adopt(self, sizes: Sizes, agreed: Agreement) -> Proposal:
        self._agreed = agreed
        return self._choose(sizes).proposal

    def _request(self, sizes: Sizes) -> Request:
        """Under a share, a size runs at its lowest peak until what runs outside the graph has been measured."""
        options = self._controller.options
        budget: Any = options.budget
        if self._controller.is_measuring:
            known = self._covering(sizes)
            room_bytes = budget - known.outside.bounds.most_bytes if known else 0
            budget = room_bytes if known and room_bytes > known.lowest.peak_bytes else "min"
        return Request(budget, options.in_flight, sizes, self._agreed)

    def _choose(self, sizes: Sizes) -> Variant:
        """A share refuses a call only if the lowest plan has been seen not to fit one that was no larger."""
        limit_bytes = max(0, self._controller.limit_bytes)
        for own, known in self._measured.items():
            if known.least_bytes > limit_bytes and _is_within(own, sizes):
                lowest = dataclasses.replace(known.lowest, peak_bytes=known.least_bytes)
                error = budget_error(lowest, limit_bytes, *advice_on_peak(self.graph, self._options, lowest))
                return Variant(self.graph, error, raising(error), self._agreed)
        variant = self._variant_for(request := self._request(sizes))
        if isinstance(variant.plan, BudgetError) and self._controller.is_measuring:
            return self._variant_for(request._replace(budget="min"))
        return variant

    def _variant_for(self, request: Request) -> Variant:
        """The earliest variant that serves a request. Later ones were made for larger inputs, and are slower."""
        if request not in self._chosen:
            variant = next((variant for variant in self._variants if self._serves(variant, request)), None)
            if variant is None:
                self._variants.append(variant := self._recompile(request))
            self._chosen[request] = variant
        return self._chosen[request]

    def _serves(self, variant: Variant, request: Request) -> bool:
        plan, sizes = variant.plan, dict(request.sizes)
        if not isinstance(plan, Plan) or variant.agreed != request.agreed or not variant.accepts(sizes):
            return False
        if plan.schedule.offloads and not self._fits_host(variant.graph, plan, request):
            return False
        if not isinstance(request.budget, int) or plan.budget_bytes is None:
            return not isinstance(request.budget, int) and plan.budget_bytes is None
        if request.budget > plan.budget_bytes and plan.replay_flops:  # there is more room now
            return False
        return max(self._peaks(variant.graph, plan, request.sizes, request.in_flight)) <= request.budget

    def _fits_host(self, graph: Graph, plan: Plan, request: Request) -> bool:
        symbols = graph.bind(self._options.imbalance, dict(request.sizes))
        graph = graph.with_alternatives(plan.schedule.alternatives)
        held = (graph.block_bytes(evaluate(graph.values[at].bytes, symbols)) for at, _, _ in plan.schedule.offloads)
        return request.in_flight * sum(held) <= (self._options.offload or 0)

    def _covering(self, sizes: Sizes) -> _MeasuredSizes | None:
        return next((known for own, known in self._measured.items() if _is_within(sizes, own)), None)

    def _learn(self, graph: Graph, plan: Plan, sizes: Sizes, measured: Measured) -> int:
        """Takes a step that was measured, and returns the peak that it should have had."""
        if (known := self._covering(sizes)) is None:
            lowest = dataclasses.replace(plan, peak_bytes=max(self._peaks(graph, plan, sizes, plan.in_flight)))
            known = self._measured[sizes] = _MeasuredSizes(OutsideMemory(), lowest)
        is_full_size, least_bytes = sizes in self._measured, measured.peak.least_bytes
        if plan.budget_bytes is None and is_full_size:
            known.least_bytes = least_bytes if least_bytes > self._controller.limit_bytes else 0
        known.outside.learn(measured.outside, is_full_size, self._controller.tolerance_bytes)
        peak_bytes = plan.budget_bytes
        if peak_bytes is None or measured.in_flight > plan.in_flight:
            peak_bytes = max(self._peaks(graph, plan, sizes, measured.in_flight))
        return peak_bytes + known.outside.bounds.most_bytes


def _is_within(sizes: Sizes, larger: Sizes) -> bool:
    limits = dict(larger)
    return all(size <= limits.get(name, size) for name, size in sizes)
