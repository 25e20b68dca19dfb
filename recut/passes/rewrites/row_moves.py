"""Nodes that only reorder whole rows, as a routed layer's unpermute and combine do, and their derivatives."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import fx

from recut.compat.distributed import wait_op
from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import node_argument, sympy_expression
from recut.ops import WAIT, aten
from recut.ops.schema import ALL_TO_ALL
from recut.passes.drafts import Draft, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.heads.rows import row_shape
from recut.passes.nodes import name_of_node, view_chain
from recut.passes.patterns import CASTS, IDENTITIES, RESHAPES, are_equal, constant_of, counts_up

_aten = torch.ops.aten


class RowMove(NamedTuple):
    """One such node."""

    kind: Literal["", "gather", "scatter", "exchange", "mask"]  # empty if every row stays where it is
    node: fx.Node
    source: fx.Node
    by: Any = None  # its indices, its mask, or an exchange's group and the rows that it receives and sends


def row_move(node: fx.Node) -> RowMove | None:
    """How a node moves the rows of one input, if that is all that it does."""
    name, args = name_of_node(node), cast("Sequence[Any]", node.args)
    if not name or not args or not gives_tensor(node) or not fake(node).dim() or not fake(node).is_floating_point():
        return None
    if name in (*IDENTITIES, *CASTS, *RESHAPES, WAIT, "aten::expand"):
        old, new = shape_of_node(args[0]), shape_of_node(node)
        is_exact = fake(node).itemsize > 1 and fake(args[0]).is_floating_point() and fake(args[0]).itemsize > 1
        return RowMove("", node, args[0]) if old[-1:] == new[-1:] and are_equal(old, new) and is_exact else None
    move = _moving(node, name, args) if fake(node).dim() == 2 else None
    if move is None or fake(move.source).dim() != 2 or shape_of_node(move.source)[1] != shape_of_node(node)[1]:
        return None
    if move.kind == "mask":
        return move if shape_of_node(move.by) == row_shape(node, -1) else None
    return move if move.kind == "exchange" or (fake(move.by).dim() == 1 and fake(move.by).itemsize > 1) else None


def _moving(node: fx.Node, name: str, args: Sequence[Any]) -> RowMove | None:
    def is_blank(base: fx.Node) -> bool:
        is_empty = name_of_node(view_chain(base)[-1]) in aten.ALLOCATIONS
        return constant_of(base) == 0 or (
            is_empty and name != "aten::index_add" and not node_argument(node, "accumulate")
        )

    if name == "aten::index" and len(args[1]) == 1:
        return RowMove("gather", node, args[0], args[1][0])
    if name == "aten::index_select" and args[1] == 0:
        return RowMove("gather", node, args[0], args[2])
    if name == "aten::index_put" and len(args[1]) == 1 and is_blank(args[0]):
        return RowMove("scatter", node, args[2], args[1][0])
    if name in ("aten::index_add", "aten::index_copy") and args[1] == 0 and is_blank(args[0]) and not node.kwargs:
        return RowMove("scatter", node, args[3], args[2])
    if name == "aten::masked_fill" and args[2] == 0:
        return RowMove("mask", node, args[0], args[1])
    if name == "aten::where" and gives_tensor(args[1]) and constant_of(args[1]) == 0 and gives_tensor(args[2]):
        return RowMove("mask", node, args[2], args[0])
    if name == ALL_TO_ALL:
        sizes = fx.map_arg(args[1:3], lambda size: sympy_expression(size.meta[FAKE_VALUE]))
        return RowMove("exchange", node, args[0], (args[3], *map(list, sizes)))
    return None


def check_reversed(moves: Sequence[RowMove], returns: Sequence[RowMove]) -> None:
    """Declines unless each row goes to one place, and backward brings its gradient back the same way."""
    if len(moves) != len(returns):
        raise NotApplicable("backward does more to the rows' gradient than to move it back to the experts")
    for move, back in zip(moves, reversed(returns), strict=True):
        if move.kind == "exchange":
            is_reverse = back.kind == "exchange" and back.by == (move.by[0], move.by[2], move.by[1])
        else:
            opposite = {"gather": "scatter", "scatter": "gather", "mask": "mask"}[move.kind]
            is_reverse = back.kind == opposite and back.by is move.by
        if not is_reverse:
            raise NotApplicable("backward does not move the rows' gradient back the way that the rows came")
        if move.kind in ("gather", "scatter") and not _lists_each_once(move.by):
            raise NotApplicable("the indices that reorder the experts' rows do not come from a sort, and may repeat")


def _lists_each_once(indices: fx.Node) -> bool:
    """Whether a vector holds each of its own positions once: a sort's indices, or the inverse of some."""
    name, args = name_of_node(indices), cast("Sequence[Any]", indices.args)
    if not name or not gives_tensor(indices) or fake(indices).dim() != 1 or fake(indices).itemsize < 4:
        return False
    if indices.target is operator.getitem:
        return name_of_node(args[0]) == "aten::sort" and args[1] == 1
    if name in CASTS or name in IDENTITIES:
        return _lists_each_once(args[0])
    if name == "aten::index_put" and len(args[1]) == 1 and not node_argument(indices, "accumulate"):
        parts = [args[1][0], args[2]]
    elif name == "aten::scatter" and gives_tensor(args[3]) and not indices.kwargs:
        parts = [args[2], args[3]]
    else:
        return name == "aten::argsort" or counts_up(indices)
    return all(_lists_each_once(part) and shape_of_node(part) == shape_of_node(indices) for part in parts)


def move_rows(draft: Draft, rows: fx.Node, moves: Sequence[RowMove]) -> fx.Node:
    """Makes the same moves on another matrix, of any width."""
    for kind, node, source, by in moves:
        if kind == "exchange":
            launch = draft.repeat(node, {source: draft.contiguous(rows)})
            rows = draft.call(wait_op(), launch)
        elif kind == "gather":
            rows = draft.call(_aten.index.Tensor, rows, [draft.early(by)])
        elif kind == "scatter":
            rows = _scatter(draft, rows, draft.early(by), shape_of_node(node)[0])
        else:
            rows = draft.call(_aten.where.self, draft.early(by), draft.full([], 0, fake(rows)), rows)
    return rows


def _scatter(draft: Draft, rows: fx.Node, indices: fx.Node, count: Any) -> fx.Node:
    """Puts rows among `count` rows of zeros. It gathers by the inverse, which a compiler fuses and a scatter not."""
    given = shape_of_node(rows)[0]
    inverse = draft.shared((indices, count), lambda: _inverse(draft, indices, count))
    gathered = draft.call(_aten.index.Tensor, rows, [inverse])
    if count == given:
        return gathered
    is_missing = draft.call(_aten.lt.Scalar, draft.reshape(inverse, [count, 1]), 0)
    return draft.call(_aten.where.self, is_missing, draft.full([], 0, fake(rows)), gathered)


def _inverse(draft: Draft, indices: fx.Node, count: Any) -> fx.Node:
    """For each of `count` rows, its position among some indices, or -1."""
    like = fake(indices)
    numbering = {"start": 0, "step": 1, "dtype": like.dtype, "device": like.device, "requires_grad": False}
    positions = draft.call(torch.ops.prims.iota.default, draft.size(shape_of_node(indices)[0]), **numbering)
    return draft.call(_aten.index_put.default, draft.full([count], -1, like), [indices], positions)
