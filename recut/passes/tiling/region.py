"""Finds the work on the wide rows that a product makes, in both passes, and turns it into loops over tiles.

A *region* holds each tensor as wide as that product's result. Its *exits* are what the rest of the step reads of them:
a few numbers or a narrower row for each row, or a sum over all rows, such as a weight's gradient.
"""

from __future__ import annotations

import copy
import enum
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from recut.ir.graph import PRODUCTS
from recut.ops import is_view
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.passes.drafts import Draft, JointStep, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.nodes import name_of_node, tensors
from recut.passes.tiling.body import TileBody, matmul_of, slice_rows
from recut.passes.tiling.costs import complete_program, with_loop_costs
from recut.passes.tiling.loop import TILED
from recut.passes.tiling.probes import add_probes
from recut.passes.tiling.program import ROW_MULTIPLE, LoopTensor, Number, Part, Program, encode_body
from recut.passes.tiling.rows import RowLayout, dimensions_of, is_elementwise, layout_after, layout_of, width_of

_aten = torch.ops.aten
_TILE_ROWS, _ALL_ROWS = Number(0), Number(1)  # a loop's numbers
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


class WideRegion:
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
        """What one pass computes from its part of the region, up to its last exit and not through `stop`.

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


class Loop:
    """One loop that gives some of a region's exits, and computes the nodes in `inside` on the way."""

    def __init__(
        self,
        region: WideRegion,
        exits: Sequence[fx.Node],
        inside: Collection[fx.Node],
        is_forwards: bool,
        is_compiled: bool,
    ) -> None:
        self._region, self._exits = region, exits
        self._body = TileBody(region.step, inside, region.least_width, is_forwards, is_compiled)
        self._outputs = [self._output(node, region.exits[node]) for node in exits]

    def probe(self, exits: Sequence[fx.Node], scale: fx.Node, varying: Collection[fx.Node]) -> None:
        """Adds a result for each of some exits, which is NaN where that exit depends on `scale`. See `probes.py`.

        `varying` has the nodes of the joint graph that follow from `scale`.
        """
        body = self._body

        @functools.cache
        def with_nan(draft: Draft) -> Draft:
            twin = copy.copy(draft)  # which adds to the same nodes
            twin.substitutes = {old: new for old, new in draft.substitutes.items() if old not in varying}
            twin.substitutes[scale] = draft.full([], math.nan, fake(scale))
            return twin

        def probe_input(kind: Part, prepare: Callable[[Draft], fx.Node]) -> fx.Node:
            return body.add_input(kind, lambda draft: prepare(with_nan(draft)))

        given = list(body.inputs.items())
        inputs = {node: probe_input(kind, prepare) for node, (kind, prepare, source) in given if source in varying}
        probes = add_probes(body.graph, inputs, fake(scale).device)
        for kind, parts in [self._outputs[self._exits.index(node)] for node in exits]:
            (probe,) = (probes[part] for part in parts if part in probes)
            if kind is Part.TILE:
                probe = body.call(_aten.expand.default, probe, [body.rows, -1])
            elif kind is Part.PRODUCT:
                with body.graph.inserting_after(probe):  # here it shares a kernel with that
                    kind, probe = Part.TERM, body.call(_aten.sum.dim_IntList, probe, [0], True)
                probe = body.call(_aten.permute.default, probe, [1, 0]) if parts[0] in probes else probe
            self._outputs.append((kind, [probe]))

    def _output(self, node: fx.Node, how: Exit) -> tuple[Part, list[fx.Node]]:
        body, (kind, layout) = self._body, how
        if kind is ExitKind.ROWS:
            return Part.TILE, [body.tile(node, *layout)]
        if kind is ExitKind.TOTAL:
            source, dtype = node.all_input_nodes[0], torch.promote_types(fake(node).dtype, torch.float32)
            return Part.TILE, [body.call(_aten.sum.dim_IntList, body.tile(source, *layout), [-1], True, dtype=dtype)]
        if layout.slices:
            raise NotApplicable("it sums over a slice of the rows")
        if kind is ExitKind.COLUMNS:
            source, dtype = node.all_input_nodes[0], torch.promote_types(fake(node).dtype, torch.float32)
            return Part.TERM, [body.call(_aten.sum.dim_IntList, body.tile(source, *layout), [0], dtype=dtype)]
        product = matmul_of(node)
        assert product is not None
        left, right = body.tile(product.left, -2, is_given=True), body.tile(product.right, -1, is_given=True)
        return Part.PRODUCT, [left, right]

    def _prepare(self, draft: Draft) -> dict[fx.Node, fx.Node]:
        """Gives the body its results. Returns the loop's argument for each input that they need; the first has rows."""
        body = self._body
        body.graph.output(tuple(part for _, parts in self._outputs for part in parts))
        body.graph.eliminate_dead_code()
        used = [node for node in body.inputs if node.users]
        used.sort(key=lambda node: body.inputs[node].kind is not Part.TILE)
        for unused in set(body.inputs).difference(used):
            body.graph.erase_node(unused)
        for placeholder in reversed(used):
            body.rows.append(placeholder)
        return {node: body.inputs[node].prepare(draft) for node in used}

    def add_to(self, draft: Draft) -> list[fx.Node]:
        """Adds the loop. Returns its result for each exit, which `finish` takes, and then each probe."""
        return self._run(draft, self._prepare(draft))

    def _run(self, draft: Draft, arguments: dict[fx.Node, fx.Node], needed: fx.Node | None = None) -> list[fx.Node]:
        body, given = self._body, list(arguments.values())
        inputs = []
        for node, argument in arguments.items():
            part, shape = body.inputs[node].kind, shape_of_node(argument)
            inputs.append(LoopTensor(part, (_TILE_ROWS, *shape[1:]) if part is Part.TILE else shape))
        text = encode_body(body.graph)
        program = Program(tuple(inputs), (), (True,), _ALL_ROWS, text, body.is_compiled, skips_rows=needed is not None)
        text = complete_program(program, [part for part, _ in self._outputs], tensors(given))
        loop = draft.call(
            TILED, [*given, *filter(None, [needed])], text, 1, [1, draft.size(shape_of_node(given[0])[0])]
        )
        draft.loops[loop] = functools.partial(with_loop_costs, loop)
        return [draft.call(operator.getitem, loop, at) for at in range(len(self._outputs))]

    def finish(self, draft: Draft, node: fx.Node, result: fx.Node) -> fx.Node:
        """A node with the elements of an exit, perhaps in a wider float, from the loop's result for it."""
        kind, (axis, slices) = self._region.exits[node]
        if kind is ExitKind.TOTAL:
            result = draft.call(_aten.sum.default, slice_rows(draft, result, slices))
            count = math.prod(shape_of_node(node.all_input_nodes[0]))
            return (
                draft.call(_aten.div.Tensor, result, draft.size(count))
                if name_of_node(node) == "aten::mean"
                else result
            )
        if kind is not ExitKind.ROWS:
            return result
        result, shape = slice_rows(draft, result, slices), shape_of_node(node)
        if axis is None or axis == -1:
            return result
        return draft.move_dim(draft.reshape(result, [*shape[:axis], *shape[axis + 1 :], shape[axis]]), -1, axis)


