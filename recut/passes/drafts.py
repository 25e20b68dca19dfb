"""Lets a rewrite add nodes to the joint graph beside those that they may replace.

The new nodes have no readers unless a plan takes them; see `alternatives.py`.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recut.compat.joint import is_tangent
from recut.compat.meta import CHECKPOINT_ID, CHECKPOINT_POLICY, CUSTOM, FAKE_VALUE, STACK_TRACE
from recut.compat.nodes import binds_sizes, create_node, symbol_bindings, sympy_expression
from recut.compat.operators import fake_mode_of, is_surely_contiguous
from recut.ir.graph import Op, Owner, Pin, Work
from recut.ir.sizes import evaluate
from recut.ops import aten, is_built_in, is_view
from recut.passes.builder import Descriptions
from recut.passes.fake_results import FakeResults
from recut.passes.lower import Lowered
from recut.passes.nodes import name_of_node, tensors, view_chain
from recut.passes.size_nodes import build_size

_aten = torch.ops.aten
_INHERITED = (CUSTOM, STACK_TRACE, CHECKPOINT_ID, CHECKPOINT_POLICY)
_MOST_HOISTED = 200  # nodes


class NotApplicable(Exception):
    """A rewrite does not apply here. The message says why, to a user."""


def origin_meta(node: fx.Node) -> dict[str, Any]:
    """What a new node takes from an old one: its place in the model, and its checkpoint."""
    return {key: node.meta[key] for key in _INHERITED if key in node.meta}


def fake(node: fx.Node) -> Tensor:
    """The fake tensor of a node that returns one."""
    return node.meta[FAKE_VALUE]  # type: ignore[no-any-return]


def gives_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get(FAKE_VALUE), Tensor)


def shape_of_node(node: fx.Node) -> tuple[Any, ...]:
    """A tensor's sizes as numbers and SymPy expressions, which compare without adding a guard."""
    return tuple(map(sympy_expression, fake(node).shape))


class JointStep:
    """A lowered joint graph, with the lookups that rewrites share."""

    def __init__(self, joint: fx.Graph, lowered: Lowered) -> None:
        self.joint, self.lowered, self.graph = joint, lowered, lowered.graph
        self.position = {node: at for at, node in enumerate(lowered.op_nodes)}  # of each op's node
        self.order = {node: at for at, node in enumerate(joint.nodes)}
        self.producers = self.graph.producers()
        self.readers: dict[int, list[int]] = defaultdict(list)
        for at, op in enumerate(self.graph.ops):
            for value in op.inputs:
                self.readers[value].append(at)
        self.results = {*self.graph.outputs, *self.graph.gradients}
        self.symbols = self.graph.bind(1.0)
        self.output = joint.output_node()
        self.descriptions = Descriptions()  # of the drafts' nodes
        self.fake_results = FakeResults(fake_mode_of(self.output), self.descriptions.signatures)
        self._forward = set(lowered.forward)

    @functools.cached_property
    def bindings(self) -> dict[Any, fx.Node]:
        return symbol_bindings(self.joint)

    @functools.cached_property
    def tangents(self) -> list[frozenset[int]]:
        """For each op, the gradients of the step's outputs from which it follows."""
        of_value = {at: frozenset([at]) for at, value in enumerate(self.graph.values) if value.owner is Owner.TANGENT}
        found = []
        for op in self.graph.ops:
            found.append(own := frozenset[int]().union(*filter(None, map(of_value.get, op.inputs))))
            of_value.update(dict.fromkeys(op.outputs, own))
        return found

    def bytes_of(self, node: fx.Node) -> int:
        """The bytes of a node's storage, at the traced sizes."""
        return evaluate(self.graph.values[self.lowered.reads[node][0]].bytes, self.symbols)

    def common_path(self, nodes: Iterable[fx.Node]) -> str:
        """The innermost module around some ops."""
        steps = zip(*(path.split(".") for path in set(map(self.path_of, nodes))), strict=False)
        return ".".join(same[0] for same in itertools.takewhile(lambda names: len(set(names)) == 1, steps))

    def op_of(self, node: fx.Node) -> Op | None:
        return self.graph.ops[self.position[node]] if node in self.position else None

    def path_of(self, node: fx.Node) -> str:
        return self.graph.path(self.graph.ops[self.position[node]])

    def is_backward(self, node: fx.Node) -> bool:
        return is_tangent(node) if node.op == "placeholder" else node not in self._forward

    def users(self, node: fx.Node) -> list[fx.Node]:
        """The live nodes that read a node's values, and not only its sizes."""
        live = (user for user in node.users if user in self.lowered.reads or user.op == "output")
        named = ((user, name_of_node(user)) for user in live if user in self.order)
        return [user for user, name in named if "::sym_" not in name and name not in aten.SHAPED_LIKE]

    def last_before_readers(self, ops: Collection[fx.Node], results: Iterable[fx.Node]) -> fx.Node:
        """Of some ops that are to be replaced, the last that runs before any other op reads one of their results."""
        own = {self.position[node] for node in ops if node in self.position}
        readers = (at for node in results for value in self.lowered.reads[node] for at in self.readers[value])
        first_reader = min((at for at in readers if at not in own), default=len(self.graph.ops))
        return self.lowered.op_nodes[max(at for at in own if at < first_reader)]


