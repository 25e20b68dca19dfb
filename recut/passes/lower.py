"""Lowers AOTAutograd's joint graph to the small graph, and keeps the way back."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from recut import compat
from recut.options import Compiler, Options
from recut.partitioner.graph import Graph, Kernel, Op, Owner, Pin, Value, Work
from recut.partitioner.sizes import Size, product
from recut.passes import operators
from recut.passes.origins import Origin, Origins
from recut.passes.pack import memory_order
from recut.passes.pins import checkpoint_of, name_of_node, pin_of
from recut.passes.symbols import estimate_symbols, size_of

# Resident state up to this size is copied if backward reads it, since code outside the graph may write it first.
# A larger tensor is copied only if the graph itself writes it; otherwise autograd's version check guards it.
_COPIED_STATE_BYTES = 1 << 18
_MASKS = ("attn_mask", "attn_bias")


@dataclass(frozen=True)
class Lowered:
    """The small graph beside the joint graph's nodes.

    `op_nodes` and `value_nodes` follow the small graph's order. `waits` maps a collective's result to its wait, and
    `written` holds the inputs that each pass writes to.
    """

    graph: Graph
    forward: Sequence[fx.Node]
    op_nodes: Sequence[fx.Node]
    value_nodes: Sequence[fx.Node]
    waits: dict[fx.Node, fx.Node]
    written_in_forward: Collection[fx.Node]


def lower(
    joint: fx.GraphModule, forward_outputs: int, static_inputs: Collection[int], origins: Origins, options: Options
) -> Lowered:
    """The small graph of a joint graph whose first `forward_outputs` results are forward's."""
    results = compat.tree_leaves(joint.graph.output_node().args)
    forward, backward = _split_passes(joint.graph, results[:forward_outputs])
    written = {node.args[0] for node in forward if compat.mutates(node.target) and isinstance(node.args[0], fx.Node)}
    builder = _Builder(origins, options)
    for position, node in enumerate(joint.graph.find_nodes(op="placeholder")):
        builder.add_value(node, _owner(node, position in static_inputs, node in written, origins))
    for nodes, is_backward in ((forward, False), (backward, True)):
        for node in nodes:
            builder.add(node, is_backward)

    def behind(some: Sequence[Any], is_backward: bool) -> tuple[int, ...]:
        nodes = (node for node in some if isinstance(node, fx.Node) and (is_backward or node not in late))
        return tuple(dict.fromkeys(value for node in nodes for value in builder.reads[node]))

    late = set(backward)
    outputs, gradients = behind(results[:forward_outputs], False), behind(results[forward_outputs:], True)
    builder.return_from_backward(gradients, joint.graph.output_node())
    symbols = estimate_symbols([*joint.graph.find_nodes(op="placeholder"), *forward, *backward])
    device = _device_name([node.meta.get("val") for node in builder.value_nodes])
    graph = Graph(tuple(builder.values), tuple(builder.ops), outputs, gradients, origins.calls, symbols, device)
    return Lowered(graph, forward, builder.op_nodes, builder.value_nodes, builder.waits, written)


