"""Works out how a routed layer's offsets and split sizes follow from the counts of its routes.

Models reach them in many ways, but always by sums and views, which are linear. So each expert is given a large random
count, and the graph's own operators are run on those. Two numbers that then come out equal are equal for any routes.
"""

from __future__ import annotations

import itertools
import operator
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from recut.compat.modes import without_dispatch_modes
from recut.compat.nodes import node_argument
from recut.ops.schema import ALL_TO_ALL, WAIT, names
from recut.passes.drafts import fake, gives_tensor, shape_of_node
from recut.passes.nodes import name_of_node
from recut.passes.patterns import CASTS, IDENTITIES, RESHAPES, TRANSPOSES, constant_of, counts_up
from recut.passes.spans.places import is_whole_slice

SCATTERS = names("aten", "index_put _unsafe_index_put index_add index_copy scatter scatter_add")
ITEM = "aten::_local_scalar_dense"
_KEEPING_ELEMENTS = CASTS | IDENTITIES | RESHAPES | {WAIT}
_LINEAR = RESHAPES | TRANSPOSES | IDENTITIES | names("aten", "select slice sum cumsum")
_MAKING_TABLES = _LINEAR | CASTS | names("aten", "expand repeat remainder floor_divide div")
_COUNT_BITS = 40  # so a false match is all but impossible, and no sum overflows


class RouteCounts:
    """The values that counts take in that trial. *Keys* are the integers that a layer sorts by, such as its routes."""

    def __init__(self) -> None:
        self._values: dict[fx.Node, Tensor | None] = {}
        self._of_keys: dict[fx.Node, dict[int, Tensor]] = defaultdict(dict)  # by the number of groups
        self._random = random.Random(0)

    def of(self, nodes: Iterable[Any]) -> list[int] | None:
        """The elements of some tensors and numbers. None unless all of them are sums of counts."""
        with without_dispatch_modes():
            values = [self._value(node) if isinstance(node, fx.Node) else None for node in nodes]
            found = [value.flatten().tolist() for value in values if value is not None]
        return list(itertools.chain(*found)) if len(found) == len(values) else None

    def are_ends(self, ends: Iterable[int], sort: fx.Node | None = None) -> bool:
        """Whether each of some numbers is where one key ends in a sort's order, or with None in some sort's."""
        keys, ends = list(self._of_keys) if sort is None else [_keys_of(sort.all_input_nodes[0])], set(ends)
        with without_dispatch_modes():
            counts = (one for own in keys for one in (*self._of_keys[own].values(), self._of_repeated(own)))
            return any(one is not None and ends <= {0, *one.cumsum(0).tolist()} for one in counts)

    def _value(self, node: fx.Node) -> Tensor | None:
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def _compute(self, node: fx.Node) -> Tensor | None:
        name = name_of_node(node)
        if name == ITEM:
            return self._value(node.all_input_nodes[0])
        if not gives_tensor(node) or not _has_fixed_shape(node) or fake(node).itemsize < 4:
            return None
        if (keys := _counted_keys(node)) is not None:
            return self._counts(_keys_of(keys), len(fake(node)))
        if len(node.all_input_nodes) != 1 or not (name in _LINEAR or name in _KEEPING_ELEMENTS or name == ALL_TO_ALL):
            return None
        if (source := self._value(node.all_input_nodes[0])) is None or name in CASTS or name == WAIT:
            return source
        return self._draw(source.numel()).view(source.shape) if name == ALL_TO_ALL else _run(node, lambda _: source)

    def _draw(self, count: int) -> Tensor:
        return torch.tensor([self._random.getrandbits(_COUNT_BITS) for _ in range(count)], device="cpu")

    def _counts(self, keys: fx.Node, groups: int) -> Tensor:
        if groups not in self._of_keys[keys]:
            known = self._of_repeated(keys)
            self._of_keys[keys][groups] = known if known is not None and len(known) == groups else self._draw(groups)
        return self._of_keys[keys][groups]

    def _of_repeated(self, keys: fx.Node) -> Tensor | None:
        """The counts of keys that are a constant table, each entry of which is repeated as often as a count says."""
        is_lookup = name_of_node(keys) in ("aten::index", "aten::index_select") and len(keys.all_input_nodes) == 2
        repeated = without_casts(keys.all_input_nodes[1]) if is_lookup else keys
        if name_of_node(repeated) != "aten::repeat_interleave":
            return None
        if (repeats := self._value(repeated.all_input_nodes[0])) is None:
            return None
        table = _table(keys.all_input_nodes[0]) if is_lookup else torch.arange(len(repeats), device="cpu")
        if table is None or table.shape != repeats.shape or table.is_floating_point() or table.min() < 0:
            return None
        return repeats.new_zeros(int(table.max()) + 1).index_add(0, table, repeats)