class Draft:
    """New nodes that would run in the place of the op `anchor`. They take their origin from `source`."""

    def __init__(self, step: JointStep, anchor: fx.Node, source: fx.Node) -> None:
        self.step, self.anchor, self._source = step, anchor, source
        self.nodes: list[fx.Node] = []
        self.results: dict[fx.Node, fx.Node] = {}  # for each old value, the node that stands for it
        self.substitutes: dict[fx.Node, fx.Node] = {}  # what `early` gives in place of a node
        self.moved: list[fx.Node] = []  # old ops from before the anchor that must wait for the new ones
        self.loops: dict[fx.Node, Callable[[Op, int], Op]] = {}  # what gives each loop's costs for a number of tiles
        self._shared: dict[Hashable, Any] = {}

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._add(op, args, kwargs)

    def _add(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: fx.Node | None = None) -> fx.Node:
        results, is_backward = self.step.fake_results, self.step.is_backward(self.anchor)
        value = results.described(op, args, kwargs, like) if is_backward else results.computed(op, args, kwargs)
        with self.step.joint.inserting_before(self.step.output):
            node = create_node(self.step.joint, "call_function", op, args, kwargs)
        node.meta.update(origin_meta(self._source))
        node.meta[FAKE_VALUE] = value
        self.nodes.append(node)
        return node

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` returns. It is called, and so adds its nodes, only once for each key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def repeat(self, node: fx.Node, changed: Mapping[fx.Node, fx.Node]) -> fx.Node:
        """The same call as an old node's, with some other arguments."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: changed.get(source) or self.early(source))
        return self._add(node.target, args, dict(kwargs), like=node)

    def early(self, node: fx.Node) -> fx.Node:
        """A node's value at the anchor. If it is cheap and computed only later, it is computed here as well."""
        if node in self.substitutes or self._is_ready(node):
            return self.substitutes.get(node, node)
        op = self.step.op_of(node)
        decides = (
            op is not None and op.pin is not None and any(tensor.is_floating_point() for tensor in tensors(node.args))
        )
        is_cheap = op is None or (is_built_in(node.target) and op.work is Work.ELEMENTWISE and not op.is_random)
        is_fixed = node.op != "call_function" or binds_sizes(node) or (op is not None and op.pin is Pin.EFFECT)
        if decides or is_fixed or not is_cheap or len(self.substitutes) > _MOST_HOISTED:
            raise NotApplicable(f"it needs the result of {name_of_node(node) or node.name} before that is computed")
        self.substitutes[node] = self.repeat(node, {})
        return self.substitutes[node]

    def _is_ready(self, node: fx.Node) -> bool:
        step, here = self.step, self.step.position[self.anchor]
        if step.is_backward(node) and not step.is_backward(self.anchor):
            return False
        waits = (step.position.get(view, -1) for view in view_chain(node))
        return all(at < here for at in (*waits, *(step.producers[value] for value in step.lowered.reads[node])))

    def size(self, number: Any) -> Any:
        """An argument that stands for a number or a SymPy expression."""
        bindings = self.step.bindings
        try:
            return self.shared(
                number, lambda: build_size(number, lambda symbol: self.early(bindings[symbol]), self.call)
            )
        except KeyError:
            raise NotApplicable(f"it cannot compute the size {number}") from None

    def contiguous(self, node: fx.Node) -> fx.Node:
        if is_surely_contiguous(fake(node)):
            return node
        return self.call(_aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshape(self, node: fx.Node, shape: Sequence[Any]) -> fx.Node:
        if shape_of_node(node) == tuple(shape):
            return node
        return self.call(_aten.view.default, self.contiguous(node), [self.size(size) for size in shape])

    def expand(self, node: fx.Node, shape: Sequence[Any]) -> fx.Node:
        if shape_of_node(node) == tuple(shape):
            return node
        return self.call(_aten.expand.default, node, [self.size(size) for size in shape])

    def move_dim(self, node: fx.Node, source: int, target: int) -> fx.Node:
        count = fake(node).dim()
        order = [dim for dim in range(count) if dim != source % count]
        order.insert(target % count, source % count)
        return node if order == sorted(order) else self.call(_aten.permute.default, node, order)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if fake(node).dtype == dtype:
            return node
        return self.call(torch.ops.prims.convert_element_type.default, node, dtype)

    def full(self, shape: Sequence[Any], value: float, like: Tensor) -> fx.Node:
        sizes = [self.size(size) for size in shape]
        return self.call(_aten.full.default, sizes, value, dtype=like.dtype, device=like.device)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Makes `new` stand for an old value. It gets a storage of its own, laid out as the old one's is."""
        new = self.contiguous(self.cast(self.reshape(new, shape_of_node(old)), fake(old).dtype))
        if is_view(new.target) or new not in self.nodes or new in self.results.values():
            new = self.call(_aten.clone.default, new, memory_format=torch.contiguous_format)
        if not is_surely_contiguous(fake(old)):
            raise NotApplicable(f"the result of {name_of_node(old)} is not contiguous")
        self.results[old] = new
