"""Follows one axis, such as the tokens or the heads, through both passes of a block."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import binds_sizes
from recut.integrations import PACKED_MATMUL_OPS
from recut.ir.graph import Pin, Work
from recut.ops import is_built_in, is_view
from recut.ops.schema import ALL_TO_ALL, WAIT
from recut.passes.drafts import JointStep, gives_tensor, shape_of_node
from recut.passes.loops.program import Part
from recut.passes.nodes import elements, name_of_node, tensors
from recut.passes.spans import routing
from recut.passes.spans.counts import without_casts
from recut.passes.spans.places import Place, Split, is_fill, quotient, result_shapes, split_from


def maker_of(node: fx.Node) -> tuple[fx.Node, int]:
    """The call that gives a tensor, and the tensor's position among those that it gives."""
    if node.target is not operator.getitem:
        return node, 0
    maker = node.all_input_nodes[0]
    earlier = (part for key, part in elements(maker.meta[FAKE_VALUE]) or () if key < node.args[1])
    return maker, sum(hasattr(part, "shape") for part in earlier)


def may_split(step: JointStep, node: fx.Node) -> bool:
    """Whether an op may run in a loop at all. A route may, since backward then takes it from forward."""
    op = step.op_of(node)
    if op is None or op.is_random or op.pin not in (None, Pin.ROUTE) or binds_sizes(node) or is_fill(node):
        return False
    has_rule = op.work in (Work.GROUPED_MATMUL, Work.ATTENTION) or op.target in (ALL_TO_ALL, *PACKED_MATMUL_OPS)
    is_known = has_rule or is_built_in(node.target)
    numbers = (source.meta.get(FAKE_VALUE) for source in node.all_input_nodes if not gives_tensor(source))
    return is_known and all(isinstance(number, int | torch.SymInt) for number in numbers)


