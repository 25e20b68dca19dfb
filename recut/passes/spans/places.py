"""Where an axis lies in a tensor, and how that follows from one tensor of an operator to the others.

Each rule gives the dimensions of an operator's tensors labels, as an einsum does. The operator then computes a tile of
one label from that tile alone. An operator with no rule is never split, so a missing rule can only lose a rewrite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from recut.compat.modes import named_arguments
from recut.compat.nodes import node_argument, sympy_expression
from recut.integrations import PACKED_MATMUL_OPS
from recut.ops import aten, attention
from recut.ops.schema import WAIT, names
from recut.passes.drafts import fake, gives_tensor, shape_of_node
from recut.passes.loops.program import Part
from recut.passes.nodes import call_of, name_of_node, tensors
from recut.passes.patterns import (
    IDENTITIES,
    RESHAPES,
    SLICES,
    TRANSPOSES,
    dimensions_of,
    is_elementwise,
    permutation_of,
)

_BROADCASTING = IDENTITIES | names("aten", "expand copy fill") | {WAIT}
_REDUCING = aten.REDUCTIONS | names("aten", "logsumexp all linalg_vector_norm")
_INDEXED = names("aten", "gather scatter scatter_add")  # whose index may be smaller than their other tensors
_ALONG_DIMENSIONS = (
    SLICES
    | _INDEXED
    | names("aten", "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
    | names("aten", "cat split split_with_sizes topk cumsum glu glu_backward")
)
_DROPPING_A_DIMENSION = names("aten", "select unbind select_backward select_scatter stack")
_PRODUCTS = {"mm": ("mk", "kn"), "bmm": ("bmk", "bkn"), "addmm": ("mn", "mk", "kn"), "baddbmm": ("bmn", "bmk", "bkn")}
_NORMS = names("aten", "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
_BY_HEAD = {"query", "key", "value", "q", "k", "v", "out", "grad_out", "grad_out_", "grad_output", "dout"}
_HEADS = "heads"

Labels = Sequence[Hashable | None]  # None for a dimension that cannot be split


class Place(NamedTuple):
    """How a tensor is split. Dimension `dim` is a block of `outer` by the axis by whatever is left.

    The last two fields are for a routed layer, and `routing.py` explains them.
    """

    part: Part
    dim: int = 0
    outer: Any = 1
    order: Hashable = None
    meaning: Hashable = None


WHOLE, TERM = Place(Part.WHOLE), Place(Part.TERM)


class Split(NamedTuple):
    """The places of all the tensors of one call."""

    operands: Mapping[fx.Node, Place]
    results: Sequence[Place]


class _Signature(NamedTuple):
    operands: Sequence[tuple[fx.Node, Labels]]
    results: Sequence[Labels]
    is_additive: bool = False  # a result that lacks a label is a sum over it


def is_fill(node: fx.Node) -> bool:
    """Whether a node makes a tensor from nothing but a shape and a number, so that a tile can make its own."""
    name = name_of_node(node)
    is_plain = name in aten.FILLS or name in aten.ALLOCATIONS
    return is_plain and not isinstance(node_argument(node, "fill_value"), fx.Node)


def result_shapes(node: fx.Node) -> list[tuple[Any, ...]]:
    return [tuple(map(sympy_expression, result.shape)) for result in tensors(node)]


def split_from(node: fx.Node, known: fx.Node | int, place: Place, unit: Any) -> Split | None:
    """A call's split, given the place of one operand or of one result by position. `unit` divides the axis."""
    if name_of_node(node) in RESHAPES:
        source = node.all_input_nodes[0]
        old, new = (node, source) if isinstance(known, int) else (source, node)
        # Sorted rows have other neighbours in each tile, so they must keep a dimension to themselves.
        size = shape_of_node(old)[place.dim]
        unit = unit if place.order is None else size
        found = _after_reshape(shape_of_node(old), place.dim, place.outer, shape_of_node(new), unit)
        if found is None or (place.order is not None and shape_of_node(new)[found[0]] != size):
            return None
        places = {old: place, new: place._replace(dim=found[0], outer=found[1])}
        return Split({source: places[source]}, [places[node]])
    if (signature := _signature(node)) is None:
        return None
    labels = signature.results[known] if isinstance(known, int) else dict(signature.operands).get(known)
    if labels is None or (label := labels[place.dim]) is None:
        return None

    def placed(own: Labels, otherwise: Place) -> Place:
        return place._replace(dim=own.index(label)) if label in own else otherwise

    operands = {(operand, placed(own, WHOLE)): None for operand, own in signature.operands}
    results = [placed(own, TERM if signature.is_additive else WHOLE) for own in signature.results]
    if len(dict(operands.keys())) < len(operands) or (results[0] == WHOLE):
        return None
    return Split(dict(operands.keys()), results)


