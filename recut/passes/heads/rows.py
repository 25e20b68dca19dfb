"""Where a tensor's rows lie, and how that follows from one node to the next.

A tile is a matrix. So a tensor's *axis* is the dimension that becomes a tile's columns, and its other dimensions, in
order, number its rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import node_argument, sympy_expression
from recut.ops.schema import names
from recut.passes.drafts import NotApplicable, fake, shape_of_node
from recut.passes.nodes import name_of_node
from recut.passes.patterns import (
    IDENTITIES,
    RESHAPES,
    SLICES,
    TRANSPOSES,
    are_equal,
    counts_up,
    dimensions_of,
    is_elementwise,
    permutation_of,
)

# These work along the dimension that their `dim` names, and on each row by itself.
REDUCING = names("aten", "sum mean amax amin max min argmax argmin logsumexp any var") | names(
    "prims", "prepare_softmax_online"
)
ALONG_A_DIMENSION = SLICES | names(
    "aten",
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data gather scatter scatter_add cat split "
    "split_with_sizes topk",
)


class RowSlice(NamedTuple):
    """A slice along one dimension of the rows, which are seen as a block of `outer` by `size` by `inner`."""

    outer: Any
    size: Any
    inner: Any
    start: Any
    length: Any


class RowLayout(NamedTuple):
    """How a tensor holds a head's rows."""

    axis: int | None  # counted from the end; None if it has one number for each row
    slices: tuple[RowSlice, ...] = ()  # what it has left out of the head's rows, as a shifted loss does


def layout_of(node: fx.Node, axis: int | None, slices: tuple[RowSlice, ...]) -> RowLayout:
    """The layout with that axis, which need not be among the node's dimensions if the node is broadcast."""
    shape = shape_of_node(node)
    axis = axis if axis is None or axis < 0 else axis - len(shape)
    return RowLayout(None if axis is None or -axis > len(shape) or shape[axis] == 1 else axis, slices)


def row_shape(node: fx.Node, axis: int | None) -> tuple[Any, ...]:
    """A node's shape, with one in place of its columns."""
    shape = list(shape_of_node(node))
    if axis is not None and -axis <= len(shape):
        shape[axis] = 1
    return tuple(shape)


def width_of(node: fx.Node, layout: RowLayout) -> int:
    width = 1 if layout.axis is None else shape_of_node(node)[layout.axis]
    if not isinstance(width, int):
        raise NotApplicable("the width of its rows is not a fixed number")
    return width


def axis_after_reshape(source: fx.Node, axis: int, target: fx.Node) -> int:
    """Where the columns of one shape lie in another. It serves in both directions."""
    old, new = shape_of_node(source), shape_of_node(target)
    for found in range(-len(new), 0):
        if new[found] == old[axis] and are_equal(old[axis:], new[found:]):
            return found
    raise NotApplicable("a view splits or merges the columns")


def row_slice(node: fx.Node, axis: int | None) -> RowSlice | None:
    """What a slice, or the derivative of one, keeps of the rows. None if it keeps them all."""
    name, (dim,) = name_of_node(node), dimensions_of(node)
    inputs = node.all_input_nodes
    whole, part = (
        (inputs[0], node) if name == "aten::slice" else (node, inputs[1 if name == "aten::slice_scatter" else 0])
    )
    shape, length, start = row_shape(whole, axis), shape_of_node(part)[dim], node_argument(node, "start") or 0
    if node_argument(node, "step") != 1:
        raise NotApplicable("it takes every few rows")
    if length == shape[dim]:
        return None
    start = sympy_expression(start.meta[FAKE_VALUE]) if isinstance(start, fx.Node) else start
    if not isinstance(start, int) and start.is_negative:
        start = sympy.Max(0, shape[dim] + start)
    elif not isinstance(start, int) and not start.is_nonnegative:
        raise NotApplicable("it slices the rows at a position that may count from either end")
    start = shape[dim] + start if isinstance(start, int) and start < 0 else start
    return RowSlice(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim:][1:]), start, length)


def picked_columns(node: fx.Node) -> fx.Node | None:
    """The `labels` of `matrix[arange(rows), labels]`, or of its derivative."""
    if name_of_node(node) not in ("aten::index", "aten::index_put"):
        return None
    matrix, indices = cast("Sequence[Any]", node.args[:2])
    if len(indices) != 2 or None in indices or fake(matrix).dim() != 2 or not counts_up(indices[0]):
        return None
    is_per_row = all(shape_of_node(index) == shape_of_node(matrix)[:1] for index in indices)
    return indices[1] if is_per_row and fake(indices[1]).dtype is torch.int64 else None


def layout_after(node: fx.Node, source: fx.Node, layout: RowLayout) -> RowLayout:
    """The layout of a node's results, given that of one input. Products and sums over rows are not for this."""
    name, (axis, slices) = name_of_node(node), layout
    assert axis is not None
    if name in RESHAPES:
        return RowLayout(axis_after_reshape(source, axis, node), slices)
    if name in TRANSPOSES:
        return RowLayout(permutation_of(node).index(axis) - fake(node).dim(), slices)
    if is_elementwise(node) or name in IDENTITIES or name in ("aten::expand", "aten::constant_pad_nd"):
        return layout
    if picked_columns(node) is not None and axis == -1:
        return RowLayout(None if name == "aten::index" else axis, slices)
    if name in SLICES and dimensions_of(node) != [axis]:
        if (taken := row_slice(node, axis)) is None or (name == "aten::slice_scatter" and source is node.args[0]):
            return layout
        return RowLayout(axis, (*slices, taken) if name == "aten::slice" else slices[:-1])
    if (name in REDUCING or name in ALONG_A_DIMENSION) and dimensions_of(node) == [axis]:
        return RowLayout(None if name in REDUCING else axis, slices)
    raise NotApplicable(f"{name} reads it, and is not known to work row by row")
