"""Sizes that depend on batch, sequence length and routed rows.

A symbolic size is text, such as "512*(u0+u1)". It is parsed as data and never run.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

Size = int | str

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: Fraction,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"max": max, "min": min, "ceil": math.ceil, "floor": math.floor}


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """The size at the given symbol values, rounded up."""
    return size if isinstance(size, int) else math.ceil(_value(_parse(size), symbols))


def product(*sizes: Size) -> Size:
    """The product, as a number where every factor is one."""
    constant = math.prod(size for size in sizes if isinstance(size, int))
    symbolic = [f"({size})" for size in sizes if isinstance(size, str)]
    return "*".join([str(constant), *symbolic]) if symbolic and constant else constant


@functools.lru_cache(maxsize=1 << 16)
def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text[:80]!r} is not a size expression") from None


def _value(node: ast.expr, symbols: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name) if name in symbols:
            return symbols[name]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, symbols), _value(right, symbols))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, symbols)
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(argument, symbols) for argument in arguments))
    raise ValueError(f"{ast.unparse(node)[:80]!r} is not allowed in a size: use known symbols and arithmetic")