class Axis:
    """The ops that an axis reaches from one of them, each with its split.

    `unit` divides the axis in every tensor. An op is taken only if `accepts` says so, and keeps the first split that is
    found for it. Where two neighbours disagree, they cannot share a loop.
    """

    def __init__(
        self,
        step: JointStep,
        seed: fx.Node,
        split: Split,
        unit: Any,
        accepts: Callable[[fx.Node, Split], bool],
        with_exchanges: bool = False,
    ) -> None:
        self.step, self.unit, self._accepts = step, unit, accepts
        self.splits: dict[fx.Node, Split] = {}
        self._places: dict[fx.Node, Place] = {}  # of tensors, as their makers or their first readers have them
        self._readers: list[tuple[int, fx.Node]] = []  # a heap of ops that read one of those
        self._wanted: list[tuple[fx.Node, Place]] = []
        self._views: dict[tuple[fx.Node, Place], Split | None] = {}
        self._routing = routing.Routing(self._places.get, unit, with_exchanges)
        self.own_numbers: set[int] = set()  # the values of the counts that the host reads, and each tile for itself
        self._take(seed, split)
        while self._readers or self._wanted:
            if self._readers:
                self._follow_operands(heapq.heappop(self._readers)[1])
            else:
                self._follow_result(*self._wanted.pop())

    def view_split(self, view: fx.Node, place: Place) -> Split | None:
        """How a view splits, if its reader wants it at some place."""
        if (view, place) not in self._views:
            maker, position = maker_of(view)
            is_followed = self._is_alias(maker) and (gives_tensor(view) or place == routing.COUNTS)
            self._views[view, place] = self._plainly(maker, position, place) if is_followed else None
        return self._views[view, place]

    def _is_alias(self, node: fx.Node) -> bool:
        """Whether a loop makes a node wherever it is read: a view, the wait for its own exchange, or a count."""
        if name_of_node(node) == WAIT:
            exchange = without_casts(node)
            return node not in self.step.position and name_of_node(exchange) == ALL_TO_ALL and exchange in self.splits
        if is_view(node.target):
            return not binds_sizes(node) and bool(tensors(node))
        return self._routing.is_own_count(node)

    def own_counts(self, size: Any) -> list[fx.Node]:
        """The counts that add up to a size, if each tile reads its own. Otherwise there are none."""
        terms = [self.step.bindings.get(term) for term in sympy.Add.make_args(size)] if self.own_numbers else []
        counts = [term for term in terms if term is not None and self._places.get(term) == routing.COUNTS]
        return counts if len(counts) == len(terms) else []

    def source(self, node: fx.Node, place: Place) -> tuple[fx.Node, Place]:
        """The furthest tensor of which one at some place is a view, with that tensor's place."""
        while (split := self.view_split(node, place)) is not None:
            ((node, place),) = split.operands.items()
        return node, place

    def sources(self, op: fx.Node) -> Iterator[tuple[fx.Node, Place]]:
        return (self.source(*operand) for operand in self.splits[op].operands.items())

    def gives(self, node: fx.Node, place: Place) -> bool:
        """Whether the op that makes a tensor gives it at a place where another op of its loop could read it."""
        maker, position = maker_of(node)
        is_readable = place.part is not Part.TERM or place.meaning is not None
        return maker in self.splits and self.splits[maker].results[position] == place and is_readable

    def _take(self, node: fx.Node, split: Split | None) -> None:
        if split is None or not self._divides(node, split) or not self._accepts(node, split):
            return
        self.splits[node] = split = self._routing.with_counts(node, split)
        self._note_results(node, split)
        self._wanted += [pair for pair in self.sources(node) if pair[1].part is Part.TILE]

    def _divides(self, node: fx.Node, split: Split) -> bool:
        pairs = [(shape_of_node(one), place) for one, place in split.operands.items() if place.part is Part.TILE]
        pairs += [pair for pair in zip(result_shapes(node), split.results, strict=True) if pair[1].part is Part.TILE]
        return all(
            quotient(size, place.outer * self.unit) is not None or (place.order is not None and self.own_counts(size))
            for size, place in {(shape[place.dim], place) for shape, place in pairs}
        )

    def _note_results(self, maker: fx.Node, split: Split) -> None:
        picks = [maker] if gives_tensor(maker) else filter(gives_tensor, self.step.users(maker))
        for result in picks:
            self._note(result, split.results[maker_of(result)[1]])

    def _note(self, node: fx.Node, place: Place) -> None:
        if place.part is not Part.TILE and place.meaning is None:
            return
        self._places[node] = place
        for user in self.step.users(node):
            if self._is_alias(user):
                if split := self._plainly(user, node, place):
                    self._note_alias(user, split)
            elif user in self.step.position:
                heapq.heappush(self._readers, (self.step.position[user], user))

    def _note_alias(self, alias: fx.Node, split: Split) -> None:
        if tensors(alias):
            self._note_results(alias, split)
        else:
            self.own_numbers.update(self.step.lowered.reads[alias])
            self._note(alias, routing.COUNTS)

    def _plainly(self, node: fx.Node, known: fx.Node | int, place: Place) -> Split | None:
        """A split by the labels of a call alone, from one operand or from one result by position."""
        if place == routing.COUNTS:
            return self._routing.split_counts(node) if self._is_alias(node) else None
        if place.part is not Part.TILE or (place.meaning is not None and not routing.keeps_positions(node)):
            return None
        return split_from(node, known, place, self.unit)

    def _follow_operands(self, node: fx.Node) -> None:
        if node in self.splits or not may_split(self.step, node):
            return
        known = [(operand, self._places[operand]) for operand in node.all_input_nodes if operand in self._places]
        routed = self._routing.split(node)
        self._take(node, routed or next(filter(None, (self._plainly(node, *pair) for pair in known)), None))

    def _follow_result(self, node: fx.Node, place: Place) -> None:
        """A reader wants a tensor at a place. Its maker may then be split so, and so may its other readers."""
        if node in self._places or is_fill(node) or routing.is_local(place):
            return
        maker, position = maker_of(node)
        if maker not in self.splits and may_split(self.step, maker):
            self._take(maker, split_from(maker, position, place, self.unit))
        if node not in self._places:
            self._note(node, place)
