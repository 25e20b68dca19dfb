"""The rules by which a routed layer splits by tokens, though it sorts them, exchanges them and multiplies in groups.

A tile sorts its own routes, counts them, and has exchanges of its own. So what it computes between the sort and the
unpermute is no slice of the whole layer's tensor, and may neither enter a loop nor leave one. Two fields of a `Place`
keep track of that:

- `order` is the sort or the `Arrival` in whose order a tensor's rows are, or None for the tokens' own.
- `meaning` is set for integers that a tile numbers afresh: `Positions` among its rows, and `COUNTS` of its routes.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import fx

from recut.compat.nodes import node_argument
from recut.ir.graph import Work
from recut.ops import facts_of, is_discrete
from recut.ops.schema import ALL_TO_ALL, names
from recut.passes.drafts import fake, gives_tensor, shape_of_node
from recut.passes.loops.program import Part
from recut.passes.nodes import name_of_node, tensors, view_chain
from recut.passes.patterns import CASTS, IDENTITIES, RESHAPES, constant_of, counts_up
from recut.passes.spans.counts import ITEM, SCATTERS, RouteCounts, without_casts
from recut.passes.spans.places import TERM, WHOLE, Place, Split, is_whole_slice, quotient

_GATHERS = names("aten", "index index_select gather embedding")
COUNTS = TERM._replace(meaning="counts")

KnownPlace = Callable[[fx.Node], Place | None]


class Positions(NamedTuple):
    """Each is the position of one of `count` rows, which lie at the place `rows`."""

    rows: Place
    count: Any


class Arrival(NamedTuple):
    """The order of the rows that an exchange delivers."""

    group: str
    sent: tuple[int, ...]  # the rows for each rank, as `RouteCounts` has them


def is_local(place: Place) -> bool:
    """Whether a tile of a tensor has no meaning outside its loop."""
    return place.part is Part.TILE and (place.order is not None or place.meaning is not None)


def keeps_positions(node: fx.Node) -> bool:
    """Whether a node may pass positions on. Arithmetic on them would differ from one tile to the next."""
    is_exact_cast = name_of_node(node) in CASTS and is_discrete(fake(node)) and fake(node).itemsize >= 4
    return is_exact_cast or is_whole_slice(node) or name_of_node(node) in IDENTITIES | RESHAPES | {"aten::expand"}


def is_grouped_product(node: fx.Node) -> bool:
    return bool(name_of_node(node)) and facts_of(node.target).work is Work.GROUPED_MATMUL


def is_row_exchange(node: fx.Node) -> bool:
    """Whether a node is an all-to-all whose split sizes depend on data."""
    return name_of_node(node) == ALL_TO_ALL and any(name_of_node(size) == ITEM for size in node.all_input_nodes)


def _in_order(order: Hashable, meaning: Hashable = None) -> Place:
    return Place(Part.TILE, order=order, meaning=meaning)


class Routing:
    """The rules for one axis, which `unit` divides. Only `with_exchanges` does it reach across an all-to-all."""

    def __init__(self, known: KnownPlace, unit: Any, with_exchanges: bool) -> None:
        self._known, self._unit, self._with_exchanges = known, unit, with_exchanges
        self._counts = RouteCounts()
        self._senders: dict[Arrival, Place] = {}  # where the rows of each lay before they were sent
        self._returned: dict[Place, set[Any]] = defaultdict(set)  # what exchanges give as the number of some rows

    def is_own_count(self, node: fx.Node) -> bool:
        """Whether a node is a count that the host reads, and that each tile can read for itself."""
        return self._with_exchanges and name_of_node(node) == ITEM and self._counts.of([node]) is not None

    def split_counts(self, node: fx.Node) -> Split | None:
        """The split of a call that takes counts and gives sums of them."""
        is_linear = len(node.all_input_nodes) == 1 and self._counts.of([node, *node.all_input_nodes]) is not None
        return Split({node.all_input_nodes[0]: COUNTS}, [COUNTS]) if is_linear else None

    def with_counts(self, node: fx.Node, split: Split) -> Split:
        """A split whose result is marked, if that counts routes."""
        is_count = split.results[0] == TERM and self._counts.of([node]) is not None
        return split._replace(results=[COUNTS]) if is_count else split

    def split(self, node: fx.Node) -> Split | None:
        """The split of a call that sorts, counts or moves rows, from the places that its operands are known to have."""
        name, source = name_of_node(node), next(filter(gives_tensor, node.all_input_nodes), None)
        if source is None:
            return None
        if name in _GATHERS or name in SCATTERS:
            return self._moved(node)
        if is_grouped_product(node):
            places = (self._known(operand) for operand in node.all_input_nodes if fake(operand).dim() == 2)
            return next(filter(None, (self.split_grouped(node, rows) for rows in places if rows is not None)), None)
        if (place := self._known(source)) is None or (name == ALL_TO_ALL and not self._with_exchanges):
            return None
        if place == COUNTS:
            return self._repeated(source) if name == "aten::repeat_interleave" else self.split_counts(node)
        if name == ALL_TO_ALL:
            return self._exchanged(node, source, place)
        if place.part is not Part.TILE or fake(source).dim() != 1:
            return None
        if name == "aten::histc" and place.meaning is None and self._counts.of([node]) is not None:
            return Split({source: place}, [TERM])
        if name == "aten::sort" and is_discrete(fake(source)) and not node_argument(node, "descending"):
            return _sorted(node, source, place)
        is_floor = name == "aten::floor_divide" or node_argument(node, "rounding_mode") in ("floor", "trunc")
        return _divided(source, node.args[1], place, self._unit) if is_floor else None

    def _exchanged(self, node: fx.Node, source: fx.Node, place: Place) -> Split | None:
        """Sorted rows go to the ranks that have their keys, or come back the way that they went."""
        received, sent, group = (
            node_argument(node, key) for key in ("output_split_sizes", "input_split_sizes", "group_name")
        )
        receiving, sending = self._counts.of(received), self._counts.of(sent)
        if not receiving or not sending or place != _in_order(place.order):
            return None
        if isinstance(place.order, fx.Node) and self._counts.are_ends(itertools.accumulate(sending), place.order):
            result = _in_order(arrival := Arrival(group, tuple(sending)))
            if self._senders.setdefault(arrival, place) != place:
                return None
        elif (arrival := Arrival(group, tuple(receiving))) == place.order and arrival in self._senders:
            self._returned[result := self._senders[arrival]].add(shape_of_node(node)[0])
        else:
            return None
        return Split({source: place} | dict.fromkeys([*received, *sent], COUNTS), [result])

    def _repeated(self, repeats: fx.Node) -> Split | None:
        """The counts that came with some rows say which group each of them is in."""
        exchange = without_casts(repeats)
        counts = self._counts.of(exchange.all_input_nodes) if name_of_node(exchange) == ALL_TO_ALL else None
        if counts is None or not self._counts.are_ends(itertools.accumulate(counts)):
            return None
        ranks = node_argument(exchange, "input_split_sizes")
        if len(set(ranks)) != 1 or ranks != node_argument(exchange, "output_split_sizes"):
            return None
        each = len(counts) // len(ranks)
        sent = tuple(sum(counts[start : start + each]) for start in range(0, len(counts), each))
        return Split({repeats: COUNTS}, [_in_order(Arrival(node_argument(exchange, "group_name"), sent))])

    def _moved(self, node: fx.Node) -> Split | None:
        """A gather or a scatter of whole rows. By positions it moves a tile's rows, and by routes it reads a table."""
        name, table = name_of_node(node), node.all_input_nodes[0]
        index: Any = node_argument(node, "indices") or node_argument(node, "index")
        index = index[0] if isinstance(index, list | tuple) and len(index) == 1 else index
        if not gives_tensor(index) or node_argument(node, "dim") not in (0, None) or fake(index).itemsize < 4:
            return None
        if (place := self._known(index)) is None or place.part is not Part.TILE or node_argument(node, "reduce"):
            return None
        if name in ("aten::gather", "aten::scatter", "aten::scatter_add") and place.dim != 0:
            return None
        rows = WHOLE
        if isinstance(place.meaning, Positions):
            rows, count = place.meaning
            if not self._has_rows(table, rows, count) or place.dim != 0:
                return None
        if name in _GATHERS:
            return Split({table: rows, index: place}, [place._replace(meaning=None)])
        return self._scattered(node, table, rows, index, place)

    def _has_rows(self, node: fx.Node, place: Place, count: Any) -> bool:
        """PyTorch does not know that as many rows come back from an exchange as were sent."""
        return shape_of_node(node)[0] in (count, *self._returned[place])

    def _scattered(self, node: fx.Node, table: fx.Node, rows: Place, index: fx.Node, place: Place) -> Split | None:
        values: Any = next(filter(None, (node_argument(node, key) for key in ("values", "source", "src"))), None)
        own, count = place._replace(meaning=None), shape_of_node(index)[0]
        if not gives_tensor(values) or len({table, index, values}) < 3:
            return None
        if fake(values).dim() != fake(table).dim() or not self._has_rows(values, own, count):
            return None
        adds = name_of_node(node) in ("aten::index_add", "aten::scatter_add") or bool(node_argument(node, "accumulate"))
        if rows == WHOLE:
            is_sum = adds and constant_of(table) == 0 and place.dim == 0 and fake(index).dim() <= fake(table).dim()
            return Split({table: WHOLE, index: place, values: own}, [TERM]) if is_sum else None
        if not adds and ((own.order is None and rows.order is None) or not self._has_rows(table, rows, count)):
            return None
        if counts_up(values) and _is_sorts_own(index, own.order):  # the inverse permutation
            positions = Positions(own, count)
            operands = {table: rows, index: place, values: own._replace(meaning=positions)}
            return None if adds else Split(operands, [rows._replace(meaning=positions)])
        return Split({table: rows, index: place, values: own}, [rows])

    def split_grouped(self, node: fx.Node, rows: Place) -> Split | None:
        """A grouped product, or its derivative, by the rows that its groups divide."""
        operands = node.all_input_nodes
        if not all(map(gives_tensor, operands)) or rows.part is not Part.TILE or rows.meaning is not None:
            return None
        ends = [one for one in operands if is_discrete(fake(one))]
        matrices, stacks = ([one for one in operands if one not in ends and fake(one).dim() == n] for n in (2, 3))
        is_plain = len(operands) == len(matrices) + len(stacks) + 1 and len({fake(one).dtype for one in operands}) == 2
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
        # Tiles with exchanges take turns along the tokens, and so would cut every group that is given by its ends.
        if rows.order is None and shape_of_node(matrices[-1])[0] == self._unit and not self._with_exchanges:
            places[ends[0]] = Place(Part.ENDS)
        elif self._are_ends(ends, rows.order):
            places[ends[0]] = COUNTS
        else:
            return None
        return Split(places, [rows._replace(dim=0) if result.dim() == 2 else TERM for result in tensors(node)])

    def _are_ends(self, ends: Sequence[fx.Node], order: Hashable) -> bool:
        numbers = self._counts.of(ends)
        return numbers is not None and isinstance(order, fx.Node) and self._counts.are_ends(numbers, order)


