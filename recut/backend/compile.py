"""The pipeline: Dynamo's graph, the joint graph, the planner's graph, a plan, forward and backward, Inductor."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from recut import ops, scope
from recut.backend import plan_cache
from recut.backend.settings import GraphSettings, drop_outputs
from recut.backend.variants import CompiledGraph, Request, Variant, raising
from recut.compat.compilers import (
    CompiledFn,
    PartitionFn,
    compile_eagerly,
    compile_with_inductor,
    graph_cache_hits,
    without_graph_cache,
)
from recut.compat.dynamo import compile_scope, copy_graph, fake_inputs, guard_count, guards_since, uncounted_on_failure
from recut.compat.joint import is_nested_region
from recut.compat.meta import EXAMPLE_VALUE
from recut.compat.nodes import size_hint
from recut.distributed.agreement import own_rank
from recut.dumps.dump import make_dump
from recut.dumps.write import save
from recut.errors import BudgetError, GraphBreakError, OptionError
from recut.ir.axes import at_largest
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.options import TILE_LOSS, Compiler, DeviceShare, Options
from recut.partitioner.planner import make_plan
from recut.passes.alternatives import Offered
from recut.passes.emit.graphs import emit
from recut.passes.marks import tag_checkpoints
from recut.passes.origins import Origins
from recut.passes.pipeline import inductor_settings, lower_joint
from recut.passes.rewrites.dropout import DECOMPOSITIONS
from recut.passes.rewrites.expose_sizes import expose_sizes
from recut.passes.rewrites.tile_loss import loss_decompositions
from recut.passes.routes import expose_routes
from recut.runtime.progress import noting_if_slow
from recut.runtime.rereads import NO_REREADS, Rereads, find_rereads
from recut.runtime.snapshot.state_hooks import state_hooks

log = logging.getLogger("recut")
_Halves = tuple[fx.GraphModule, fx.GraphModule]


class DynamoGraph:
    """A graph that Dynamo has given the backend, and what it takes to compile it again once Dynamo has returned."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], origins: Origins) -> None:
        self._graph, self._fakes, self._origins, self._reenter = graph, fake_inputs(inputs), origins, compile_scope()
        self._checked_guards = 0  # how many Dynamo itself checks

    def build(self, setting: GraphSettings, inputs: Sequence[Any] | None = None) -> CompiledFn:
        """Compiles it with some settings. `inputs` are given only while Dynamo is waiting for the backend."""
        graph, options = copy_graph(self._graph), setting.options
        tag_checkpoints(graph, setting.checkpoints)
        drop_outputs(graph, setting.unread)
        signature = expose_sizes(graph, observe=setting.observes_sizes)
        request = Request("min" if isinstance(options.budget, DeviceShare) else options.budget, options.in_flight)
        recompile = functools.partial(self._compile_late, graph, setting)
        try:
            if inputs is None:
                first = recompile(request)
            else:
                first = _Compilation(self._origins, setting, request).run(graph, inputs)
        except (OptionError, GraphBreakError) as error:
            first = raising(error)
        if inputs is not None:
            self._checked_guards = guard_count()
        if isinstance(first, Variant):
            return CompiledGraph(first, recompile, signature, setting)
        return (lambda *args: signature.users_results(first(*args))) if signature.observed else first

    def _compile_late(self, graph: fx.GraphModule, setting: GraphSettings, request: Request) -> Any:
        """It compiles at the sizes that Dynamo traced, so the code may assume what is false of larger ones."""
        with self._reenter(), without_graph_cache():
            variant = _Compilation(self._origins, setting, request).run(graph, self._fakes)
            accepts = guards_since(self._checked_guards)
        if not isinstance(variant, Variant):
            return variant
        if not isinstance(variant.plan, Plan) or accepts(dict(request.sizes)):
            return dataclasses.replace(variant, accepts=accepts)
        error = BudgetError(
            "inputs of this size need the graph compiled again, but that code holds only for sizes like those of the "
            "first call. Call with this input first, or under a budget give the largest input as `largest`.",
            variant.plan.peak_bytes,
        )
        return dataclasses.replace(variant, plan=error, run=raising(error))


