"""The rules by which a routed layer splits by tokens, though it sorts them and multiplies them in groups.

A tile sorts its own routes, and counts them. So what it computes between the sort and the unpermute is no slice of the
whole layer's tensor, and may neither enter a loop nor leave one. Two fields of a `Place` keep track of that:

- `order` is the sort in whose order a tensor's rows are, or None for the tokens' own.
- `meaning` is set for integers that a tile numbers afresh: `Positions` among its rows, and the `Groups` of its routes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from recut.compat.nodes import node_argument
from recut.ir.graph import Work
from recut.ops import facts_of, is_discrete
from recut.ops.schema import names
from recut.passes.drafts import fake, gives_tensor, shape_of_node
from recut.passes.nodes import name_of_node, tensors, view_chain
from recut.passes.spans.places import TERM, WHOLE, Part, Place, Split, is_whole_slice, quotient
from recut.passes.tiling.body import constant_of
from recut.passes.tiling.rows import CASTS, IDENTITIES, RESHAPES, counts_up

_GATHERS = names("aten", "index index_select gather embedding")
_SCATTERS = names("aten", "index_put _unsafe_index_put index_add index_copy scatter scatter_add")
_KEEPING_ELEMENTS = CASTS | IDENTITIES | RESHAPES

KnownPlace = Callable[[fx.Node], Place | None]


class Positions(NamedTuple):
    """Each is the position of one of `count` rows, which are in `order`."""

    order: fx.Node | None
    count: Any


class Groups(NamedTuple):
    """How many of some routes go to each expert, or with `are_ends` the running sum of that."""

    routes: fx.Node
    are_ends: bool = False


def is_local(place: Place) -> bool:
    """Whether a tile of a tensor has no meaning outside its loop."""
    return place.part is Part.TILE and (place.order is not None or place.meaning is not None)


def keeps_rows(size: Any, place: Place) -> bool:
    """Whether sorted rows still have a dimension to themselves. Their neighbours differ from one tile to the next."""
    return place.order is None or (size,) == shape_of_node(place.order.all_input_nodes[0])


def keeps_meaning(node: fx.Node) -> bool:
    """Whether a node may pass positions on. Arithmetic on them would differ from one tile to the next."""
    is_exact_cast = name_of_node(node) in CASTS and is_discrete(fake(node)) and fake(node).itemsize >= 4
    return is_exact_cast or is_whole_slice(node) or name_of_node(node) in IDENTITIES | RESHAPES | {"aten::expand"}


def is_grouped_product(node: fx.Node) -> bool:
    return bool(name_of_node(node)) and facts_of(node.target).work is Work.GROUPED_MATMUL


def split_routed(node: fx.Node, known: KnownPlace, unit: Any) -> Split | None:
    """The split of a call that sorts, counts or moves rows, from the places that its operands are known to have."""
    name, source = name_of_node(node), next(filter(gives_tensor, node.all_input_nodes), None)
    if source is None:
        return None
    if name in _GATHERS or name in _SCATTERS:
        return _moved(node, known)
    if is_grouped_product(node):
        places = (known(operand) for operand in node.all_input_nodes if fake(operand).dim() == 2)
        return next(filter(None, (split_grouped(node, it, unit) for it in places if it is not None)), None)
    if (place := known(source)) is None:
        return None
    if isinstance(groups := place.meaning, Groups):
        sums = name == "aten::cumsum" and not groups.are_ends
        after = place._replace(meaning=groups._replace(are_ends=True)) if sums else place
        return Split({source: place}, [after]) if sums or keeps_meaning(node) else None
    if place.part is not Part.TILE or fake(source).dim() != 1:
        return None
    if name == "aten::histc" and place.meaning is None:
        bins, least, most = (node_argument(node, key) for key in ("bins", "min", "max"))
        return Split({source: place}, [TERM]) if least == 0 and most == bins - 1 and most > 0 else None
    if name == "aten::sort" and is_discrete(fake(source)) and not node_argument(node, "descending"):
        return _sorted(node, source, place)
    is_floor = name == "aten::floor_divide" or node_argument(node, "rounding_mode") in ("floor", "trunc")
    return _divided(source, node.args[1], place, unit) if is_floor else None


def _divided(source: fx.Node, divisor: object, place: Place, unit: Any) -> Split | None:
    """A route's position, divided by the routes of each token, is that token's position."""
    if not isinstance(positions := place.meaning, Positions) or positions.order is not None:
        return None
    if not isinstance(divisor, int) or divisor < 1 or not quotient(positions.count, place.outer * unit * divisor):
        return None
    return Split({source: place}, [place._replace(meaning=Positions(None, quotient(positions.count, divisor)))])


def _sorted(node: fx.Node, source: fx.Node, place: Place) -> Split | None:
    (count,) = shape_of_node(source)
    if place.order is None and place.meaning is None:
        values = place._replace(order=node)
        return Split({source: place}, [values, values._replace(meaning=Positions(None, count))])
    if place.order is not None and place.meaning == Positions(None, count) and _is_sorts_own(source, place.order):
        inverse = place._replace(order=None, meaning=Positions(place.order, count))
        return Split({source: place}, [inverse._replace(meaning=Positions(None, count)), inverse])
    return None


def _is_sorts_own(indices: fx.Node, sort: fx.Node) -> bool:
    """Whether some positions are the very permutation that a sort gave."""
    return _stripped(indices).args == (sort, 1)


def _moved(node: fx.Node, known: KnownPlace) -> Split | None:
    """A gather or a scatter of whole rows. By positions it moves a tile's rows, and by routes it reads a table."""
    name, table = name_of_node(node), node.all_input_nodes[0]
    index: Any = node_argument(node, "indices") or node_argument(node, "index")
    index = index[0] if isinstance(index, list | tuple) and len(index) == 1 else index
    if not gives_tensor(index) or node_argument(node, "dim") not in (0, None) or fake(index).itemsize < 4:
        return None
    if (place := known(index)) is None or place.part is not Part.TILE or node_argument(node, "reduce"):
        return None
    own, positions = place._replace(meaning=None), place.meaning
    if name in ("aten::gather", "aten::scatter", "aten::scatter_add") and place.dim != 0:
        return None
    if isinstance(positions, Positions):
        if shape_of_node(table)[0] != positions.count or place.dim != 0:
            return None
        rows = Place(Part.TILE, 0, place.outer, positions.order)
    else:
        rows = WHOLE
    if name in _GATHERS:
        return Split({table: rows, index: place}, [own])
    values: Any = next(filter(None, (node_argument(node, key) for key in ("values", "source", "src"))), None)
    if not gives_tensor(values) or len({table, index, values}) < 3:
        return None
    if shape_of_node(values)[:1] != shape_of_node(index)[:1] or fake(values).dim() != fake(table).dim():
        return None
    adds = name in ("aten::index_add", "aten::scatter_add") or bool(node_argument(node, "accumulate"))
    if rows == WHOLE:
        is_sum = adds and constant_of(table) == 0 and place.dim == 0 and fake(index).dim() <= fake(table).dim()
        return Split({table: WHOLE, index: place, values: own}, [TERM]) if is_sum else None
    if not adds and ((own.order is None and rows.order is None) or shape_of_node(index)[0] != shape_of_node(table)[0]):
        return None
    if counts_up(values) and own.order is not None and _is_sorts_own(index, own.order):  # the inverse permutation
        numbered = own._replace(meaning=Positions(own.order, shape_of_node(index)[0]))
        return None if adds else Split({table: rows, index: place, values: numbered}, [numbered._replace(order=None)])
    return Split({table: rows, index: place, values: own}, [rows])


