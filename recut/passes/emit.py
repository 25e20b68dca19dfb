"""Writes a plan out as the forward and backward graphs that AOTAutograd expects."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from recut import compat
from recut.ops import WAIT
from recut.options import Compiler, Options
from recut.partitioner.graph import Graph, Op, Owner
from recut.partitioner.packing import Spelled, spell_out
from recut.partitioner.plan import Schedule
from recut.passes.borrowed import copy_borrowed
from recut.passes.custom_ops import Safeguards
from recut.passes.fence import fence, overwriting
from recut.passes.lower import Lowered
from recut.passes.nodes import elements
from recut.passes.pack import Packer


def emit(
    joint: fx.GraphModule, lowered: Lowered, schedule: Schedule, forward_outputs: int, options: Options
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The two graphs. For Inductor they are fenced, so that it keeps to the plan."""
    in_order = options.compiler is Compiler.INDUCTOR
    results = compat.tree_leaves(joint.graph.output_node().args)
    spelled, packer = spell_out(lowered.graph, schedule), Packer(in_order)
    forward = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in joint.graph.find_nodes(op="placeholder"):
        if not compat.is_tangent(node):
            copies[node] = forward.node_copy(node)
    inputs_end = next(reversed(copies.values()), None)
    for node in lowered.forward:
        copies[node] = compat.copy_node(forward, node, copies.__getitem__)
    ran, packed = _add_packs(forward, copies, lowered, spelled, packer)

    backward = _Backward(joint.graph, lowered, spelled.graph, schedule, packer, packed, copies)
    overwrites = dict(schedule.overwrites)
    for position, index in enumerate(spelled.steps):
        backward.run(index, overwrites.get(position))
    gradients = fx.map_arg(results[forward_outputs:], backward.fetch)
    saves = backward.declare_inputs()
    with forward.inserting_before(inputs_end and inputs_end.next):
        snapshots = {node: _snapshot(forward, copies[node]) for node, is_copy in saves if is_copy}
    # An input that backward writes is listed among forward's results too; there it stands for itself.
    outputs = fx.map_arg(results[:forward_outputs], lambda node: copies.get(node) or copies[node.all_input_nodes[0]])
    saved = [snapshots[node] if is_copy else copies.get(node, node) for node, is_copy in saves]

    halves = (
        compat.finish_graph(joint, forward, list(outputs), slice(forward_outputs), saved),
        compat.finish_graph(joint, backward.graph, list(gradients), slice(forward_outputs, None)),
    )
    if in_order:
        fence(forward, ran)
        fence(backward.graph, backward.ran)
    for half, returned in zip(halves, (outputs, gradients), strict=True):
        copy_borrowed(half.graph, returned, options.structure.transport)
        half.recompile()
    return halves


def _add_packs(
    forward: fx.Graph, copies: dict[fx.Node, fx.Node], lowered: Lowered, spelled: Spelled, packer: Packer
) -> tuple[list[tuple[Op, fx.Node]], dict[int, list[fx.Node]]]:
    """Returns each forward op with its node, and the nodes that hold each packed value."""
    ran: list[tuple[Op, fx.Node]] = []
    packed = {}
    for index in spelled.forward:
        op = spelled.graph.ops[index]
        if index < len(lowered.op_nodes):
            ran.append((op, copies[lowered.op_nodes[index]]))
            continue
        node = lowered.value_nodes[op.inputs[0]]
        source = copies[lowered.waits.get(node, node)]
        with forward.inserting_before(max(source, ran[-1][1]).next):
            packed[op.outputs[0]] = packer.pack(forward, source)
        ran.append((op, max(packed[op.outputs[0]])))
    return ran, packed


def _snapshot(graph: fx.Graph, state: fx.Node) -> fx.Node:
    node = graph.call_function(torch.ops.aten.clone.default, (state,))
    with (value := state.meta["val"]).fake_mode:
        node.meta["val"] = value.detach().clone()
    return node