def _divided(source: fx.Node, divisor: object, place: Place, unit: Any) -> Split | None:
    """A route's position, divided by the routes of each token, is that token's position."""
    if not isinstance(place.meaning, Positions) or not isinstance(divisor, int) or divisor < 1:
        return None
    rows, count = place.meaning
    if rows.order is not None or not quotient(count, rows.outer * unit * divisor):
        return None
    return Split({source: place}, [place._replace(meaning=Positions(rows, quotient(count, divisor)))])


def _sorted(node: fx.Node, source: fx.Node, place: Place) -> Split | None:
    (count,) = shape_of_node(source)
    if place.meaning is None:
        return Split({source: place}, [_in_order(node), _in_order(node, Positions(place, count))])
    if isinstance(place.meaning, Positions) and _is_sorts_own(source, place.order):  # its indices are the inverse
        rows = place.meaning.rows
        inverse = rows._replace(meaning=Positions(_in_order(place.order), count))
        return Split({source: place}, [rows._replace(meaning=place.meaning), inverse])
    return None


def _is_sorts_own(indices: fx.Node, order: Hashable) -> bool:
    """Whether some positions are the very permutation that a sort gave."""
    return isinstance(order, fx.Node) and without_casts(indices).args == (order, 1)


def _is_running_sum(ends: fx.Node) -> bool:
    """A custom product might take each group's count instead."""
    while name_of_node(ends := view_chain(ends)[-1]) in CASTS:
        ends = ends.all_input_nodes[0]
    return name_of_node(ends) == "aten::cumsum"
