"""Finds the work on the wide rows that a product makes, in both passes.

A *head* holds each tensor as wide as that product's result. Its *exits* are what the rest of the step reads of them:
a few numbers or a narrower row for each row, or a sum over all rows, such as a weight's gradient.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torch import fx

from recut.ir.graph import PRODUCTS
from recut.ops import is_view
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.passes.drafts import Draft, JointStep, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.heads.rows import RowLayout, layout_after, layout_of, width_of
from recut.passes.loops.program import ROW_MULTIPLE
from recut.passes.nodes import name_of_node
from recut.passes.patterns import dimensions_of, is_elementwise, matmul_of

NARROWER = 4  # what takes a row to at most one part in this many of its columns, such as a gather, is an exit


class ExitKind(enum.Enum):
    """How an exit depends on the rows."""

    ROWS = "rows"
    TOTAL = "total"  # a sum or mean of all elements
    COLUMNS = "columns"  # a sum over the rows
    PRODUCT = "product"  # a product that sums over the rows


class Exit(NamedTuple):
    kind: ExitKind
    layout: RowLayout  # its own if it has rows, and otherwise that of the tensor that it sums


def widening_products(step: JointStep) -> list[fx.Node]:
    """Forward's products with a weight that make rows wider, in order."""
    found = []
    for op, node in zip(step.graph.ops, step.lowered.op_nodes, strict=True):
        if op.work in PRODUCTS and not op.backward and (product := matmul_of(node)) and fake(node).dim() == 2:
            weight = shape_of_node(product.right)
            if all(isinstance(size, int) for size in weight) and weight[-1] > weight[-2]:
                found.append(node)
    return found


class Head:
    """The wide tensors that follow from one product, with any other forward product that they are combined with."""

    def __init__(self, step: JointStep, seed: fx.Node, seeds: Collection[fx.Node]) -> None:
        self.step, self.seed = step, seed
        self.wide: dict[fx.Node, RowLayout] = {}
        self.exits: dict[fx.Node, Exit] = {}
        self.is_returned = False  # the model returns one of the wide tensors
        self.rows, self.width = shape_of_node(seed)
        self._spread(seed)
        while more := self._joining(seeds):
            self._spread(more)
        self.least_width = min(width_of(node, layout) for node, layout in self.wide.items())
        self.members = self.find_members()

    def _spread(self, seed: fx.Node) -> None:
        self.wide[seed], worklist = RowLayout(-1), [seed]
        while worklist:
            source = worklist.pop()
            for user in self.step.users(source):
                if user.op == "output":
                    self.is_returned = True
                elif user not in self.wide and user not in self.exits:
                    worklist += self._visit(user, source, self.wide[source])

    def _visit(self, node: fx.Node, source: fx.Node, layout: RowLayout) -> list[fx.Node]:
        """Sorts one reader's results into exits and wide tensors, and returns the latter."""
        if (kind := _summing_kind(node, source, layout)) is not None:
            self.exits[node] = Exit(kind, layout)
            return []
        if (product := matmul_of(node)) is not None and source is not product.bias:
            self.exits[node] = Exit(ExitKind.ROWS, layout)
            return []
        after, wide = layout if product else layout_after(node, source, layout), []
        for result in [node] if gives_tensor(node) else self.step.users(node):
            own = layout_of(result, *after)
            if width_of(result, own) * NARROWER <= self.width and not is_view(node.target):
                self.exits[result] = Exit(ExitKind.ROWS, own)
            elif own.axis is None:
                raise NotApplicable("it takes a view of a single column")
            else:
                self.wide[result] = own
                wide.append(result)
        return wide

    def _joining(self, seeds: Collection[fx.Node]) -> fx.Node | None:
        """A product whose result meets the wide tensors, as an adapter's or a teacher's does."""
        for node in [wide for wide in self.wide if not self.step.is_backward(wide) and is_elementwise(wide)]:
            worklist = list(node.all_input_nodes)
            while worklist:
                source = worklist.pop()
                if source in self.wide or not gives_tensor(source) or shape_of_node(source)[-1:] != (self.width,):
                    continue
                if source in seeds and shape_of_node(source)[0] == self.rows:
                    return source
                worklist += source.all_input_nodes if is_view(source.target) or is_elementwise(source) else []
        return None

    def find_members(self) -> set[fx.Node]:
        """The wide tensors, the exits, and whatever is computed only for them."""
        members = {*self.wide, *self.exits}
        members.update([node.all_input_nodes[0] for node in members if node.target is operator.getitem])
        for is_backward in (True, False):
            for node in reversed(self.descendants(is_backward)):
                if (users := self.step.users(node)) and members.issuperset(users):  # an effect has no users
                    members.add(node)
        return members

    def in_pass(self, nodes: Iterable[fx.Node], is_backward: bool) -> list[fx.Node]:
        own = (node for node in nodes if self.step.is_backward(node) == is_backward)
        return sorted(own, key=self.step.order.__getitem__)

    def descendants(self, is_backward: bool, across: bool = False, stop: fx.Node | None = None) -> list[fx.Node]:
        """What one pass computes from its part of the head, up to its last exit and not through `stop`.

        With `across`, backward's also includes what it computes from forward's.
        """
        step, own = self.step, self.in_pass([*self.wide, *self.exits], is_backward)
        found, last = set(own), step.order[own[-1]] if own else -1
        worklist = [*own, *(self.descendants(False) if across else ())]
        while worklist:
            for user in step.users(worklist.pop()):
                is_within = step.order[user] <= last or (across and not step.is_backward(user))
                is_own = across or step.is_backward(user) == is_backward
                if user not in found and user is not stop and is_within and is_own:
                    found.add(user)
                    worklist.append(user)
        return sorted(found, key=step.order.__getitem__)

    def needed_exits(self, is_backward: bool) -> list[fx.Node]:
        """The exits of one pass that the rest of the step reads."""
        return self.in_pass(
            (node for node in self.exits if not self.members.issuperset(self.step.users(node))), is_backward
        )

    def draft_for(self, exits: Sequence[fx.Node], is_backward: bool) -> Draft:
        """A draft at the latest place where it can give some exits."""
        ops = self.in_pass(self.members, is_backward)
        return Draft(self.step, self.step.last_before_readers(ops, exits), self.seed)

    def tile_counts(self, wanted: Sequence[int]) -> list[int]:
        """Those that leave a tile enough rows. If the number of rows may grow, that is all of them."""
        counts = [count for count in wanted if not isinstance(self.rows, int) or self.rows >= count * ROW_MULTIPLE]
        if not counts:
            raise NotApplicable(f"it has only {self.rows} rows")
        return counts


