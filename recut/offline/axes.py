"""Reads and changes a dump's batch and sequence length."""

from __future__ import annotations

from recut.dumps.dump import Dump
from recut.dumps.load import DumpError
from recut.ir.axes import AXES, axis_symbols
from recut.ir.graph import Graph


def length(dump: Dump, axis: str) -> int | None:
    """The batch or sequence length of a dump's plan, if it is a symbol."""
    return next(map(dict(dump.plan.sizes).get, axis_symbols(dump.graph)[axis]), None)


def resize(graph: Graph, **lengths: int | None) -> dict[str, int]:
    """The values of the symbols for these lengths."""
    symbols = axis_symbols(graph)
    sizes: dict[str, int] = {}
    for axis, wanted in lengths.items():
        if wanted is None:
            continue
        if not symbols[axis]:
            raise DumpError(
                f"dimension {AXES[axis]} ({axis}) of this dump's inputs is a fixed number. Make a dump with "
                "`recut trace`, or compile with dynamic=True; a length of 1 is always fixed."
            )
        if set(symbols["batch"]) & set(symbols["seq"]):
            raise DumpError("this dump has one symbol for batch and seq, which were equal. Make it with unequal ones.")
        sizes |= dict.fromkeys(symbols[axis], wanted)
    return sizes
