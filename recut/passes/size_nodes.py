"""Computes sizes from the graph's symbols, so that no tensor has to exist only for its size to be read."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import symbol_bindings, sympy_expression

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def build_size(number: Any, of_symbol: Callable[[Any], fx.Node], call: Callable[..., fx.Node]) -> Any:
    """A number, or the node that `call` makes for a SymPy expression. KeyError if that has an unknown part."""
    if isinstance(number, int | sympy.Integer):
        return int(number)
    if number.is_Symbol:
        return of_symbol(number)
    if type(number).__name__ == "CeilToInt" and type(number.args[0]).__name__ == "IntTrueDiv":
        dividend, divisor = number.args[0].args
        combine, parts = _ARITHMETIC["FloorDiv"], [dividend + divisor - 1, divisor]
    elif number.is_Pow and number.exp.is_Integer and number.exp > 0:
        combine, parts = _ARITHMETIC["Mul"], [number.base] * int(number.exp)
    else:
        combine, parts = _ARITHMETIC[type(number).__name__], number.args
    return functools.reduce(functools.partial(call, combine), [build_size(part, of_symbol, call) for part in parts])


def take_sizes_from_symbols(graph: fx.Graph) -> None:
    """Edits the joint graph in place, wherever it reads the size of a tensor that it computes."""
    targets = torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int, torch.ops.aten.sym_numel.default
    readers = [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]
    bindings = symbol_bindings(graph) if readers else {}
    item = torch.ops.aten._local_scalar_dense.default
    inputs = {symbol: node for symbol, node in bindings.items() if node.op == "placeholder" or node.target is item}
    for node in readers:
        with graph.inserting_before(node), contextlib.suppress(KeyError):
            size = build_size(
                sympy_expression(node.meta[FAKE_VALUE]), inputs.__getitem__, functools.partial(_add, node)
            )
            if isinstance(size, fx.Node) and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(size)


def _add(beside: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    node = beside.graph.call_function(function, args)
    node.meta = beside.meta | {FAKE_VALUE: function(*fx.map_arg(args, lambda source: source.meta[FAKE_VALUE]))}
    return node