def with_groups(node: fx.Node, split: Split) -> Split:
    """A split whose result is marked, if that counts routes."""
    is_vector = gives_tensor(node) and fake(node).dim() == 1
    routes = _counted_routes(node) if is_vector and split.results[0] == TERM else None
    return split if routes is None else split._replace(results=[TERM._replace(meaning=Groups(_routes_of(routes)))])


def _counted_routes(node: fx.Node) -> fx.Node | None:
    name, operands = name_of_node(node), list(filter(gives_tensor, node.all_input_nodes))
    if name == "aten::histc":
        return operands[0]
    if name in _SCATTERS:
        return operands[1] if constant_of(operands[2]) == 1 and node_argument(node, "alpha") in (1, None) else None
    if name != "aten::sum" or name_of_node(marks := _stripped(operands[0])) != "aten::eq":
        return None
    numbers = [it for it in marks.all_input_nodes if counts_up(it) and shape_of_node(it) == shape_of_node(node)]
    others = [it for it in marks.all_input_nodes if it not in numbers and shape_of_node(it)[-1:] == (1,)]
    is_by_column = shape_of_node(operands[0])[-1:] == shape_of_node(node) and node_argument(node, "dim")
    reduced = {dim % fake(operands[0]).dim() for dim in node_argument(node, "dim") or ()}
    return others[0] if numbers and others and is_by_column and fake(operands[0]).dim() - 1 not in reduced else None


def _stripped(node: fx.Node) -> fx.Node:
    while name_of_node(node) in _KEEPING_ELEMENTS or is_whole_slice(node):
        node = node.all_input_nodes[0]
    return node


def _routes_of(node: fx.Node) -> fx.Node:
    """The earliest tensor that has the same elements, in whatever order."""
    node = _stripped(node)
    is_first = node.target is operator.getitem and node.args[1] == 0
    maker = node.all_input_nodes[0] if is_first else node
    return _routes_of(maker.all_input_nodes[0]) if is_first and name_of_node(maker) == "aten::sort" else node


def split_grouped(node: fx.Node, rows: Place, unit: Any) -> Split | None:
    """A grouped product, or its derivative, by the rows that its groups divide."""
    operands = node.all_input_nodes
    if not all(map(gives_tensor, operands)) or rows.part is not Part.TILE or rows.meaning is not None:
        return None
    ends = [it for it in operands if is_discrete(fake(it))]
    matrices, stacks = ([it for it in operands if it not in ends and fake(it).dim() == count] for count in (2, 3))
    is_plain = len(operands) == len(matrices) + len(stacks) + 1 and len({fake(it).dtype for it in operands}) == 2
    if len(ends) != 1 or not is_plain or not _is_running_sum(ends[0]):
        return None
    if stacks and operands[0] in matrices:
        places = dict.fromkeys(matrices, rows._replace(dim=0)) | dict.fromkeys(stacks, WHOLE)
    elif not stacks and len(matrices) == 2:  # the weights' gradient
        places = {matrices[0]: rows._replace(dim=1), matrices[1]: rows._replace(dim=0)}
    else:
        return None
    if rows not in places.values():
        return None
    if rows.order is not None:
        places[ends[0]] = TERM._replace(meaning=Groups(_routes_of(rows.order.all_input_nodes[0]), are_ends=True))
    elif shape_of_node(matrices[-1])[0] == unit:
        places[ends[0]] = Place(Part.ENDS)
    else:
        return None
    return Split(places, [rows._replace(dim=0) if result.dim() == 2 else TERM for result in tensors(node)])


def _is_running_sum(ends: fx.Node) -> bool:
    """A custom product might take each group's count instead."""
    while name_of_node(ends := view_chain(ends)[-1]) in CASTS:
        ends = ends.all_input_nodes[0]
    return name_of_node(ends) == "aten::cumsum"