def replaying_loops(region: WideRegion, is_compiled: bool, kind: type[Loop]) -> list[Draft]:
    """A loop in forward, and one in backward that computes each tile's wide rows again."""
    private = {node for node in region.members if region.members.issuperset(region.step.users(node))}
    drafts = []
    for is_backward in (False, True):
        if exits := region.needed_exits(is_backward):
            inside = {*region.wide, *region.descendants(is_backward), *private}
            drafts.append(draft := region.draft_for(exits, is_backward))
            loop = kind(region, exits, inside, not is_backward, is_compiled)
            for old, result in zip(exits, loop.add_to(draft), strict=True):
                draft.replace(old, loop.finish(draft, old, result))
    if not drafts:
        raise NotApplicable("the model returns it, and computes nothing from it")
    return drafts


class FoundRegion(NamedTuple):
    """A widening product, with its region or the reason why it has none."""

    seed: fx.Node
    region: WideRegion | str  # not the exception, whose traceback would keep the model's frames and their tensors


def find_heads(step: JointStep) -> list[FoundRegion]:
    """The regions that end in a few numbers for each row. Of the products with no region, only the last is listed.

    A product inside a block is passed over, unless it is the last.
    """
    graph, seeds = step.graph, dict.fromkeys(widening_products(step))
    block = enclosing(graph.calls, find_blocks(graph.calls))
    heads, covered = list[FoundRegion](), set[fx.Node]()
    for seed in seeds:
        is_in_block, is_last = block[graph.ops[step.position[seed]].call] >= 0, seed is next(reversed(seeds))
        if seed in covered or (is_in_block and not is_last):
            continue
        try:
            region = WideRegion(step, seed, seeds)
        except NotApplicable as error:
            heads += [FoundRegion(seed, str(error))] if is_last and not is_in_block else []
            continue
        covered.update(region.wide)
        if not any(map(matmul_of, region.in_pass(region.exits, is_backward=False))):  # as an MLP's does
            heads.append(FoundRegion(seed, region))
    return heads