class _Backward:
    """Builds the backward graph. Views are taken again wherever they are read, from the value's latest write."""

    def __init__(
        self,
        joint: fx.Graph,
        lowered: Lowered,
        whole: Graph,
        schedule: Schedule,
        packer: Packer,
        packed: dict[int, list[fx.Node]],
        forward: dict[fx.Node, fx.Node],
    ) -> None:
        self._ops, self._packer, self._packed = whole.ops, packer, packed
        self.graph = fx.Graph()
        self.ran: list[tuple[Op, fx.Node]] = []
        self._joint, self._lowered = joint, lowered
        self._value = {node: value for value, node in enumerate(lowered.value_nodes)}
        self._saves = set(schedule.saves).difference(schedule.packed)
        self._op_nodes = set(lowered.op_nodes)
        self._forward, self._joint_node = forward, {copy: node for node, copy in forward.items()}
        self._safeguards = Safeguards(lambda saved: self._input(self._joint_node.get(saved, saved), False))
        self._latest: dict[fx.Node, fx.Node] = {}
        self._views: dict[tuple[fx.Node, ...], fx.Node] = {}
        self._inputs: dict[tuple[fx.Node, bool], fx.Node] = {}
        self._replaying = False

    def run(self, index: int, overwritten: int | None) -> None:
        """Adds one op, whose result may take the storage of a value."""
        op = self._ops[index]
        if index >= len(self._lowered.op_nodes):
            self._unpack(op)
            return
        node = self._lowered.op_nodes[index]
        self._replaying = not op.backward
        if node.op == "output":
            return
        if op.target == WAIT:
            self.ran.append((op, self.fetch(node)))
            return
        written: Any = (
            node.args[0] if compat.mutates(node.target) and node.all_input_nodes[0].op == "placeholder" else None
        )
        copy = self._copy(node, lambda read: self._input(read, False) if read is written else self.fetch(read))
        if overwritten is not None:
            copy = overwriting(copy, self.fetch(self._lowered.value_nodes[overwritten]))
        self.ran.append((op, copy))
        if node in self._lowered.precautions:
            self._safeguards.add(self._lowered.precautions[node], self._forward[node], copy)
        self._define(node, copy)

    def _unpack(self, op: Op) -> None:
        node = self._lowered.value_nodes[op.outputs[0]]
        parts = [self._input(part, False) for part in self._packed[op.inputs[0]]]
        unpacked = self._packer.unpack(self.graph, parts, node.meta["val"])
        self._latest[node] = self._latest[self._lowered.waits.get(node, node)] = unpacked
        self.ran.append((op, unpacked))

    def _define(self, node: fx.Node, copy: fx.Node) -> None:
        """Records a write. A tuple is taken apart at once, so that it holds nothing longer than its readers do."""
        self._latest[node] = copy
        wait = self._lowered.waits.get(node)
        if wait is not None:
            self._latest.pop(wait, None)  # an earlier unpack's
            if self._replaying or wait not in self._op_nodes:
                self.fetch(wait)
        if elements(node.meta.get("val")) is not None:
            for user in node.users:  # a result that is an op of its own is a route, and stays forward's
                if user.target is operator.getitem and user.users and user not in self._op_nodes:
                    self._define(user, self._copy(user, self._latest.__getitem__))

    def fetch(self, node: fx.Node) -> fx.Node:
        """The backward graph's node for a joint node."""
        if node in self._latest:
            return self._latest[node]
        if node in self._value:
            return self._saved(node)
        if compat.mutates(node.target):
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
        is_copy = owner is Owner.STATE and (self._replaying or node in self._lowered.written_in_forward)
        return self._input(self._lowered.waits.get(node, node), is_copy)

    def _input(self, node: fx.Node, is_copy: bool) -> fx.Node:
        if (node, is_copy) not in self._inputs:
            placeholder = self._inputs[node, is_copy] = self.graph.placeholder(node.name + "_copy" * is_copy)
            placeholder.target = placeholder.name
            placeholder.meta = {key: value for key, value in node.meta.items() if key != "unbacked_bindings"}
        return self._inputs[node, is_copy]

    def _copy(self, node: fx.Node, transform: Any) -> fx.Node:
        copy = compat.copy_node(self.graph, node, transform)
        copy.meta["autograd_backward"] = True
        return copy

    def declare_inputs(self) -> list[tuple[fx.Node, bool]]:
        """Puts the placeholders in AOTAutograd's order. Returns what forward must save, and whether as a copy."""
        placeholders = self._joint.find_nodes(op="placeholder")
        given = [node for node in placeholders if compat.is_tangent(node)]
        given += [node for node in placeholders if compat.is_backward_state(node)]
        for node in given:
            self._input(node, False)
        bindings = compat.symbol_bindings(self._joint) if self._lowered.graph.symbols else {}
        used = [symbol for node, _ in self._inputs if bindings for symbol in compat.symbols_in(node.meta.get("val"))]
        binders = dict.fromkeys((bindings[symbol], False) for symbol in used if symbol in bindings)
        for node, _ in binders:
            self._input(node, False)
        saves = [key for key in self._inputs if key[0] not in given]
        saves.sort(key=lambda key: (compat.saved_order(key[0]), key not in binders))
        numbers = [key for key in saves if isinstance(key[0].meta.get("val"), compat.NUMBERS)]
        first = next(iter(self.graph.nodes), None)
        for key in reversed([*numbers, *saves[: len(saves) - len(numbers)], *((node, False) for node in given)]):
            if first is not None and first is not self._inputs[key]:
                first.prepend(self._inputs[key])
            first = self._inputs[key]
        return saves
