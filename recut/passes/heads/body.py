"""Translates nodes of the joint graph into the body of a loop, which computes one tile of each as a matrix.

The body runs the joint graph's own operators, so it computes what they do, whatever derivatives they came from. Each
rule here holds for any layout that is asked of it, or declines. A wrong guess at a layout can only lose a rewrite.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from recut.compat.meta import ORIGINAL_OP
from recut.compat.modes import named_arguments
from recut.compat.nodes import binds_sizes, node_argument
from recut.ir.graph import Pin
from recut.ops.schema import argument_names
from recut.passes.drafts import Draft, JointStep, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.heads.rows import (
    ALONG_A_DIMENSION,
    REDUCING,
    RowLayout,
    RowSlice,
    axis_after_reshape,
    layout_of,
    picked_columns,
    row_shape,
    row_slice,
    width_of,
)
from recut.passes.loops.program import Part, positional_arguments
from recut.passes.nodes import name_of_node, view_chain
from recut.passes.patterns import (
    IDENTITIES,
    RESHAPES,
    SLICES,
    TRANSPOSES,
    Product,
    are_equal,
    constant_of,
    counts_up,
    dimensions_of,
    is_elementwise,
    matmul_of,
    permutation_of,
)

_aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_EXACT_IN_FP32 = 2**24
_NLL_LOSSES = ("aten.nll_loss_forward.default", "aten.nll_loss2d_forward.default")
_NO_REDUCTION, _NO_LABEL = 0, -(2**63)  # arguments of nll_loss_forward


class BodyInput(NamedTuple):
    """What a placeholder of the body stands for."""

    kind: Part
    prepare: Callable[[Draft], fx.Node]  # adds the nodes that give the loop's argument
    source: fx.Node | None = None  # the joint node whose floats it holds


class TileBody:
    """A loop's body as it is built.

    It computes the nodes in `inside`, and any other tensor that is as wide as `least_width` if it can. The rest are
    its inputs. Unless `is_forwards`, the loop runs in backward, and so replays any forward node that it computes.
    """

    def __init__(
        self, step: JointStep, inside: Collection[fx.Node], least_width: int, is_forwards: bool, is_compiled: bool
    ) -> None:
        self.graph, self.is_compiled = fx.Graph(), is_compiled
        self.inputs: dict[fx.Node, BodyInput] = {}
        self.computed: set[fx.Node] = set()  # the joint nodes that it computes
        self._step, self._inside, self._least_width, self._is_forwards = step, inside, least_width, is_forwards
        self.rows = self.graph.placeholder("rows")
        self._tiles: dict[Hashable, fx.Node] = {}

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(op, args, kwargs)

    def tile(
        self, node: fx.Node, axis: int | None, slices: tuple[RowSlice, ...] = (), is_given: bool = False
    ) -> fx.Node:
        """A tile of a node. Rows that its slices leave out hold anything. `is_given` prefers an input."""
        layout = layout_of(node, axis, slices)
        if (node, layout) not in self._tiles:
            computed = None
            if node in self._inside or constant_of(node) is not None:
                computed = self._compute(node, layout)
            elif not is_given and node.op == "call_function" and self._is_wide(node, layout):
                with contextlib.suppress(NotApplicable):
                    computed = self._compute(node, layout)
            self._tiles[node, layout] = computed or self._row_input(node, node, layout.axis, slices)
        return self._tiles[node, layout]

    def _is_wide(self, node: fx.Node, layout: RowLayout) -> bool:
        """Whether a node is wide, or reduces wide rows."""
        if name_of_node(node) in REDUCING and len(dimensions := dimensions_of(node)) == 1:
            node, layout = node.all_input_nodes[0], layout_of(node.all_input_nodes[0], dimensions[0], layout.slices)
        width = 1 if layout.axis is None else shape_of_node(node)[layout.axis]
        return isinstance(width, int) and width >= self._least_width

    def add_input(self, kind: Part, prepare: Callable[[Draft], fx.Node], source: fx.Node | None = None) -> fx.Node:
        with self.graph.inserting_after(self.rows):
            placeholder = self.graph.placeholder(f"input{len(self.inputs)}")
        self.inputs[placeholder] = BodyInput(kind, prepare, source)
        return placeholder

    def _row_input(self, node: fx.Node, reader: fx.Node, axis: int | None, slices: tuple[RowSlice, ...]) -> fx.Node:
        """A node, broadcast to the rows of its reader."""
        shape, width = list(row_shape(reader, axis)), width_of(node, layout_of(node, axis, slices))

        def prepare(draft: Draft) -> fx.Node:
            rows = draft.early(node)
            if axis is not None and width > 1:
                rows = draft.move_dim(draft.expand(rows, [*shape[:axis], width, *shape[axis:][1:]]), axis, -1)
            elif not are_equal(shape_of_node(rows), shape):
                rows = draft.expand(rows, shape)
            return draft.contiguous(restore_rows(draft, draft.reshape(rows, [math.prod(shape), width]), slices))

        return self.add_input(Part.TILE, prepare, node)

    def _shared(self, node: fx.Node, shape: Sequence[Any] | None = None) -> fx.Node:
        """A tensor that every tile reads whole."""
        if node in self._inside or not all(isinstance(size, int) for size in shape_of_node(node)):
            raise NotApplicable("each row depends on the other rows")
        shape = shape_of_node(node) if shape is None else shape
        if (key := (node, *shape)) not in self._tiles:
            self._tiles[key] = self.add_input(Part.WHOLE, lambda draft: draft.reshape(draft.early(node), shape), node)
        return self._tiles[key]

    def _operand(self, node: fx.Node, reader: fx.Node, layout: RowLayout) -> fx.Node:
        """An input of an operator that broadcasts."""
        if not gives_tensor(node):
            raise NotApplicable(f"{name_of_node(reader)} takes a size as a number")
        own = row_shape(node, layout.axis)
        if not fake(node).dim() and (number := constant_of(node)) is not None:
            return self._full([], number, node)
        if all(size == 1 for size in own):
            return self._shared(node, [1, width_of(node, layout_of(node, *layout))] if own else [])
        if are_equal(own, row_shape(reader, layout.axis)):
            return self.tile(node, *layout)
        if node in self._inside:
            raise NotApplicable("each row depends on the other rows")
        return self._row_input(node, reader, *layout)

    def _full(self, shape: Sequence[Any], number: float, like: fx.Node) -> fx.Node:
        return self.call(_aten.full.default, shape, number, dtype=fake(like).dtype, device=fake(like).device)

    def is_kept(self, slices: tuple[RowSlice, ...], like: fx.Node) -> fx.Node:
        """For each row of a tile, whether some slices keep it."""
        return self.add_input(Part.TILE, lambda draft: kept_rows(draft, slices, like))

    def _compute(self, node: fx.Node, layout: RowLayout) -> fx.Node:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        op = self._step.op_of(maker)
        is_replayed = op is not None and op.pin is not None and not op.backward and not self._is_forwards
        if op is not None and (op.is_random or op.pin is Pin.EFFECT or is_replayed or binds_sizes(maker)):
            raise NotApplicable(f"{op.target} would run again, but {(op.pin or Pin.RANDOM).reason}")
        if maker is node:
            tile = self._translate(node, layout)
        else:
            if (key := (maker, layout.slices)) not in self._tiles:
                self._tiles[key] = self._along_axis(maker, layout.slices)
            self._check_axis(maker, node, layout)
            tile = self.call(operator.getitem, self._tiles[key], node.args[1])
        self.computed.update((maker, node))
        return tile

    def _translate(self, node: fx.Node, layout: RowLayout) -> fx.Node:
        name, (axis, slices) = name_of_node(node), layout
        source = next(iter(node.all_input_nodes), node)
        if (number := constant_of(node)) is not None:
            return self._full([self.rows, width_of(node, layout)], number, node)
        if name in IDENTITIES:
            return self.tile(source, *layout)
        if name in RESHAPES:
            return self.tile(source, axis and axis_after_reshape(node, axis, source), slices)
        if name in TRANSPOSES:
            return self._transposed(node, layout)
        if name == "aten::expand":
            return self.call(node.target, self._operand(source, node, layout), [self.rows, width_of(node, layout)])
        if name == "aten::eq" and axis is not None and (columns := _numbered_columns(node, axis)):
            return self._one_hot(node, columns, layout)
        if is_elementwise(node):
            args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), lambda arg: self._operand(arg, node, layout))
            return self.call(node.target, *args, **kwargs)
        if (product := matmul_of(node)) is not None and axis == -1:
            return self._product(node, product, layout)
        if name == "aten::constant_pad_nd" and axis == -1 and not any(node_argument(node, "pad")[2:]):
            pad, value = node_argument(node, "pad")[:2], node_argument(node, "value")
            return self.call(node.target, self.tile(source, *layout), pad, value)
        if (labels := picked_columns(node)) is not None and axis == (None if name == "aten::index" else -1):
            return self._picked(node, labels, slices)
        if name in SLICES and dimensions_of(node) != [axis]:
            return self._sliced_rows(node, layout)
        tile = self._along_axis(node, slices)
        self._check_axis(node, node, layout)
        return tile

    def _one_hot(self, node: fx.Node, columns: fx.Node, layout: RowLayout) -> fx.Node:
        """Compares labels with column numbers as floats. In int64, that takes a CPU longer than the softmax does."""

        def prepare(draft: Draft) -> fx.Node:
            return draft.cast(draft.reshape(draft.early(columns), [1, width_of(node, layout)]), torch.float32)

        (labels,) = (operand for operand in node.all_input_nodes if operand is not columns)
        labels = labels.all_input_nodes[0] if name_of_node(labels) == "aten::expand" else labels
        floats = self.call(_CONVERT, self._operand(labels, node, layout), torch.float32)
        equal = self.call(node.target, floats, self.add_input(Part.WHOLE, prepare))
        return self.call(_aten.expand.default, equal, [self.rows, width_of(node, layout)])

    def _transposed(self, node: fx.Node, layout: RowLayout) -> fx.Node:
        order, rows = permutation_of(node), row_shape(node, layout.axis)
        moved = [dim for dim, size in zip(order, rows, strict=True) if size != 1]
        if moved != sorted(moved):
            raise NotApplicable("a transpose reorders its rows")
        return self.tile(node.all_input_nodes[0], layout.axis and order[layout.axis], layout.slices)

    def _product(self, node: fx.Node, product: Product, layout: RowLayout) -> fx.Node:
        operands = [self.tile(product.left, -1, layout.slices, is_given=True), self._shared(product.right)]
        if product.bias is not None:
            operands.insert(0, self._operand(product.bias, node, layout))
        return self.call(node.target, *operands)

    def _picked(self, node: fx.Node, labels: fx.Node, slices: tuple[RowSlice, ...]) -> fx.Node:
        """An index counts from the end if it is negative, and a gather's does not."""
        matrix, given = node.all_input_nodes[0], self.tile(labels, None, slices)
        wrapped = self.call(_aten.add.Tensor, given, width_of(matrix, RowLayout(-1)))
        columns = self.call(_aten.where.self, self.call(_aten.lt.Scalar, given, 0), wrapped, given)
        if name_of_node(node) == "aten::index":
            return self.call(_aten.gather.default, self.tile(matrix, -1, slices), -1, columns)
        if shape_of_node(values := node_argument(node, "values")) != shape_of_node(labels):
            raise NotApplicable("aten::index_put does not put one value in each row")
        scatter = _aten.scatter_add.default if node_argument(node, "accumulate") else _aten.scatter.src
        return self.call(scatter, self.tile(matrix, -1, slices), -1, columns, self.tile(values, None, slices))

    def _sliced_rows(self, node: fx.Node, layout: RowLayout) -> fx.Node:
        """Every row is computed. The derivative of a slice then puts zeros in the place of those that it left out."""
        name, (axis, slices), inputs = name_of_node(node), layout, node.all_input_nodes
        taken = row_slice(node, axis)
        if name == "aten::slice":
            if taken is not None and slices[-1:] != (taken,):
                raise NotApplicable("it combines different slices of the rows")
            return self.tile(inputs[0], axis, slices[:-1] if taken else slices)
        part = inputs[1] if name == "aten::slice_scatter" else inputs[0]
        if taken is None:
            return self.tile(part, *layout)
        rest = self.tile(inputs[0], *layout) if name == "aten::slice_scatter" else self._full([], 0, node)
        kept = (*slices, taken)
        return self.call(_aten.where.self, self.is_kept(kept, node), self.tile(part, axis, kept), rest)

    def _along_axis(self, node: fx.Node, slices: tuple[RowSlice, ...]) -> fx.Node:
        """An operator that works along one dimension, which is then the axis of all its tensors."""
        name = name_of_node(node)
        is_known = (name in REDUCING or name in ALONG_A_DIMENSION) and "dim" in argument_names(node.target)
        if not is_known or len(dimensions := dimensions_of(node)) != 1:
            raise NotApplicable(f"{name or node.name} is not known to work row by row")
        axis, given = dimensions[0], named_arguments(node.target, node.args, dict(node.kwargs))
        given.pop("input_sizes", None)
        operands: list[fx.Node] = []
        fx.map_arg(given, operands.append)
        shapes = (tuple(map(sympy.expand, row_shape(operand, axis))) for operand in operands)
        if not all(map(gives_tensor, operands)) or len(set(shapes)) > 1:
            raise NotApplicable(f"{name} does not take the same rows of all its inputs")
        named: dict[str, Any] = dict(fx.map_arg(given, lambda operand: self.tile(operand, axis, slices)))
        named["dim"] = -1 if isinstance(named["dim"], int) else [-1]
        if "keepdim" in named:
            named["keepdim"] = True
        if name == "aten::slice_backward":
            named["input_sizes"] = [self.rows, width_of(node, layout_of(node, axis, slices))]
        if name == "aten::gather" and str(node.meta.get(ORIGINAL_OP)) in _NLL_LOSSES and not self.is_compiled:
            return self._labelled(named["self"], named["index"])
        return self.call(node.target, *positional_arguments(node.target, named), **named)

    def _labelled(self, tile: fx.Node, labels: fx.Node) -> fx.Node:
        """A decomposed loss's gather, by the loss's own kernel, which has its own error for a label out of range."""
        labels = self.call(_aten.squeeze.dim, labels, -1)
        losses = self.call(_aten.nll_loss_forward.default, tile, labels, None, _NO_REDUCTION, _NO_LABEL)
        picked = self.call(_aten.neg.default, self.call(operator.getitem, losses, 0))
        return self.call(_aten.unsqueeze.default, picked, -1)

    def _check_axis(self, maker: fx.Node, result: fx.Node, layout: RowLayout) -> None:
        axis = None if name_of_node(maker) in REDUCING else dimensions_of(maker)[0]
        if layout_of(result, axis, layout.slices) != layout:
            raise NotApplicable(f"{name_of_node(maker)} works across rows")


