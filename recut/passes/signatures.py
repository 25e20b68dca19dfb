"""Tells which nodes are alike, so that the operators and tensors of repeated blocks are read only once.

Each routed block has symbols of its own for the rows that it sends and receives. Calls that differ only in the names of
such symbols are alike too.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from recut.compat.aliases import OpOverload
from recut.compat.meta import CHECKPOINT_POLICY, FAKE_VALUE
from recut.compat.nodes import NUMBER_TYPES, UNBACKED_NAME, binds_sizes, sympy_expression, tensor_signature
from recut.passes.nodes import elements, name_of_node, result_nodes
from recut.passes.symbols import expression_text


class CallSignature(NamedTuple):
    """What alike calls share, and what they do not."""

    key: Hashable
    symbols: tuple[str, ...] = ()  # the data-dependent symbols that the key leaves unnamed, in order


class Signatures:
    """The signatures of one graph's nodes. A node's result must not change once it has been asked about."""

    def __init__(self) -> None:
        self._results: dict[fx.Node, str] = {}
        self._layouts: dict[Hashable, str] = {}
        self._operators: dict[object, int] = {}
        self._outlines: dict[Hashable, int] = {}
        self._of_text = functools.cache(_numbering_symbols)

    def of_result(self, node: fx.Node) -> str:
        """A label that nodes share if one operator gives them results of the same dtype, device, sizes and strides."""
        label = self._results.get(node)
        if label is None:
            key = _of_value(node.meta.get(FAKE_VALUE))
            if (layout := self._layouts.get(key)) is None:
                sizes: list[str] = []
                outline = self._outlines.setdefault(_without_symbols(key, sizes), len(self._outlines))
                layout = self._layouts[key] = f"%{outline}[{','.join(sizes)}]"
            op = self._operators.setdefault(node.target if node.op == "call_function" else None, len(self._operators))
            label = self._results[node] = f"{layout}@{op}"
        return label

    def of_layout(self, node: fx.Node) -> str:
        """The part of that label which leaves the operator out."""
        return self.of_result(node).partition("@")[0]

    def of_arguments(self, arguments: Any) -> CallSignature:
        """The signature of some nodes and constants. Constants count by their text, since 1, 1.0 and True are equal."""
        return self._of_text(repr(fx.map_arg(arguments, self.of_result)))

    def of_call(self, node: fx.Node) -> CallSignature:
        """Calls share a key if they have like arguments and results, and so the same cost and the same pin.

        A higher-order operator depends on its body as well, and a collective on its wait. Each call of one is unique.
        """
        if not isinstance(node.target, OpOverload) or name_of_node(node).startswith("_c10d") or binds_sizes(node):
            return CallSignature(node)
        key, symbols = self.of_arguments((node, *node.args, *node.kwargs.items()))
        is_single = isinstance(node.meta.get(FAKE_VALUE), torch.Tensor)
        unread = () if is_single else tuple(result is None for result in result_nodes(node))
        return CallSignature((key, len(node.all_input_nodes), unread, node.meta.get(CHECKPOINT_POLICY)), symbols)


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """A size, a constant or a tuple of them, with other names for its data-dependent symbols."""
    if isinstance(value, tuple):
        return tuple([renamed(part, names) for part in value])
    return UNBACKED_NAME.sub(lambda name: names.get(name[0], name[0]), value) if isinstance(value, str) else value


def _numbering_symbols(text: str) -> CallSignature:
    """The signature of some arguments' text, whose data-dependent symbols are numbered as they appear."""
    parts = UNBACKED_NAME.split(text)
    between, names = parts[::2], parts[1::2]
    symbols = tuple(dict.fromkeys(names))
    return CallSignature(("#".join(between), *map(symbols.index, names)), symbols)


def _without_symbols(key: Any, sizes: list[str]) -> Hashable:
    """A result's key with a blank for each symbolic size, whose text joins `sizes`."""
    if isinstance(key, tuple):
        return tuple([_without_symbols(part, sizes) for part in key])
    if not isinstance(key, sympy.Basic):
        return key  # type: ignore[no-any-return]
    sizes.append(expression_text(key))
    return ...


def _of_value(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return tensor_signature(value)
    if isinstance(value, NUMBER_TYPES):
        return type(value).__name__, sympy_expression(value)
    parts = elements(value)
    return id(value) if parts is None else tuple((key, _of_value(part)) for key, part in parts)