@dataclasses.dataclass
class _Compilation:
    """One trip through AOTAutograd and the compiler. They call `partition`, unless a cache serves them."""

    origins: Origins
    setting: GraphSettings
    request: Request
    cached: plan_cache.CacheEntry | None = None
    graph: Graph | None = None
    plan: Plan | None = None
    rereads: Rereads = NO_REREADS

    @functools.cached_property
    def options(self) -> Options:
        budget, in_flight = self.request.budget, self.request.in_flight
        return dataclasses.replace(self.setting.options, budget=budget, in_flight=in_flight, device_memory=None)

    def _sizes(self, graph: Graph) -> dict[str, int]:
        return at_largest(graph, dict(self.request.sizes), self.options.largest)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Variant | CompiledFn:
        """A variant for a training graph; for inference, the compiled function alone. `module` is left as it is."""
        key = self._key(module)
        self.cached = plan_cache.load(key)
        try:
            hits = graph_cache_hits()
            run = self._compile(copy_graph(module), inputs, key)
            if self.cached is None and graph_cache_hits() > hits:  # PyTorch's cache has outlived ours
                with without_graph_cache():
                    run = self._compile(copy_graph(module), inputs, key)
        except BudgetError as error:
            assert self.graph is not None
            return self._publish(self.graph, copy.copy(error), raising(error))  # a copy has no traceback
        made = plan_cache.CacheEntry(self.graph, self.plan, self.rereads)
        record = made if self.plan or not self.cached else self.cached
        if record != self.cached:
            plan_cache.store(key, record)
        if record.graph is None or record.plan is None:
            return run
        return dataclasses.replace(self._publish(record.graph, record.plan, run), rereads=record.rereads)

    def _publish(self, graph: Graph, plan: Plan | BudgetError, run: CompiledFn) -> Variant:
        log.info("%s", plan)
        if self.options.dump is not None:
            wrappers = scope.current.model_call.wrappers if scope.current.model_call and self.setting.may_replay else ()
            dump = make_dump(graph, self.options, self._sizes(graph), self.request.agreed, plan)
            save(dataclasses.replace(dump, rank=own_rank(), wrappers=wrappers), Path(self.options.dump))
        return Variant(graph, plan, run, self.request.agreed)

    def partition(
        self,
        joint: fx.GraphModule,
        joint_inputs: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: Collection[int] | None = None,
        **_: Any,
    ) -> _Halves:
        """The pipeline, from the joint graph to its two halves."""
        if self.setting.refusal is not None:  # an inference graph has nothing to plan, and never comes here
            kind, message = self.setting.refusal
            raise kind(message)
        if is_nested_region(joint_inputs):
            return partition_nested(joint, num_fwd_outputs, self.origins, self.setting)
        offered = lower_joint(
            joint,
            num_fwd_outputs,
            static_lifetime_input_indices,
            self.origins,
            self.options,
            may_replay=self.setting.may_replay,
            pins_unknown_ops=bool(state_hooks()),
        )
        self.graph = offered.graph
        if self.cached and self.cached.plan and self.cached.graph == self.graph:
            self.plan = self.cached.plan
        else:
            with noting_if_slow(f"planning {len(self.graph.ops):,} ops"):
                self.plan = make_plan(self.graph, self.options, self._sizes(self.graph), self.request.agreed)
        self.rereads = find_rereads(self.graph, self.plan.schedule, offered.lowered.value_nodes)
        return _halves(joint, offered, self.plan, num_fwd_outputs, self.setting)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], key: str) -> CompiledFn:
        with uncounted_on_failure():
            return run_compiler(module, inputs, self.partition, self.setting, key)

    def _key(self, module: fx.GraphModule) -> str:
        """Covers all that a plan depends on. PyTorch's own key omits node metadata and the values of symbols."""
        bodies = [body for body in module.modules() if isinstance(body, fx.GraphModule)]
        marks = [self.origins.of(node) for body in bodies for node in body.graph.nodes]
        inputs = [node.meta.get(EXAMPLE_VALUE) for node in module.graph.find_nodes(op="placeholder")]
        layouts = [
            (type(value).__name__, value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            if isinstance(value, torch.Tensor)
            else size_hint(value)
            for value in inputs
            if isinstance(value, torch.Tensor | torch.SymInt)
        ]
        options = dataclasses.replace(self.options, dump=None), self.options.offered_rewrites
        setting = self.setting.refusal is None, self.setting.may_replay, self.setting.checkpoints
        origins = marks, self.origins.calls, sorted(self.origins.weights)
        state = torch.is_grad_enabled(), bool(state_hooks()), ops.declarations_key()
        code = [body.code for body in bodies]
        return plan_cache.cache_key(code, layouts, self.request, options, setting, origins, state)


def partition_nested(joint: fx.GraphModule, outputs: int, origins: Origins, setting: GraphSettings) -> _Halves:
    """Cuts the body of a `nested_compile_region` where that is fastest. To the graph around it, each half is one op."""
    plain = Options(hardware=setting.options.hardware, compiler=setting.options.compiler)
    offered = lower_joint(joint, outputs, None, origins, plain, pins_unknown_ops=bool(state_hooks()))
    return _halves(joint, offered, make_plan(offered.graph, plain), outputs, setting)


def _halves(joint: fx.GraphModule, offered: Offered, plan: Plan, outputs: int, setting: GraphSettings) -> _Halves:
    with offered.taking(plan.schedule.alternatives) as lowered:
        schedule = dataclasses.replace(plan.schedule, alternatives=())
        forward, backward = emit(joint, lowered, schedule, outputs, setting.options)
        if setting.options.compiler is Compiler.INDUCTOR and setting.may_replay:
            expose_routes(forward, lowered)
    return forward, backward


def run_compiler(
    module: fx.GraphModule, inputs: Sequence[Any], partition: PartitionFn, setting: GraphSettings, key: str
) -> CompiledFn:
    """Hands a Dynamo graph to AOTAutograd and the compiler that the options name."""
    options = setting.options
    if options.compiler is Compiler.EAGER:
        losses = loss_decompositions() if TILE_LOSS in options.allowed_rewrites else {}
        return compile_eagerly(module, inputs, partition, DECOMPOSITIONS | losses)
    # With nothing asked of it, a graph overwrites its saves as stock does.
    recomputes = options.recomputes or setting.may_replay
    return compile_with_inductor(module, inputs, partition, key, inductor_settings(options), recomputes)
