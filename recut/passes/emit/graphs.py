"""Writes a plan out as the forward and backward graphs that AOTAutograd expects."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from recut.compat.aliases import tree_leaves
from recut.compat.joint import finish_graph, is_backward_state, is_tangent, saved_order
from recut.compat.meta import FAKE_VALUE, IS_BACKWARD, UNBACKED_BINDINGS
from recut.compat.nodes import NUMBER_TYPES, copy_node, is_mutating, symbol_bindings, symbols_in
from recut.ir.graph import Graph, Op, Owner
from recut.ir.plan import Schedule
from recut.ops import WAIT
from recut.ops.custom.offload import RELOAD
from recut.options import Compiler, Options
from recut.partitioner.stand_ins import AWAIT, ExpandedSchedule, expand_schedule
from recut.passes.custom_ops import ReplayGuards
from recut.passes.emit.check_transfers import check_transfers
from recut.passes.emit.fence import fence, overwriting
from recut.passes.emit.releases import wait_for_releases
from recut.passes.emit.stand_ins import StandInEmitter, wait_for_copy
from recut.passes.emit.transport_copies import copy_borrowed
from recut.passes.lower import Lowered
from recut.passes.nodes import elements, name_of_node
from recut.save_methods.base import SaveMethod

_Stored = dict[int, tuple[SaveMethod, list[fx.Node]]]  # by value: its save method, and its stand-in's forward nodes


def emit(
    joint: fx.GraphModule, lowered: Lowered, schedule: Schedule, forward_outputs: int, options: Options
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The two graphs. For Inductor they are fenced, so that it keeps to the plan."""
    assert not schedule.alternatives, "`lowered` must have taken them"
    in_order = options.compiler is Compiler.INDUCTOR
    results = tree_leaves(joint.graph.output_node().args)
    expanded, emitter = expand_schedule(lowered.graph, schedule), StandInEmitter(in_order, options.offload)
    forward = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in joint.graph.find_nodes(op="placeholder"):
        if not is_tangent(node):
            copies[node] = forward.node_copy(node)
    inputs_end = next(reversed(copies.values()), None)
    for node in lowered.forward:
        copies[node] = copy_node(forward, node, copies.__getitem__)
    ran, stored = _add_stores(forward, copies, lowered, expanded, emitter)

    backward = _BackwardBuilder(joint.graph, lowered, expanded.graph, schedule, emitter, stored, copies)
    overwrites, deferred = dict(schedule.overwrites), _waited_later(expanded)
    for position, index in enumerate(expanded.steps):
        backward.run(index, overwrites.get(position), position in deferred)
    gradients = fx.map_arg(results[forward_outputs:], backward.fetch)
    saves = backward.declare_inputs()
    with forward.inserting_before(inputs_end and inputs_end.next):
        snapshots = {node: _snapshot(forward, copies[node]) for node, is_copy in saves if is_copy}
    # An input that backward writes is listed among forward's results too; there it stands for itself.
    outputs = fx.map_arg(results[:forward_outputs], lambda node: copies.get(node) or copies[node.all_input_nodes[0]])
    saved = [snapshots[node] if is_copy else copies.get(node, node) for node, is_copy in saves]

    halves = (
        finish_graph(joint, forward, list(outputs), slice(forward_outputs), saved),
        finish_graph(joint, backward.graph, list(gradients), slice(forward_outputs, None)),
    )
    if in_order:
        fence(forward, ran)
        fence(backward.graph, backward.ran)
    for half, returned in zip(halves, (outputs, gradients), strict=True):
        copy_borrowed(half.graph, returned, options.structure.transport)
        if options.budget is not None:
            wait_for_releases(half.graph)
        check_transfers(half.graph)
        half.recompile()
    return halves


def _waited_later(expanded: ExpandedSchedule) -> set[int]:
    """The positions in backward of the ops whose wait the plan places."""
    written, found = dict[int, int](), set()
    for position, op in enumerate(map(expanded.graph.ops.__getitem__, expanded.steps)):
        written.update(dict.fromkeys(op.outputs, position))
        found.update([written[op.inputs[0]]] if op.target == AWAIT else [])
    return found


