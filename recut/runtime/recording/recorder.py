"""Records a forward, in which every block is captured or has a wrapper, as the ops of the planner's graph.

The wrappers drop what autograd saves, so each tensor is seen to be freed when Python lets go of it. Those frees become
ops, and a plan that saves a value holds it for longer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recut.compat.autograd import next_sequence_number, nodes_since, saved_tensors_of, sequence_number
from recut.compat.distributed import group_name_of_call
from recut.compat.dynamo import original_module
from recut.compat.frames import calling_frames, calling_modules
from recut.compat.fsdp import ignored_weights
from recut.compat.modules import PATH_DETOURS
from recut.compat.tensors import local_tensors, storage_key
from recut.integrations import gathers_at_each_call, has_sharding_hooks, is_sharding_code
from recut.ir.graph import ModuleCall, Owner, Pin, Work
from recut.ops import OpCall, TransportKind, derivative_scratch_bytes, device_name, flop_factors, name_of, tensors_in
from recut.ops.routes import holds_decisions
from recut.ops.scratch import uncompiled_scratch_bytes
from recut.options import Mark, Policy
from recut.passes.loops.loop import TILED
from recut.passes.marks import FIRST_CHECKPOINT
from recut.runtime.capture.call import offloadable_inputs
from recut.runtime.recording.deliveries import Deliveries, Place
from recut.runtime.recording.nodes import Edge, NodeRecord, edge_to
from recut.runtime.recording.splice import CapturedRun
from recut.runtime.recording.tables import GraphTables
from recut.runtime.replay.op_handling import OpHandling, ReplayAction
from recut.runtime.replay.recorded_results import ResultKey
from recut.runtime.replay.region_call import RegionCall, RegionConfig, reachable_tensors
from recut.runtime.replay.region_pass import site_of
from recut.runtime.replay.routes import routes_among
from recut.runtime.replay.samples import SAMPLE_SIZE

_RNG_STATE_BYTES = 1 << 13  # the CPU generator's state, which a wrapper holds once, and twice more for each draw
_HEAD_SAMPLE_BYTES = 4 * 8 * SAMPLE_SIZE  # of a deferred head's input, weight, bias and labels, which no mode sees
# A wrapper's host time in launches, for its snapshot and for the modes and hooks of both passes. It is the price of the
# block's first op, which only a wrapper's replay runs again. Measured on the CPU with benchmarks/finetune/.
_WRAPPER_LAUNCHES, _LAUNCHES_PER_WRAPPED_OP = 200, 8


@dataclass
class BlockRecord:
    """One call of a block. Op positions are among the recorder's, and node numbers are autograd's."""

    place: Place
    region: RegionConfig
    start: int
    first_node: int
    inputs: list[int]
    stop: int = 0
    end_node: int = 0
    replay_stop: int = 0
    saves: list[int] = field(default_factory=list)
    keys: dict[int, ResultKey] = field(default_factory=dict)  # by op, for those whose results a wrapper can keep
    offloadable: dict[int, int] = field(default_factory=dict)  # the values of such inputs, by their position
    escaping: set[int] = field(default_factory=set)  # its values that the rest of the model can reach
    is_indivisible: bool = False  # it has a collective that a wrapper cannot keep
    may_chain: bool = False
    draws: int = 0
    weight_bytes: int = 0  # those that FSDP gathers for it
    captured: CapturedRun | None = None
    inner_nodes: list[NodeRecord] = field(default_factory=list)  # if it is reentrant: the graph that it threw away
    inner_roots: list[Edge] = field(default_factory=list)


class ForwardRecorder:
    """The record of one forward of a model, or of a part of it. `wrappers` are the regions of its policy."""

    def __init__(self, root: nn.Module, inputs: Any, wrappers: Sequence[tuple[str, str]]) -> None:
        resident = reachable_tensors([root, inputs])
        self.device, self.is_cuda = device_name(resident), any(tensor.is_cuda for tensor in resident)
        self.tables, self.deliveries = GraphTables(resident), Deliveries()
        self.blocks: list[BlockRecord] = []
        self.marks: list[Mark] = []  # the policy's regions within blocks
        self.groups: dict[str, None] = {}  # the process groups that its blocks use
        self.uncaptured: list[tuple[str, str]] = []  # each block that could not be captured, with the reason
        self.node_saves: dict[int, list[int]] = defaultdict(list)  # by autograd node
        self.node_deliveries: dict[int, int] = {}
        self.node_scratch: dict[int, int] = {}  # what a node's backward kernel is known to allocate
        self.graph_nodes: dict[int, int] = {}  # for a graph of our backend: its backward's peak, by its plan
        self.place: Place = ("", 0)
        self.first_node = next_sequence_number()
        self.is_sharded = any(map(has_sharding_hooks, root.modules()))
        self.unsharded = ignored_weights(root) if self.is_sharded else set()
        self._paths = {id(original_module(module)): path for path, module in root.named_modules()}
        self._policies = {path: Policy(kind) for kind, path in wrappers}
        self._stack: list[tuple[tuple[int, int], int, int]] = []  # each running module call, its position and its mark
        self._block: BlockRecord | None = None
        self._fresh: set[int] = set()  # values that are allocated and not yet written

    def record(self, call: OpCall, handling: OpHandling, transport: TransportKind | None) -> None:
        """Adds a call that has just run."""
        tables, facts = self.tables, handling.facts
        if self.is_sharded and any(map(is_sharding_code, calling_frames(None))):
            return
        if handling.action in (ReplayAction.VIEW, ReplayAction.WAIT):
            self._note_delivery(filter(None, map(tables.find, call.inputs[:1])))
            return
        module_call, checkpoint = self._locate()
        tables.note_frees(module_call)
        inputs = [value for tensor in call.inputs for value in self._values_of(tensor, is_read=True)]
        delivery = self._note_delivery(inputs, transport, call)
        # A collective or an `out=` argument replaces all that its target held.
        replaces = handling.action is ReplayAction.TRANSPORT or "out" in call.kwargs
        outputs = []
        for tensor in call.results:
            if (old := tables.find(tensor)) is None or (replaces and tables.values[old].owner is Owner.STEP):
                if old in self._fresh:
                    tables.values[old] = dataclasses.replace(tables.values[old], bytes=0)
                outputs += [tables.add_value(tensor, delivery=delivery)] if storage_key(tensor) else []
        if self._block is not None and handling.draws:
            self._block.draws += 1
        self._fresh.difference_update(inputs)
        self._fresh.update(outputs if handling.allocates else ())
        if later := derivative_scratch_bytes(call) if call.results else 0:
            self.node_scratch[next_sequence_number() - 1] = later
        _, file, line = site_of(None)
        tables.add_op(
            name_of(call.op),
            inputs,
            outputs,
            work=Work.ELEMENTWISE if transport not in (None, TransportKind.COLLECTIVE) else facts.work,
            flops=math.prod(flop_factors(call, facts.work)),
            scratch_bytes=uncompiled_scratch_bytes(call, facts) + (_HEAD_SAMPLE_BYTES if call.op is TILED else 0),
            pin=Pin.ROUTE if outputs and _is_recorded_anyway(call, handling) else None,
            group=group_name_of_call(call.op, tuple(call.args), dict(call.kwargs)) if facts.transport else "",
            call=module_call,
            checkpoint=checkpoint,
            source=f"{file}:{line}" if line else "",
        )

    def offer(self, key: ResultKey) -> None:
        """Notes that a wrapper could keep the results of the op that has just run."""
        if self._block is not None and self.tables.ops[-1].target == key[0]:
            self._block.keys[len(self.tables.ops) - 1] = key

    def note_indivisible(self) -> None:
        """Notes a transport that the running block's wrapper could not keep, and so would always repeat."""
        if self._block is not None and not self._block.is_indivisible:
            self._block.is_indivisible = True
            self.tables.add_op("transport", (), [self.tables.add_bytes(0)], work=Work.TRANSPORT, call=self._call)

    def note_always_wrapped(self) -> None:
        """Notes that the block which has just run will have a wrapper whatever a plan says."""
        for block in self.blocks[-1:]:
            block.region = dataclasses.replace(block.region, selection=None)

    def gathered_bytes(self, weights: Iterable[Tensor]) -> int:
        """What FSDP gathers of some weights."""
        return sum(weight.nbytes for weight in weights if weight not in self.unsharded)

    @contextlib.contextmanager
    def wrapping(self, call: RegionCall) -> Iterator[None]:
        """Around a wrapped call."""
        tables, (module_call, _) = self.tables, self._locate()
        inputs = [value for tensor in call.live_inputs for value in self._values_of(tensor)]
        tables.note_frees(module_call)
        block = self._block = BlockRecord(self.place, call.region, len(tables.ops), call.began, inputs)
        block.offloadable = {at: self._values_of(call.live_inputs[at])[0] for at in call.offloaded_inputs}
        block.replay_stop = tables.add_op("enter", (), [tables.add_bytes(0)], call=module_call) + 1
        if any(map(gathers_at_each_call, call.sharded_weights)):
            self.note_indivisible()
        try:
            yield
        finally:
            self._block = None
        copies = call.record.state.resident.copied_bytes() + call.record.samples.nbytes
        copies += 0 if self.is_cuda else _RNG_STATE_BYTES * (1 + 2 * block.draws)
        if copies:
            block.inputs.append(state := tables.add_bytes(copies))
            tables.add_op("snapshot", (), [state], pin=Pin.EFFECT, scratch_bytes=copies, call=module_call)
        payloads = (value for op in tables.ops[block.start :] if op.work is Work.TRANSPORT for value in op.outputs)
        block.stop = tables.add_op("leave", list(payloads), call=module_call) + 1
        launches = _WRAPPER_LAUNCHES + _LAUNCHES_PER_WRAPPED_OP * (block.stop - block.start)
        tables.ops[block.start] = dataclasses.replace(tables.ops[block.start], inner_kernels=launches)
        block.end_node = next_sequence_number()
        self.blocks.append(block)

    def dropped(self, tensor: Tensor) -> None:
        """Notes a tensor that autograd would have saved."""
        values = self._values_of(tensor)
        self.node_saves[next_sequence_number() - 1] += values
        if self._block is not None:
            self._block.saves += values
            self._block.replay_stop = len(self.tables.ops)

    def returned(self, call: RegionCall, outputs: Sequence[Tensor]) -> None:
        """Notes a wrapped call's results, while its own autograd graph is still there."""
        tables, block = self.tables, self._block
        assert block is not None
        if call.is_reentrant:
            block.inner_nodes = [NodeRecord.of(node) for node in nodes_since(outputs, block.first_node)]
            block.inner_roots = [edge_to(out.grad_fn, out.output_nr) for out in outputs if out.grad_fn is not None]
            block.replay_stop = len(tables.ops)
        block.may_chain = not call.is_reentrant and not call.sharded_weights
        block.weight_bytes = self.gathered_bytes(call.sharded_weights)
        results = [local for tensor in outputs for local in local_tensors(tensor)]
        tables.note_frees(self._call)
        kept = [op for at, op in enumerate(tables.ops[block.start :], block.start) if at in block.keys or op.group]
        copied = {value for op in kept for value in op.outputs}
        for tensor in results:  # a wrapper would keep a copy, so the tensor that leaves is a value of its own
            if (old := tables.find(tensor)) in copied:
                tables.add_op("alias", [old], [tables.add_value(tensor)], call=self._call)
        block.escaping = {value for tensor in results for value in self._values_of(tensor)}

    def captured(
        self, block: nn.Module, args: Sequence[Any], call: Callable[[], tuple[Sequence[Any], CapturedRun]]
    ) -> Sequence[Any]:
        """Notes the call of a captured block as one op, which `splice` replaces."""
        tables, (module_call, _), first_node = self.tables, self._locate(), next_sequence_number()
        inputs = [value for tensor in tensors_in(args) for value in self._values_of(tensor, is_read=True)]
        inputs = [value for value in inputs if tables.values[value].owner is Owner.STEP]
        tables.note_frees(module_call)
        record = BlockRecord(self.place, RegionConfig(self.place[0]), len(tables.ops), first_node, inputs)
        record.offloadable = {at: self._values_of(args[at])[0] for at in offloadable_inputs(args)}
        if any(map(has_sharding_hooks, block.modules())):
            record.weight_bytes = self.gathered_bytes(block.parameters())
        results, record.captured = call()
        add_op = functools.partial(tables.add_op, pin=Pin.EFFECT, call=module_call)
        saved_bytes, forward_bytes = record.captured.footprint[:2]
        add_op("enter", (), [tables.add_bytes(0)])
        record.saves = [tables.add_bytes(saved_bytes)]
        record.replay_stop = add_op("captured", inputs, record.saves, scratch_bytes=forward_bytes - saved_bytes) + 1
        made = (local for tensor in tensors_in(results) for local in local_tensors(tensor))
        outputs = [tables.add_value(local) for local in made if tables.find(local) is None]
        state_bytes = _RNG_STATE_BYTES if record.captured.graph.draws and not self.is_cuda else 0
        state_bytes += record.captured.graph.sample_bytes + record.captured.copied_bytes
        record.inputs.append(state := tables.add_bytes(state_bytes))
        record.stop, record.end_node = add_op("result", (), [*outputs, state]) + 1, next_sequence_number()
        record.escaping = set(outputs)
        self.marks += record.captured.marks(len(self.blocks))
        self.blocks.append(record)
        return results

    def ran_graph(self, start: int, peak_bytes: tuple[int, int], results: Sequence[Tensor]) -> None:
        """Notes a graph of our backend, from the op `start` on. Its plan knows the peak of each of its passes."""
        tables = self.tables
        for node in {tensor.grad_fn for tensor in results if tensor.grad_fn is not None}:
            self.graph_nodes[sequence_number(node)] = peak_bytes[1]
            for tensor, _ in saved_tensors_of(node):
                self._values_of(tensor)
        outputs = [value for tensor in results for value in self._values_of(tensor)]
        made = {value for op in tables.ops[start:] for value in op.outputs}
        held = made.intersection([*tables.live.values(), *(self._block.saves if self._block else ())])
        unseen_bytes = max(0, peak_bytes[0] - sum(map(tables.size, held)))
        tables.add_op("graph", [*outputs, *sorted(held)], scratch_bytes=unseen_bytes, call=self._call)
        if self._block is not None:
            self._block.replay_stop = len(tables.ops)

    def note_backward_scratch(self, results: Sequence[Tensor], scratch_bytes: int) -> None:
        """Notes what the node behind some results is known to allocate, besides the gradients that it gives."""
        self.node_scratch |= {sequence_number(out.grad_fn): scratch_bytes for out in results if out.grad_fn}

    def note_saves(self, nodes: Iterable[Any]) -> None:
        """At the end of forward: notes what the nodes outside every wrapper have saved."""
        for node in nodes:
            for tensor, _ in saved_tensors_of(node):
                self.node_saves[sequence_number(node)] += self._values_of(tensor)
        self.tables.note_frees(-1)

    def _values_of(self, tensor: Tensor, is_read: bool = False) -> list[int]:
        """The values behind a tensor. A storage that nothing was seen to make came from a kernel out of sight.

        The exception is one that uncompiled code reads and that has no history, such as a global table.
        """
        tables, values = self.tables, []
        for local in local_tensors(tensor):
            if (value := tables.find(local)) is None and self.is_sharded and _is_gathered_weight(local):
                value = tables.add_value(local, Owner.WEIGHT)
            elif value is None:
                is_resident = is_read and torch.is_grad_enabled() and local.grad_fn is None
                delivery = len(self.deliveries.all) - 1 if self.deliveries.is_open else None
                value = tables.add_value(local, Owner.INPUT if is_resident else Owner.STEP, delivery)
                if not is_resident:
                    tables.add_op("unseen_kernel", (), [value], call=self._call)
                    self._fresh.add(value)
            values.append(value)
        return values

    def _note_delivery(
        self, inputs: Iterable[int], transport: TransportKind | None = None, call: OpCall | None = None
    ) -> int | None:
        """The delivery whose rows a call's results follow, if any. The call's autograd node follows it too."""
        deliveries, routed = self.deliveries, self.tables.routed
        delivery = next((routed[value] for value in inputs if value in routed), None)
        if transport is not None and not deliveries.is_open:
            delivery = None
        elif transport is not None and (delivery is None and call and not any(map(holds_decisions, call.results))):
            delivery = len(deliveries.all) - 1
        if delivery is not None:
            self.node_deliveries[next_sequence_number() - 1] = delivery
        return delivery

    @property
    def _call(self) -> int:
        return self._stack[-1][1] if self._stack else -1

    def _locate(self) -> tuple[int, int]:
        """The innermost module call that is running, and the number of the policy's region around it, or -1."""
        running = [((frame, id(one)), one) for frame, one in calling_modules() if self._paths.get(id(one))]
        pairs = zip(self._stack, running, strict=False)
        del self._stack[len(list(itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))) :]
        for identity, module in running[len(self._stack) :]:
            path = ".".join(step for step in self._paths[id(module)].split(".") if step not in PATH_DETOURS)
            mark = self._stack[-1][2] if self._stack else -1
            if mark < 0 and self._block is not None and path in self._policies and path != self._block.region.name:
                self.marks.append(Mark(self._policies[path], (mark := FIRST_CHECKPOINT + len(self.marks),)))
            self.tables.calls.append(ModuleCall.of(path, type(module), self._call))
            self._stack.append((identity, len(self.tables.calls) - 1, mark))
        return self._call, self._stack[-1][2] if self._stack else -1


def _is_gathered_weight(tensor: Tensor) -> bool:
    """FSDP's gathered weights were not there when forward began, and compiled code reads them through plain aliases."""
    owned = (list(module.parameters()) for _, module in reversed(calling_modules()))
    weights = next(filter(None, owned), [])  # the innermost module may have none, as a head's tiled graph has
    return any(storage_key(local) == storage_key(tensor) for weight in weights for local in local_tensors(weight))


def _is_recorded_anyway(call: OpCall, handling: OpHandling) -> bool:
    """Whether every wrapper takes a call's results from forward."""
    if handling.action is ReplayAction.TRANSPORT and handling.facts.transport is TransportKind.COLLECTIVE:
        is_known_group = group_name_of_call(call.op, tuple(call.args), dict(call.kwargs))
        return not is_known_group or all(map(holds_decisions, call.inputs))
    if handling.action is ReplayAction.MAY_DECIDE:
        return len(routes_among(call, handling.facts)) == len(call.results)
    return handling.action is ReplayAction.ROUTE