def _split_passes(graph: fx.Graph, forward_results: Sequence[Any]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The live nodes of each pass. Inductor's rewrites leave some untagged; those go where their readers are."""
    late: set[fx.Node] = set()
    early = {node for node in forward_results if isinstance(node, fx.Node)}
    begun = False
    for node in graph.nodes:
        tag = compat.pass_tag(node)
        begun |= tag == "backward"
        if node.op == "placeholder":
            late.update([node] if compat.is_tangent(node) else [])
        elif not late.isdisjoint(node.all_input_nodes) or (tag == "backward" and compat.mutates(node.target)):
            late.add(node)
        elif tag == "forward" or not begun:
            early.add(node)
    early -= late
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in live or node.is_impure():
            live.add(node)
            live.update(node.all_input_nodes)
            if node in early and node.op != "output":
                early.update(node.all_input_nodes)
    body = [node for node in graph.nodes if node in live and node.op not in ("placeholder", "output")]
    return [node for node in body if node in early], [node for node in body if node not in early]


def _owner(node: fx.Node, static: bool, written: bool, origins: Origins) -> Owner:
    value = node.meta.get("val")
    if compat.is_tangent(node):
        return Owner.TANGENT
    if not isinstance(value, torch.Tensor):
        return Owner.INPUT
    if written:
        return Owner.STATE
    if compat.input_position(node) in origins.weights:
        return Owner.WEIGHT
    size = _bytes(value)
    small = static and isinstance(size, int) and size <= _COPIED_STATE_BYTES
    return Owner.STATE if small else Owner.WEIGHT if static else Owner.INPUT


def _bytes(tensor: torch.Tensor) -> Size:
    return product(tensor.element_size(), *map(size_of, tensor.shape))


def _device_name(values: Sequence[Any]) -> str:
    devices = (value.device for value in values if isinstance(value, torch.Tensor) and value.device.type != "cpu")
    device = next(devices, torch.device("cpu"))
    return torch.cuda.get_device_name(device) if device.type == "cuda" and torch.cuda.is_available() else device.type


class _Builder:
    """Sorts nodes into ops, which allocate or act, and the views and arithmetic that only refer to values."""

    def __init__(self, origins: Origins, options: Options) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.value_nodes: list[fx.Node] = []
        self.op_nodes: list[fx.Node] = []
        self.reads: dict[fx.Node, tuple[int, ...]] = {}
        self.waits: dict[fx.Node, fx.Node] = {}
        self._origins, self._options = origins, options
        self._latest = Origin()

    def add_value(self, node: fx.Node, owner: Owner = Owner.STEP, tensor: Any = None) -> int:
        """`tensor` is for a result that nothing reads, which has no node of its own."""
        value = node.meta.get("val") if tensor is None else tensor
        if isinstance(value, torch.Tensor):
            dtype, shape = str(value.dtype).removeprefix("torch."), tuple(map(size_of, value.shape))
            packable = owner is Owner.STEP and memory_order(value) is not None
            self.values.append(Value(node.name, product(value.element_size(), *shape), dtype, shape, owner, packable))
        else:
            self.values.append(Value(node.name, 0, "object", (), owner))
        self.value_nodes.append(node)
        if tensor is None:
            self.reads[node] = (len(self.values) - 1,)
        return len(self.values) - 1

    def add(self, node: fx.Node, backward: bool) -> None:
        if node in self.reads:  # one result of an op
            return
        name, sources = name_of_node(node), node.all_input_nodes
        reads = tuple(dict.fromkeys([value for source in sources for value in self.reads[source]]))
        number = isinstance(node.meta.get("val"), compat.NUMBERS) and not compat.binds_sizes(node)
        self.reads[node] = reads
        if name == operators.WAIT:
            self._add_wait(node, backward)
        elif number and "::sym_" in name and not backward:  # a size, which forward always has to give
            self.add_value(node, Owner.INPUT)
        elif node.op == "get_attr" or node.target is operator.getitem or (number and not operators.tensors(sources)):
            return
        elif not operators.is_view(node.target) or compat.binds_sizes(node):
            self._add_op(node, reads, backward)

    def return_from_backward(self, gradients: Sequence[int], output: fx.Node) -> None:
        """A gradient can be a forward value, which backward must then have."""
        computed = {value for op in self.ops if op.backward for value in op.outputs}
        if passed := tuple(value for value in gradients if value not in computed):
            self.ops.append(Op("return", "return", passed, (), backward=True, kernel=Kernel.FUSED, pin=Pin.EFFECT))
            self.op_nodes.append(output)

    def _add_op(self, node: fx.Node, reads: tuple[int, ...], backward: bool) -> None:
        value = node.meta.get("val")
        results = [value] if isinstance(value, torch.Tensor) else operators.tensors(node)
        work = operators.work_of(node.target, self._options.structure.transport)
        origin = self._locate(node)
        pin = pin_of(node, work, results, origin.mask)
        if work is Work.TRANSPORT and name_of_node(node).startswith("_c10d") and not _is_awaited(node):
            pin = pin or Pin.EFFECT
        kernel = Kernel.EXTERN
        if not results and not compat.binds_sizes(node):
            kernel = Kernel.EXTERN if "_assert" in name_of_node(node) else Kernel.FUSED
        elif self._options.compiler is Compiler.INDUCTOR:
            kernel = Kernel.FUSED if name_of_node(node) == "aten::copy_" else operators.kernel_of(node.target)
        for mask in (compat.argument(node, name) for name in _MASKS if work is Work.ATTENTION):
            for masking in self.reads.get(mask, ()):  # its huge entries would flush the rest of their blocks to zero
                self.values[masking] = dataclasses.replace(self.values[masking], packable=False)
        outputs = () if compat.mutates(node.target) or value is None else tuple(self._add_results(node, value))
        op = Op(
            name=node.name,
            target=name_of_node(node),
            inputs=reads,
            outputs=outputs,
            backward=backward,
            kernel=kernel,
            work=work if results else Work.ELEMENTWISE,
            flops=product(*map(size_of, operators.flop_factors(node, work, results, kernel))),
            pin=pin,
            widens=_widens(node, results),
            group=compat.group_name(node) if work is Work.TRANSPORT else "",
            call=origin.call,
            checkpoint=checkpoint_of(node),
            source=origin.source,
        )
        self.ops.append(op)
        self.op_nodes.append(node)

    def _add_results(self, node: fx.Node, value: Any) -> list[int]:
        if not isinstance(value, tuple | list):
            return [self.add_value(node)]
        self.reads[node] = ()
        results = []
        for position, element in enumerate(value):
            picks = [user for user in node.users if user.target is operator.getitem and user.args[1] == position]
            if picks:
                results += self._add_results(picks[0], element)
                for twin in picks[1:]:
                    twin.replace_all_uses_with(picks[0])
                    self.reads[twin] = ()
            elif isinstance(element, torch.Tensor):
                results.append(self.add_value(node, tensor=element))
        return results

    def _add_wait(self, node: fx.Node, backward: bool) -> None:
        """A wait belongs to its collective. If other ops run in between, an op here holds the buffers until then."""
        source = node.all_input_nodes[0]
        launch = source.all_input_nodes[0] if source.target is operator.getitem else source
        if name_of_node(launch) not in ("", operators.WAIT) and operators.work_of(launch.target, ()) is Work.TRANSPORT:
            self.waits.setdefault(source, node)
        if not self.op_nodes or self.op_nodes[-1] is not launch:
            sent = (value for sender in launch.all_input_nodes for value in self.reads[sender] if source in self.waits)
            held = tuple(dict.fromkeys([*self.reads[source], *sent]))
            self.ops.append(Op(node.name, operators.WAIT, held, (), backward, pin=Pin.EFFECT, call=self._latest.call))
            self.op_nodes.append(node)

    def _locate(self, node: fx.Node) -> Origin:
        """A node that a rewrite left with no origin takes that of the nearest reader with one, or of the last op."""
        reader = node
        for _ in range(8):
            if origin := self._origins.of(reader):
                self._latest = origin
                break
            reader = next(iter(reader.users), reader)
        return self._latest


def _is_awaited(node: fx.Node) -> bool:
    results = [user for user in node.users if user.target is operator.getitem] or [node]
    return all(any(name_of_node(user) == operators.WAIT for user in result.users) for result in results)


def _widens(node: fx.Node, results: Sequence[torch.Tensor]) -> bool:
    if name_of_node(node) not in ("prims::convert_element_type", "aten::_to_copy"):
        return False
    source = operators.tensors(node.args[0])[0]
    return source.is_floating_point() and results[0].element_size() > source.element_size()