def _add_stores(
    forward: fx.Graph,
    copies: dict[fx.Node, fx.Node],
    lowered: Lowered,
    expanded: ExpandedSchedule,
    emitter: StandInEmitter,
) -> tuple[list[tuple[Op, fx.Node]], _Stored]:
    """Returns each forward op with its node, and what holds each stored value."""
    ran: list[tuple[Op, fx.Node]] = []
    stored: _Stored = {}
    by_store = {stand_in.store: stand_in for stand_in in expanded.stand_ins}
    for index in expanded.forward:
        op = expanded.graph.ops[index]
        if op.target == AWAIT:
            (ticket,) = stored[op.inputs[0]][1]
            with forward.inserting_before(ran[-1][1].next):
                ran.append((op, wait_for_copy(ticket.all_input_nodes[0], ticket)))
            continue
        if index not in by_store:
            ran.append((op, copies[lowered.op_nodes[index]]))
            continue
        value, method = by_store[index].value, by_store[index].method
        node = lowered.value_nodes[value]
        source = copies[lowered.waits.get(node, node)]
        with forward.inserting_before(max(source, ran[-1][1]).next):
            parts = emitter.store(forward, method, source)
        stored[value] = method, parts
        ran.append((op, max(parts)))
    return ran, stored


def _snapshot(graph: fx.Graph, state: fx.Node) -> fx.Node:
    node = graph.call_function(torch.ops.aten.clone.default, (state,))
    with (value := state.meta[FAKE_VALUE]).fake_mode:
        node.meta[FAKE_VALUE] = value.detach().clone()
    return node


