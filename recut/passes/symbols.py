"""Writes PyTorch's symbolic sizes as text, and estimates those that depend on data.

Routed sizes follow from the rows sent: a rank's send counts add up to its rows, and it receives `imbalance` times
as many. A size with no such relation takes its declared upper bound, or failing that the longest dimension so far.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import node_argument, size_hint, symbols_in, sympy_expression, traced_value, upper_bound
from recut.ir.graph import Symbol
from recut.ir.sizes import Size, evaluate
from recut.passes.nodes import name_of_node, tensors

_INFIX = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "IntTrueDiv": "/", "Mod": "%", "PythonMod": "%"}
_CALLS = {"Max": "max", "Min": "min", "CeilToInt": "ceil", "FloorToInt": "floor", "TruncToInt": "floor"}


def size_of(number: Any) -> Size:
    """A dimension or count as the planner's graph holds it."""
    if isinstance(number, int):
        return number
    expression = sympy_expression(number)
    try:
        return expression if isinstance(expression, int) else _text(expression)
    except LookupError:  # a function outside the grammar of sizes: take its value, or the largest of its symbols
        return size_hint(number) or f"max(0,{','.join(map(str, symbols_in(number)))})"


def expression_text(expression: sympy.Basic) -> str:
    """An expression as text that keeps all its symbols, even if it is outside the grammar of sizes."""
    try:
        return _text(expression)
    except LookupError:
        return str(expression)


@functools.lru_cache(maxsize=1 << 12)
def _text(expression: sympy.Expr) -> str:
    if expression.is_Symbol:
        return str(expression)
    if expression.is_Rational or expression.is_Float:
        return f"({sympy.Rational(expression)})"
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return "*".join([_text(expression.base)] * int(expression.exp))
    kind, parts = type(expression).__name__, [_text(part) for part in expression.args]
    if kind in ("ToFloat", "Identity"):
        return parts[0]
    return f"{_CALLS[kind]}({','.join(parts)})" if kind in _CALLS else f"({_INFIX[kind].join(parts)})"


def estimate_symbols(nodes: Sequence[fx.Node], label_of: Callable[[fx.Node], Hashable]) -> tuple[Symbol, ...]:
    """Every symbol of a graph, each after those that its estimate uses. Nodes with one label have the same sizes."""
    estimates, numbers, labels = _Estimates(), [], set()
    for node in nodes:
        value, name = node.meta.get(FAKE_VALUE), name_of_node(node)
        if isinstance(value, torch.SymInt):
            numbers.append(value)
        if node.op == "placeholder":
            estimates.take_inputs(value)
        elif name.endswith("::all_to_all_single") and (sent := node_argument(node, "input_split_sizes")):
            rows = tensors(node.args[0])[0].shape[0]
            estimates.share(rows, sent)
            estimates.share(rows, node_argument(node, "output_split_sizes"), received=True)
        elif name == "aten::split_with_sizes":
            rows = tensors(node.args[0])[0].shape[node_argument(node, "dim")]
            estimates.share(rows, node_argument(node, "split_sizes"))
        if (label := label_of(node)) not in labels:
            labels.add(label)
            for tensor in tensors(node):
                estimates.cover(tensor.shape)
    estimates.cover(numbers)
    return tuple(estimates.symbols.values())


class _Estimates:
    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self._bound: dict[str, int] = {}
        self._covered: set[Size] = set()
        self._longest: tuple[int, Size] = (1, 1)

    def _add(self, symbol: Symbol) -> None:
        self.symbols[symbol.name] = symbol
        self._bound[symbol.name] = evaluate(symbol.size, self._bound)

    def take_inputs(self, value: Any) -> None:
        for symbol in symbols_in(value):
            if (known := traced_value(symbol)) is not None and symbol.name not in self.symbols:
                self._add(Symbol(symbol.name, known))

    def share(self, rows: Any, splits: Sequence[Any], received: bool = False) -> None:
        """Divides `rows` evenly among the splits that are still unknown."""
        self.cover([rows])
        for split in splits:
            symbols = symbols_in(split.meta[FAKE_VALUE]) if isinstance(split, fx.Node) else []
            for symbol in symbols:
                if symbol.name not in self.symbols:
                    self._add(Symbol(symbol.name, f"{size_of(rows)}/{len(splits) * len(symbols)}", received))

    def cover(self, shape: Sequence[Any]) -> None:
        """Gives an estimate to whatever is still unknown in a shape."""
        for number in shape:
            if (size := size_of(number)) not in self._covered:
                self._covered.add(size)
                self.take_inputs(number)
                for symbol in symbols_in(number):
                    if symbol.name not in self.symbols:
                        bound = upper_bound(symbol)
                        self._add(Symbol(symbol.name, bound if bound and bound < 1 << 31 else self._longest[1]))
                self._longest = max(self._longest, (evaluate(size, self._bound), size), key=lambda pair: pair[0])
