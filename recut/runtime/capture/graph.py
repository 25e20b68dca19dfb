"""One trace of a block: its joint graph, and the two halves of that graph for each schedule."""

from __future__ import annotations

import dataclasses
import functools
import glob
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from recut.compat.autograd import BACKWARD_OWNS_GRADIENTS
from recut.compat.compilers import (
    BoxedFn,
    as_python,
    boxed,
    compile_eagerly,
    compile_half,
    compile_with_inductor,
)
from recut.compat.dynamo import compile_scope, copy_graph, guard_count, guards_since, written_inputs
from recut.compat.joint import gradient_owners, has_effect_tokens, signatures_without_saves
from recut.compat.nodes import bind_sizes_read_from_inputs
from recut.distributed.agreement import Proposal, propose
from recut.distributed.imbalance import GraphSizeWatch
from recut.errors import NotCaptured
from recut.ir.graph import Graph, ModuleCall, RecordedBlock
from recut.ir.plan import Footprint, Schedule
from recut.options import Compiler, Names, Options, Policy
from recut.partitioner.check import measure_schedule
from recut.passes.alternatives import Offered
from recut.passes.emit.graphs import emit
from recut.passes.emit.host_time import cut_host_time
from recut.passes.marks import MarkedCall, Marker, marked_calls, node_count, number_regions, tag_checkpoints
from recut.passes.origins import Origins, record_origins
from recut.passes.pipeline import inductor_settings, lower_joint
from recut.passes.rewrites.dropout import EAGER_KERNELS
from recut.passes.rewrites.expose_sizes import Sizes, expose_sizes
from recut.passes.rewrites.hidden_copies import WITHOUT_HIDDEN_COPIES
from recut.passes.rewrites.missing_gradients import without_gradients
from recut.runtime.capture.call import VALUE, CapturedCall, Halves, Offloaded, TracedBlock, run_backward, run_forward
from recut.runtime.capture.refusals import has_custom_functions, inner_results
from recut.runtime.rereads import Rereads, find_rereads, most_sample_bytes

_KNOWN = ("aten::", "prims::", "_c10d_functional::")
_REMEMBERED = 64  # schedules with their halves, and footprints


class ForwardResult(NamedTuple):
    """What one forward of a block's graph gave."""

    results: Sequence[Any]
    observed: dict[str, int]  # the sizes that depended on data


