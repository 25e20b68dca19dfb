"""Sizes that depend on batch, sequence length and routed rows.

A symbolic size is text, such as "512*(u0+u1)". It may come from a file, so it is parsed as data and never run, and
the limits here bound the work that any text can cause.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

Size = int | str

MAX_LENGTH = 1 << 15
MAX_DEPTH = 2_100  # a sum nests once for each term, and received rows have a term for each rank
_MAX_NUMBER = 1 << 128

_Instruction = int | str | tuple[Callable[..., Any], int]  # a number, a symbol, or a function and its argument count
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: Fraction,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_EXTREMES: dict[str, Callable[..., Any]] = {"max": lambda *some: max(some), "min": lambda *some: min(some)}
_ROUNDINGS: dict[str, Callable[..., Any]] = {"ceil": math.ceil, "floor": math.floor}
# Python's parser is shown no strings, comments or words glued to digits, about which it would warn.
_FOREIGN = re.compile(r"[^\w+\-*/%(), ]|\b\d+[^\W\d]", re.ASCII)
_GRAMMAR = "is not whole numbers and symbols joined by + - * / // % max min ceil floor"


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """The size at the given symbol values, rounded up, or a ValueError. An estimate below zero counts as zero."""
    if isinstance(size, int):
        return size
    stack: list[Any] = []
    try:
        for instruction in _parse(size):
            if isinstance(instruction, tuple):
                function, count = instruction
                result = function(*stack[-count:])
                if abs(result.numerator) >= _MAX_NUMBER or result.denominator >= _MAX_NUMBER:
                    raise _refusal(size, "is too large")
                stack[-count:] = (result,)
            else:
                stack.append(symbols[instruction] if isinstance(instruction, str) else instruction)
    except KeyError as error:
        raise _refusal(size, f"uses the unknown symbol {error.args[0][:40]!r}") from None
    except ZeroDivisionError:
        raise _refusal(size, "divides by zero") from None
    rounded: int = math.ceil(stack[0])
    return max(0, rounded)


@functools.lru_cache(maxsize=1 << 12)
def product(*sizes: Size) -> Size:
    """The product, as a number where every factor is one."""
    constant = math.prod(size for size in sizes if isinstance(size, int))
    symbolic = [f"({size})" for size in sizes if isinstance(size, str)]
    return "*".join([str(constant), *symbolic]) if symbolic and constant else constant


@functools.lru_cache(maxsize=1 << 12)
def total(*sizes: Size) -> Size:
    """The sum, as a number where every term is one."""
    constant = sum(size for size in sizes if isinstance(size, int))
    symbolic = [size for size in sizes if isinstance(size, str)]
    return "+".join([str(constant), *symbolic]) if symbolic else constant


@functools.lru_cache(maxsize=1 << 16)
def _parse(text: str) -> tuple[_Instruction, ...]:
    """The expression in postfix order."""
    if len(text) > MAX_LENGTH:
        raise _refusal(text, f"is over {MAX_LENGTH:,} characters, which is the limit")
    if _FOREIGN.search(text):
        raise _refusal(text, _GRAMMAR)
    too_deep = f"is nested past the limit of 200 parentheses or {MAX_DEPTH:,} operations"
    try:
        worklist = [(ast.parse(text, mode="eval").body, 0)]
    except SyntaxError as error:
        raise _refusal(text, too_deep if "nested" in error.msg else _GRAMMAR) from None
    except (RecursionError, MemoryError):  # how Python's parser reports a full stack
        raise _refusal(text, too_deep) from None
    program = []
    while worklist:
        node, depth = worklist.pop()
        if depth > MAX_DEPTH:
            raise _refusal(text, too_deep)
        instruction, operands = _translate(node, text)
        program.append(instruction)
        worklist += [(operand, depth + 1) for operand in operands]
    return tuple(reversed(program))


def _translate(node: ast.expr, text: str) -> tuple[_Instruction, list[ast.expr]]:
    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            if number >= _MAX_NUMBER:
                raise _refusal(text, "is too large")
            return number, []
        case ast.Name(id=name):
            return name, []
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return (_OPERATORS[type(op)], 2), [left, right]
        case ast.UnaryOp(ast.USub(), operand):
            return (operator.neg, 1), [operand]
        case ast.Call(ast.Name(id=name), [operand], []) if name in _ROUNDINGS:
            return (_ROUNDINGS[name], 1), [operand]
        case ast.Call(ast.Name(id=name), [_, *_] as operands, []) if name in _EXTREMES:
            return (_EXTREMES[name], len(operands)), operands
    raise _refusal(text, _GRAMMAR)


def _refusal(text: str, cause: str) -> ValueError:
    shown = text if len(text) <= 40 else f"{text[:40]}..."
    return ValueError(f"the size {shown!r} {cause}")