def _summing_kind(node: fx.Node, source: fx.Node, layout: RowLayout) -> ExitKind | None:
    """How a node sums a wide tensor over its rows, if it does."""
    if (product := matmul_of(node)) is not None and source is not product.bias:
        if source is product.left and layout.axis == -1:
            return None
        if product.bias is None and layout.axis == (-2 if source is product.left else -1):
            return ExitKind.PRODUCT
        raise NotApplicable("a product takes it as its weight")
    name, count = name_of_node(node), fake(source).dim()
    if name in ("aten::sum", "aten::mean") and gives_tensor(node) and fake(node).is_floating_point():
        dimensions = dimensions_of(node)
        if len(dimensions) == count:
            return ExitKind.TOTAL
        if name == "aten::sum" and len(dimensions) == count - 1 and layout.axis not in dimensions:
            return ExitKind.COLUMNS
    return None


class FoundHead(NamedTuple):
    """A widening product, with its head or the reason why it has none."""

    seed: fx.Node
    head: Head | str  # not the exception, whose traceback would keep the model's frames and their tensors


def find_heads(step: JointStep) -> list[FoundHead]:
    """The heads, which end in a few numbers for each row. Of the products that begin none, only the last is listed.

    A product inside a block is passed over, unless it is the last.
    """
    graph, seeds = step.graph, dict.fromkeys(widening_products(step))
    block = enclosing(graph.calls, find_blocks(graph.calls))
    heads, covered = list[FoundHead](), set[fx.Node]()
    for seed in seeds:
        is_in_block, is_last = block[graph.ops[step.position[seed]].call] >= 0, seed is next(reversed(seeds))
        if seed in covered or (is_in_block and not is_last):
            continue
        try:
            head = Head(step, seed, seeds)
        except NotApplicable as error:
            heads += [FoundHead(seed, str(error))] if is_last and not is_in_block else []
            continue
        covered.update(head.wide)
        if not any(map(matmul_of, head.in_pass(head.exits, is_backward=False))):  # as an MLP's does
            heads.append(FoundHead(seed, head))
    return heads