def _has_fixed_shape(node: fx.Node) -> bool:
    return all(isinstance(size, int) for size in shape_of_node(node))


def _run(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Tensor:
    """A call on the host, and in 64 bits."""
    kwargs = {key: value for key, value in node.kwargs.items() if key not in ("dtype", "device")}
    return node.target(*fx.map_arg(node.args, value_of), **kwargs)  # type: ignore[operator, no-any-return]


def _table(node: fx.Node) -> Tensor | None:
    """The value of a tensor that is made from a range alone."""
    if not gives_tensor(node) or not _has_fixed_shape(node) or fake(node).is_floating_point():
        return None
    if counts_up(node):
        return torch.arange(len(fake(node)), device="cpu")
    is_known = name_of_node(node) in _MAKING_TABLES and len(node.all_input_nodes) == 1 and fake(node).itemsize >= 4
    source = _table(node.all_input_nodes[0]) if is_known else None
    return source if source is None or name_of_node(node) in CASTS else _run(node, lambda _: source)


def _counted_keys(node: fx.Node) -> fx.Node | None:
    """The keys whose counts a vector holds, if it does."""
    name, operands = name_of_node(node), list(filter(gives_tensor, node.all_input_nodes))
    if fake(node).dim() != 1:
        return None
    if name == "aten::histc":
        bins, least, most = (node_argument(node, key) for key in ("bins", "min", "max"))
        return operands[0] if least == 0 and most == bins - 1 and most > 0 else None
    if name in SCATTERS and len(operands) == 3:
        return operands[1] if constant_of(operands[2]) == 1 and node_argument(node, "alpha") in (1, None) else None
    if name != "aten::sum" or name_of_node(marks := without_casts(operands[0])) != "aten::eq":
        return None
    numbers = [one for one in marks.all_input_nodes if counts_up(one) and shape_of_node(one) == shape_of_node(node)]
    others = [one for one in marks.all_input_nodes if one not in numbers and shape_of_node(one)[-1:] == (1,)]
    is_by_column = shape_of_node(operands[0])[-1:] == shape_of_node(node) and node_argument(node, "dim")
    reduced = {dim % fake(operands[0]).dim() for dim in node_argument(node, "dim") or ()}
    return others[0] if numbers and others and is_by_column and fake(operands[0]).dim() - 1 not in reduced else None


def without_casts(node: fx.Node) -> fx.Node:
    """The earliest tensor that has the same elements in the same order."""
    while name_of_node(node) in _KEEPING_ELEMENTS or is_whole_slice(node):
        node = node.all_input_nodes[0]
    return node


def _keys_of(node: fx.Node) -> fx.Node:
    """The earliest tensor that has the same elements, in whatever order."""
    node = without_casts(node)
    is_first = node.target is operator.getitem and node.args[1] == 0
    maker = node.all_input_nodes[0] if is_first else node
    return _keys_of(maker.all_input_nodes[0]) if is_first and name_of_node(maker) == "aten::sort" else node