def _numbered_columns(node: fx.Node, axis: int) -> fx.Node | None:
    """Of two integer tensors that a node compares, one that holds 0, 1, 2 and so on along the axis, all exact in FP32.

    A label that FP32 rounds is beyond all of those, and still is once it has been rounded.
    """
    operands = node.all_input_nodes
    if len(operands) != 2 or not all(gives_tensor(one) and fake(one).dtype is torch.int64 for one in operands):
        return None
    for operand in operands:
        width = width_of(operand, layout_of(operand, axis, ()))
        is_one_row = all(size == 1 for size in row_shape(operand, axis)) and 1 < width <= _EXACT_IN_FP32
        if is_one_row and counts_up(base := view_chain(operand)[-1]) and shape_of_node(base) == (width,):
            return operand
    return None


def restore_rows(draft: Draft, rows: fx.Node, slices: Sequence[RowSlice]) -> fx.Node:
    """A matrix with a row of zeros in the place of each that some slices have left out."""
    width = shape_of_node(rows)[1]
    for outer, size, inner, start, length in reversed(slices):
        zeros = draft.full([outer, size, inner * width], 0, fake(rows))
        part = draft.reshape(rows, [outer, length, inner * width])
        rows = draft.call(_aten.slice_scatter.default, zeros, part, 1, draft.size(start), draft.size(start + length))
        rows = draft.reshape(rows, [outer * size * inner, width])
    return rows


def kept_rows(draft: Draft, slices: Sequence[RowSlice], like: fx.Node) -> fx.Node:
    """For each row, whether some slices keep it."""
    count = slices[-1].outer * slices[-1].length * slices[-1].inner
    return restore_rows(draft, draft.cast(draft.full([count, 1], 1, fake(like)), torch.bool), slices)


def slice_rows(draft: Draft, rows: fx.Node, slices: Sequence[RowSlice]) -> fx.Node:
    """The rows of a matrix that some slices keep."""
    width = shape_of_node(rows)[1]
    for outer, size, inner, start, length in slices:
        whole = draft.reshape(rows, [outer, size, inner * width])
        rows = draft.call(_aten.slice.Tensor, whole, 1, draft.size(start), draft.size(start + length))
        rows = draft.reshape(rows, [outer * length * inner, width])
    return rows