class _BackwardBuilder:
    """Builds the backward graph. Views are taken again wherever they are read, from the value's latest write."""

    def __init__(
        self,
        joint: fx.Graph,
        lowered: Lowered,
        whole: Graph,
        schedule: Schedule,
        emitter: StandInEmitter,
        stored: _Stored,
        forward: dict[fx.Node, fx.Node],
    ) -> None:
        self._ops, self._emitter, self._stored = whole.ops, emitter, stored
        self.graph = fx.Graph()
        self.ran: list[tuple[Op, fx.Node]] = []
        self._joint, self._lowered = joint, lowered
        self._value = {node: value for value, node in enumerate(lowered.value_nodes)}
        self._saves = set(schedule.saves).difference(stored)
        self._op_nodes = set(lowered.op_nodes)
        self._forward, self._joint_node = forward, {copy: node for node, copy in forward.items()}
        self._safeguards = ReplayGuards(lambda saved: self._input(self._joint_node.get(saved, saved), False))
        self._latest: dict[fx.Node, fx.Node] = {}
        self._views: dict[tuple[fx.Node, ...], fx.Node] = {}
        self._inputs: dict[tuple[fx.Node, bool], fx.Node] = {}
        self._replaying = self._looping = False

    def run(self, index: int, overwritten: int | None, is_waited_later: bool) -> None:
        """Adds one op, whose result may take the storage of a value."""
        op = self._ops[index]
        if op.target == AWAIT:
            self._wait(op)
            return
        if index >= len(self._lowered.op_nodes):
            self._load(op)
            return
        node = self._lowered.op_nodes[index]
        self._replaying, self._looping = not op.backward, bool(op.inner_kernels)
        if node.op == "output":
            return
        if op.target == WAIT:
            self.ran.append((op, self.fetch(node)))
            return
        written: Any = (
            node.args[0] if is_mutating(node.target) and node.all_input_nodes[0].op == "placeholder" else None
        )
        copy = self._copy(node, lambda read: self._input(read, False) if read is written else self.fetch(read))
        if overwritten is not None:
            copy = overwriting(copy, self.fetch(self._lowered.value_nodes[overwritten]))
        self.ran.append((op, copy))
        if node in self._lowered.precautions:
            self._safeguards.add(self._lowered.precautions[node], self._forward[node], copy)
        self._define(node, copy, is_waited_later)

    def _load(self, op: Op) -> None:
        node, (method, parts) = self._lowered.value_nodes[op.outputs[0]], self._stored[op.outputs[0]]
        loaded = self._emitter.load(
            self.graph, method, [self._input(part, False) for part in parts], node.meta[FAKE_VALUE]
        )
        self._latest[node] = self._latest[self._lowered.waits.get(node, node)] = loaded
        self.ran.append((op, loaded))

    def _wait(self, op: Op) -> None:
        node = self._lowered.value_nodes[op.inputs[0]]
        if op.inputs[0] in self._stored and name_of_node(loaded := self._latest[node]) == RELOAD:
            self.ran.append((op, wait_for_copy(loaded, loaded.all_input_nodes[0])))
        else:
            self.ran.append((op, self.fetch(self._lowered.waits[node])))

    def _define(self, node: fx.Node, copy: fx.Node, is_waited_later: bool = False) -> None:
        """Records a write. A tuple is taken apart at once, so that it holds nothing longer than its readers do."""
        self._latest[node] = copy
        wait = self._lowered.waits.get(node)
        if wait is not None:
            self._latest.pop(wait, None)  # an earlier load's
            if not is_waited_later and (self._replaying or wait not in self._op_nodes):
                self.fetch(wait)
        if elements(node.meta.get(FAKE_VALUE)) is not None:
            for user in node.users:  # a result that is an op of its own is a route, and stays forward's
                if user.target is operator.getitem and user.users and user not in self._op_nodes:
                    self._define(user, self._copy(user, self._latest.__getitem__))

    def fetch(self, node: fx.Node) -> fx.Node:
        """The backward graph's node for a joint node."""
        if node in self._latest:
            return self._latest[node]
        if node in self._value:
            return self._saved(node)
        if is_mutating(node.target):
            raise AssertionError(f"backward reads the result of {node.name}, a write that forward made")
        awaited = next(iter(node.all_input_nodes), node)
        if self._lowered.waits.get(awaited) is node and awaited not in self._latest:
            return self._saved(awaited)
        sources = {source: self.fetch(source) for source in node.all_input_nodes}
        key = (node, *sources.values())
        if key not in self._views:
            self._views[key] = self._copy(node, sources.__getitem__)
        return self._views[key]

    def _saved(self, node: fx.Node) -> fx.Node:
        owner = self._lowered.graph.values[self._value[node]].owner
        if owner in (Owner.STEP, Owner.STATE) and self._value[node] not in self._saves:
            raise AssertionError(f"backward reads {node.name}, which the plan does not save")
        # Backward's own ops read state as they would with no recompute, unless forward has overwritten it.
        is_replay = self._replaying or self._looping  # a loop computes its tiles again
        is_copy = owner is Owner.STATE and (is_replay or node in self._lowered.written_in_forward)
        return self._input(self._lowered.waits.get(node, node), is_copy)

    def _input(self, node: fx.Node, is_copy: bool) -> fx.Node:
        if (node, is_copy) not in self._inputs:
            placeholder = self._inputs[node, is_copy] = self.graph.placeholder(
                f"{node.name}_copy" if is_copy else node.name
            )
            placeholder.target = placeholder.name
            placeholder.meta.update(node.meta)
            placeholder.meta.pop(UNBACKED_BINDINGS, None)
        return self._inputs[node, is_copy]

    def _copy(self, node: fx.Node, transform: Any) -> fx.Node:
        copy = copy_node(self.graph, node, transform)
        copy.meta[IS_BACKWARD] = True
        return copy

    def declare_inputs(self) -> list[tuple[fx.Node, bool]]:
        """Puts the placeholders in AOTAutograd's order. Returns what forward must save, and whether as a copy."""
        placeholders = self._joint.find_nodes(op="placeholder")
        given = [node for node in placeholders if is_tangent(node)]
        given += [node for node in placeholders if is_backward_state(node)]
        for node in given:
            self._input(node, False)
        bindings = symbol_bindings(self._joint) if self._lowered.graph.symbols else {}
        used = [symbol for node, _ in self._inputs if bindings for symbol in symbols_in(node.meta.get(FAKE_VALUE))]
        binders = dict.fromkeys((bindings[symbol], False) for symbol in used if symbol in bindings)
        for node, _ in binders:
            self._input(node, False)
        saves = [key for key in self._inputs if key[0] not in given]
        saves.sort(key=lambda key: (saved_order(key[0]), key not in binders))
        numbers = [key for key in saves if isinstance(key[0].meta.get(FAKE_VALUE), NUMBER_TYPES)]
        first = next(iter(self.graph.nodes), None)
        for key in reversed([*numbers, *saves[: len(saves) - len(numbers)], *((node, False) for node in given)]):
            if first is not None and first is not self._inputs[key]:
                first.prepend(self._inputs[key])
            first = self._inputs[key]
        return saves