class BlockGraph:
    """A Dynamo graph of one call of a block. Equal blocks share it, and each may run it with another schedule.

    AOTAutograd traces the joint graph once, and keeps its own calling convention around the two halves. Those are
    emitted when a schedule is first run, so a new plan needs no new trace.
    """

    graph: Graph  # the planner's
    _joint: fx.GraphModule
    _offered: Offered

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        block: nn.Module,
        path: str,
        options: Options,
        is_region: bool,
    ) -> None:
        """It is made by a backend, while Dynamo compiles. With `is_region`, the whole block is always replayed."""
        bind_sizes_read_from_inputs(module.graph)
        self.path = path  # of the block that was traced
        self._origins = _beneath(record_origins(module, inputs, [block]), block, path)
        self.options = _mark_regions(module, path, options, is_region)
        written = written_inputs(module.graph)
        self._traced = TracedBlock(copy_graph(module), written, inner_results(module), has_custom_functions(module))
        self._signature = expose_sizes(module, observe=options.budget is not None)
        self._output_count = 0
        self._call = self._compile(module, inputs)
        self._reenter, self._guards, self._lock = compile_scope(), guard_count(), threading.Lock()
        self.groups = list(dict.fromkeys(op.group for op in self.graph.ops if op.group and not op.backward))
        self.halves = functools.lru_cache(_REMEMBERED)(self._emit)
        self.footprint = functools.lru_cache(_REMEMBERED)(self._measure)
        self.rereads = functools.lru_cache(_REMEMBERED)(self._find_rereads)
        self.proposal = functools.lru_cache(_REMEMBERED)(self._propose)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        runners = iter([boxed(run_forward), boxed(run_backward)])
        inner = lambda *_, **__: next(runners)  # noqa: E731
        if self.options.compiler is Compiler.EAGER:
            call = compile_eagerly(module, inputs, self._lower, EAGER_KERNELS | WITHOUT_HIDDEN_COPIES, inner)
        else:
            call = compile_with_inductor(module, inputs, self._lower, "", inductor_settings(self.options), True, inner)
        if not self._output_count:
            raise NotCaptured("none of its results needs a gradient")
        return call

    def _lower(
        self,
        joint: fx.GraphModule,
        joint_inputs: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: Collection[int] | None = None,
        **_: Any,
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        """AOTAutograd's partitioner."""
        is_eager = self.options.compiler is Compiler.EAGER
        if self._output_count or (has_effect_tokens(joint.graph) and not is_eager):
            raise NotCaptured("it has a nested graph, or an operator with an effect")
        self._joint, self._output_count = joint, num_fwd_outputs
        self._offered = lower_joint(
            joint,
            num_fwd_outputs,
            static_lifetime_input_indices,
            self._origins,
            self.options,
            replays_draws=is_eager,
        )
        # Any other holder of a result's gradient is in the recorded step, and is counted there.
        self.graph = dataclasses.replace(
            self._offered.graph, donates_saves=False, frees_tangents=BACKWARD_OWNS_GRADIENTS
        )
        if any(op.backward and op.target == "aten::copy_" for op in self.graph.ops):
            raise NotCaptured("its backward writes to a tensor that outlives it")
        return signatures_without_saves(joint, num_fwd_outputs)

    @functools.cached_property
    def alone(self) -> Graph:
        """The graph as a recorded step of this one block, whose results are the next block's to hold."""
        count, total = sum(not op.backward for op in self.graph.ops), len(self.graph.ops)
        block = RecordedBlock("", 0, count, count, (), is_compiled=True, backward=(count, total))
        return dataclasses.replace(self.graph, outputs=(), blocks=(block,))

    @functools.cached_property
    def draws(self) -> bool:
        """Whether it may use a random number generator."""
        precautions = self._offered.lowered.precautions.values()
        return any(op.is_random for op in self.graph.ops) or any(needs.device for needs in precautions)

    @functools.cached_property
    def has_unknown_ops(self) -> bool:
        return any(not op.target.startswith(_KNOWN) and op.outputs for op in self.graph.ops)

    @functools.cached_property
    def sample_bytes(self) -> int:
        """The most that a call holds for the check of what its replays read."""
        return most_sample_bytes(self.graph)

    @functools.cached_property
    def size_watch(self) -> GraphSizeWatch:
        return GraphSizeWatch(self.graph, self.options.imbalance, watches_rows=True)

    def sizes_of(self, args: Sequence[Any]) -> Sizes:
        """The values of its input symbols in a call."""
        return tuple([(name, args[position]) for name, position in self._signature.inputs])

    def _measure(self, schedule: Schedule, sizes: Sizes) -> Footprint:
        return measure_schedule(self.alone, schedule, self.graph.bind(self.options.imbalance, dict(sizes)))

    def _find_rereads(self, schedule: Schedule) -> Rereads:
        return find_rereads(self.graph, schedule, self._offered.lowered.value_nodes)

    def _propose(self, schedule: Schedule) -> Proposal:
        return propose(self.graph, schedule)

    def run(
        self, schedule: Schedule, args: Sequence[Any], offloaded: Offloaded, on_refusal: Callable[[str], None]
    ) -> ForwardResult:
        """Runs forward."""
        halves = self.halves(schedule)
        if halves.accepts is not None and not halves.accepts(dict(self.sizes_of(args))):
            halves = self.halves(schedule, compiles=False)
        call = CapturedCall(self._traced, halves, args, offloaded, self.draws, on_refusal)
        results = call.run(self._call)
        observed = dict(zip(reversed(self._signature.observed), reversed(results), strict=False))
        return ForwardResult(self._signature.users_results(results), observed)

    def _emit(self, schedule: Schedule, compiles: bool = True) -> Halves:
        """The two halves for a schedule. Inductor's code may hold for fewer sizes than the graph itself does."""
        compiles = compiles and self.options.compiler is Compiler.INDUCTOR
        with self._lock, self._reenter():
            with self._offered.taking(schedule.alternatives) as lowered:
                for value, node in ((value, lowered.value_nodes[value]) for value in schedule.saves):
                    lowered.waits.get(node, node).meta[VALUE] = value
                plain = dataclasses.replace(schedule, alternatives=())
                forward, backward = emit(self._joint, lowered, plain, self._output_count, self.options)
            halves = Halves.of(forward, self._output_count)
            if compiles:
                settings = inductor_settings(self.options)
                run = compile_half(forward, settings, is_backward=False), compile_half(backward, settings, True)
                halves = halves._replace(forward=run[0], backward=lambda _: run[1], accepts=guards_since(self._guards))
            else:
                halves = halves._replace(forward=_as_python(forward), backward=self._backwards(backward))
        return halves._replace(rereads=self.rereads(schedule))

    def _backwards(self, backward: fx.GraphModule) -> Any:
        """Gives the backward half for a call in which some of the block's results get no gradient."""
        plain_gradients = [at - self._output_count for at in gradient_owners(self._joint.graph)]

        @functools.cache
        def for_missing(results: frozenset[int]) -> BoxedFn:
            # The backward of a Function need not be linear in its gradients.
            missing = () if self._traced.has_custom_functions else results
            return _as_python(without_gradients(backward, missing, plain_gradients))

        return for_missing


def _as_python(half: fx.GraphModule) -> BoxedFn:
    cut_host_time(half.graph)
    return as_python(half)


def _beneath(origins: Origins, block: nn.Module, path: str) -> Origins:
    """A block's origins, with the block's own call first and around all the others."""
    own = ModuleCall.of(path, type(block))
    calls = (ModuleCall(f"{path}.{call.path}", call.kind, call.parent + 1) for call in origins.calls)
    nodes = (dataclasses.replace(origin, call=origin.call + 1) for origin in origins.nodes)
    return Origins((own, *calls), tuple(nodes), origins.weights)


def _mark_regions(module: fx.GraphModule, path: str, options: Options, is_region: bool) -> Options:
    """Tags the nodes of every region in a block, and returns the options for planning that block by itself."""
    whole = Marker(Policy.PER_BLOCK if is_region else None, Options(policy=options.policy))
    checkpoints, marks = number_regions([*marked_calls(module), MarkedCall(whole, 0, node_count(module))], False)
    tag_checkpoints(module, checkpoints)
    return dataclasses.replace(
        options.without_save_methods().without_budget(),
        budget=options.budget and "min",
        policy=(),
        blocks=(),
        modules=(),
        marks=marks,
        structure=Names(blocks=(glob.escape(path),), transport=options.structure.transport),
        in_flight=1,
        accumulate=False,  # autograd adds a block's gradients to `.grad` as soon as its backward returns
        outputs=None,
        dump=None,
    )