def quotient(size: Any, divisor: Any) -> Any:
    """One size over another, or None unless that is a whole number whatever the symbols are."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and not size % divisor else None
    return _symbolic_quotient(size, divisor)


@functools.lru_cache(maxsize=1 << 12)
def _symbolic_quotient(size: Any, divisor: Any) -> Any:
    numerator, denominator = (sympy.factor_terms(size) / sympy.factor_terms(divisor)).as_numer_denom()
    return sympy_expression(numerator) if denominator == 1 else None


@functools.lru_cache(maxsize=1 << 12)
def _after_reshape(old: tuple[Any, ...], dim: int, outer: Any, new: tuple[Any, ...], unit: Any) -> Any:
    """The axis has as many elements before it in either shape. Returns its new dimension and `outer`."""
    before = math.prod(old[:dim]) * outer
    for at, size in enumerate(new):
        if (own := quotient(before, math.prod(new[:at]))) is not None and quotient(size, own * unit) is not None:
            return at, own
    return None


def _signature(node: fx.Node) -> _Signature | None:
    name, operands = name_of_node(node), list(filter(gives_tensor, node.all_input_nodes))
    shapes = result_shapes(node)
    if not operands or not shapes:
        return None
    if name in TRANSPOSES:
        return _Signature([(operands[0], range(-len(shapes[0]), 0))], [permutation_of(node)])
    if is_elementwise(node) or name in _BROADCASTING:
        return _aligned(operands, shapes, ())
    if name in _REDUCING:
        return _reduction(node, operands[0], shapes)
    if name in _DROPPING_A_DIMENSION:
        return _dropping(node, operands, shapes)
    if name.removeprefix("aten::") in _PRODUCTS:
        return _product(node, _PRODUCTS[name.removeprefix("aten::")])
    if name in PACKED_MATMUL_OPS:
        rows, whole = _aligned(operands[:1], shapes, [-1]), [(one, [None] * fake(one).dim()) for one in operands[1:]]
        return rows._replace(operands=[*rows.operands, *whole])
    if name in _NORMS:
        count = len(node_argument(node, "normalized_shape"))
        return _aligned(operands, shapes, range(-count, 0))._replace(is_additive=True)
    if name in attention.KERNELS:
        return _attention(node, operands, shapes)
    fixed = _working_dimensions(node, operands, shapes[0])
    return None if fixed is None else _aligned(operands, shapes, fixed)


def _working_dimensions(node: fx.Node, operands: Sequence[fx.Node], shape: tuple[Any, ...]) -> Sequence[int] | None:
    """For an operator that treats its other dimensions as a batch. They count from the end."""
    name, shapes = name_of_node(node), [shape, *map(shape_of_node, operands)]
    if name in ("aten::linalg_solve_triangular", "aten::tril", "aten::triu"):
        return -2, -1
    if name == "aten::constant_pad_nd":
        pad = node_argument(node, "pad")
        return [-1 - at // 2 for at, amount in enumerate(pad) if amount != 0]
    if name in ("aten::flip", "prims::rev"):
        return [dim % len(shape) - len(shape) for dim in node_argument(node, "dims")]
    if name not in _ALONG_DIMENSIONS or any(len(own) != len(shape) for own in shapes) or not shape:
        return None
    if is_whole_slice(node):
        return ()
    unequal = [dim for dim in range(-len(shape), 0) if name in _INDEXED and len({own[dim] for own in shapes}) > 1]
    return [*dimensions_of(node), *unequal]


def is_whole_slice(node: fx.Node) -> bool:
    """Whether a slice, or the derivative of one, keeps every element."""
    if name_of_node(node) not in ("aten::slice", "aten::slice_backward"):
        return False
    return node_argument(node, "step") == 1 and shape_of_node(node) == shape_of_node(node.all_input_nodes[0])


def _from_the_end(shape: Sequence[Any], fixed: Sequence[int] = ()) -> list[int | None]:
    """A dimension of one is broadcast, so every tile reads it whole."""
    return [None if size == 1 or dim in fixed else dim for dim, size in enumerate(shape, -len(shape))]


def _aligned(operands: Sequence[fx.Node], shapes: Sequence[Sequence[Any]], fixed: Sequence[int]) -> _Signature:
    labelled = [(operand, _from_the_end(shape_of_node(operand), fixed)) for operand in operands]
    return _Signature(labelled, [_from_the_end(shape, fixed) for shape in shapes])


def _reduction(node: fx.Node, source: fx.Node, shapes: Sequence[Sequence[Any]]) -> _Signature | None:
    if name_of_node(node).startswith("prims::") and "online" not in name_of_node(node):
        return None
    labels, reduced = _from_the_end(shape_of_node(source)), dimensions_of(node)
    kept = [None if dim in reduced else label for dim, label in enumerate(labels, -len(labels))]
    if len(shapes[0]) < len(labels):
        kept = [label for dim, label in enumerate(labels, -len(labels)) if dim not in reduced]
    return _Signature([(source, labels)], [kept] * len(shapes), name_of_node(node) == "aten::sum")


def _dropping(node: fx.Node, operands: Sequence[fx.Node], shapes: Sequence[Sequence[Any]]) -> _Signature:
    """Some of its tensors have a dimension that the others lack."""
    count = max(len(shape) for shape in (*shapes, *map(shape_of_node, operands)))
    dropped = node_argument(node, "dim") % count

    def labels(shape: Sequence[Any]) -> Labels:
        return [None if dim == dropped else dim for dim in range(count) if len(shape) == count or dim != dropped]

    return _Signature([(operand, labels(shape_of_node(operand))) for operand in operands], list(map(labels, shapes)))


def _product(node: fx.Node, labels: Sequence[str]) -> _Signature:
    """A bias is added once, so a product with one cannot be split into terms."""
    operands = []
    for operand, own in zip(node.args, labels, strict=False):
        assert isinstance(operand, fx.Node)
        sized = zip(own[len(own) - fake(operand).dim() :], shape_of_node(operand), strict=True)
        operands.append((operand, [None if size == 1 else label for label, size in sized]))
    return _Signature(operands, [list("bmn"[-fake(node).dim() :])], is_additive=len(labels) == 2)


def head_dimension(node: fx.Node) -> int | None:
    """Where the query of an attention kernel has its heads."""
    family, count = attention.KERNELS.get(name_of_node(node)), tensors(node.all_input_nodes[0])[0].dim()
    if family in (None, attention.KernelFamily.FLEX) or attention.shape_of(call_of(node)) is None:
        return None
    return count - 2 if family in attention.SEQUENCE_FIRST else 1


def _attention(node: fx.Node, operands: Sequence[fx.Node], shapes: Sequence[Sequence[Any]]) -> _Signature | None:
    """By heads alone. Keys with one head are read whole, so that their gradients are sums."""
    if (dim := head_dimension(node)) is None:
        return None
    count, is_backward = fake(operands[0]).dim(), attention.is_backward(call_of(node))

    def labels(shape: Sequence[Any], at: int) -> Labels:
        return [_HEADS if own == at and size != 1 else None for own, size in enumerate(shape)]

    labelled = []
    for formal, operand in named_arguments(node.target, node.args, dict(node.kwargs)).items():
        if operand in operands:
            shape = shape_of_node(operand)
            is_statistic, is_bias = formal in ("logsumexp", "softmax_lse", "lse"), "bias" in formal or "mask" in formal
            at = dim if formal in _BY_HEAD else len(shape) - 2 if is_statistic else len(shape) - 3 if is_bias else -1
            if at < 0 and fake(operand).is_floating_point() and len(shape) > is_bias * 2:
                return None  # such as a slope or a sink for each head
            labelled.append((operand, labels(shape, at if not is_statistic or len(shape) < count else 1)))
    if is_backward:  # a fourth result is the bias's gradient
        return _Signature(labelled, [labels(shape, dim if at < 3 else 1) for at, shape in enumerate(shapes)], True)
    statistic = labels(shapes[1], min(1, len(shapes[1]) - 2))
    return _Signature(labelled, [labels(shapes[0], dim), statistic, *([None] * len(shape) for shape in shapes[2:])])
