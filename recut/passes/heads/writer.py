"""Writes the loops that give a head's exits, as drafts."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence

import torch
from torch import fx

from recut.passes.drafts import Draft, NotApplicable, fake, shape_of_node
from recut.passes.heads.body import TileBody, slice_rows
from recut.passes.heads.costs import complete_program, with_loop_costs
from recut.passes.heads.head import (
    Exit,
    ExitKind,
    Head,
)
from recut.passes.heads.probes import add_probes
from recut.passes.loops.loop import TILED
from recut.passes.loops.program import LoopTensor, Number, Part, Program, encode_body
from recut.passes.nodes import name_of_node, tensors
from recut.passes.patterns import matmul_of

_aten = torch.ops.aten
_TILE_ROWS, _ALL_ROWS = Number(0), Number(1)  # a loop's numbers


class HeadLoop:
    """One loop that gives some of a head's exits, and computes the nodes in `inside` on the way."""

    def __init__(
        self,
        head: Head,
        exits: Sequence[fx.Node],
        inside: Collection[fx.Node],
        is_forwards: bool,
        is_compiled: bool,
    ) -> None:
        self._head, self._exits = head, exits
        self._body = TileBody(head.step, inside, head.least_width, is_forwards, is_compiled)
        self._outputs = [self._output(node, head.exits[node]) for node in exits]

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
        kind, (axis, slices) = self._head.exits[node]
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


def replaying_loops(head: Head, is_compiled: bool, kind: type[HeadLoop]) -> list[Draft]:
    """A loop in forward, and one in backward that computes each tile's wide rows again."""
    private = {node for node in head.members if head.members.issuperset(head.step.users(node))}
    drafts = []
    for is_backward in (False, True):
        if exits := head.needed_exits(is_backward):
            inside = {*head.wide, *head.descendants(is_backward), *private}
            drafts.append(draft := head.draft_for(exits, is_backward))
            loop = kind(head, exits, inside, not is_backward, is_compiled)
            for old, result in zip(exits, loop.add_to(draft), strict=True):
                draft.replace(old, loop.finish(draft, old, result))
    if not drafts:
        raise NotApplicable("the model returns it, and computes nothing from it")
    return drafts
