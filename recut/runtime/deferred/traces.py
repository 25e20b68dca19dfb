"""A cache of traces in which one entry serves many sizes, as with Dynamo's automatic dynamic shapes.

The first trace of some calls takes every size as it is. When a later call differs, the numbers that differ become
symbols, and the new trace serves every call that its guards accept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch.fx.node import map_aggregate

from recut.compat.deferring import Symbols
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import Operand

_Result = TypeVar("_Result")
_MOST_PATTERNS, _MOST_TRACES = 256, 64  # the latter for each pattern
# Takes the symbols, and a function that gives the arguments in terms of them. Gives a result, or why there is none.
Tracer = Callable[[Symbols, Callable[[], Any]], _Result | str]


class _CachedTrace(NamedTuple):
    result: Any
    numbers: Sequence[int]  # those that it was traced with
    positions: dict[str, int]  # of each symbol among them
    accepts: Callable[[Sequence[int]], bool]


def traced(key: Hashable, arguments: Any, tracer: Tracer[_Result]) -> tuple[_Result | str, dict[str, int]]:
    """What `tracer` gives for some nested arguments, and the value that each of its symbols has in them."""
    numbers: list[int] = []
    inputs: dict[Operand | RecordedCall, int] = {}

    def blanked(value: Any) -> Any:
        if _may_vary(value):
            numbers.append(abs(value))
            return "+" if value > 0 else "-"
        return f"#{inputs.setdefault(value, len(inputs))}" if isinstance(value, Operand | RecordedCall) else value

    traces = _traces_of(key, repr(map_aggregate(arguments, blanked)))
    if (trace := next((known for known in traces if known.accepts(numbers)), None)) is None:
        varying = min((_varying(known, numbers) for known in traces), key=len, default=())
        trace = _new_trace(arguments, tracer, numbers, varying)
        if varying and isinstance(trace.result, str):  # the symbols may be all that stood in the way
            static = _new_trace(arguments, tracer, numbers, ())
            trace = trace if isinstance(static.result, str) else static
        traces[:] = [*traces, trace][-_MOST_TRACES:]
    return trace.result, {name: numbers[at] for name, at in trace.positions.items()}


@functools.lru_cache(maxsize=_MOST_PATTERNS)
def _traces_of(key: Hashable, pattern: str) -> list[_CachedTrace]:
    """The traces of calls that differ only in their numbers, oldest first. The caller adds to the list."""
    return []


def _may_vary(value: Any) -> bool:
    """PyTorch makes no symbol of a zero or a one."""
    return type(value) is int and abs(value) > 1


def _varying(trace: _CachedTrace, numbers: Sequence[int]) -> set[int]:
    """The positions that need symbols, if one trace is to serve these numbers and those of another."""
    return {*trace.positions.values(), *(at for at, number in enumerate(numbers) if number != trace.numbers[at])}


def _new_trace(arguments: Any, tracer: Tracer[Any], numbers: Sequence[int], varying: Collection[int]) -> _CachedTrace:
    symbols = Symbols(numbers, varying)

    def symbolic_arguments() -> Any:
        sizes = iter(symbols.numbers)

        def filled(value: Any) -> Any:
            return value if not _may_vary(value) else next(sizes) if value > 0 else -next(sizes)

        return map_aggregate(arguments, filled)

    try:
        with symbols.tracing():
            result = tracer(symbols, symbolic_arguments)
    except Exception as error:
        if not varying:
            raise
        result = f"it cannot be traced with symbolic sizes: {error}"
    return _CachedTrace(result, numbers, symbols.positions, symbols.guard())
