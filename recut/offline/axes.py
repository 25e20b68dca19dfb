"""Finds the symbols that stand for batch and sequence length: dimensions 0 and 1 of a graph's inputs."""

from __future__ import annotations

from recut.dumps.dump import Dump
from recut.dumps.load import DumpError
from recut.ir.graph import Graph, Owner

_AXES = {"batch": 0, "seq": 1}


def length(dump: Dump, axis: str) -> int | None:
    """The batch or sequence length of a dump's plan, if it is a symbol."""
    return next(map(dict(dump.plan.sizes).get, _symbols(dump.graph)[axis]), None)


def resize(graph: Graph, **lengths: int | None) -> dict[str, int]:
    """The values of the symbols for these lengths."""
    symbols = _symbols(graph)
    sizes: dict[str, int] = {}
    for axis, wanted in lengths.items():
        if wanted is None:
            continue
        if not symbols[axis]:
            raise DumpError(
                f"dimension {_AXES[axis]} ({axis}) of this dump's inputs is a fixed number. Make a dump with "
                "`recut trace`, or compile with dynamic=True; a length of 1 is always fixed."
            )
        if set(symbols["batch"]) & set(symbols["seq"]):
            raise DumpError("this dump has one symbol for batch and seq, which were equal. Make it with unequal ones.")
        sizes |= dict.fromkeys(symbols[axis], wanted)
    return sizes


def _symbols(graph: Graph) -> dict[str, list[str]]:
    """Each input may have its own symbol for one length, and a mask has the sequence's in several places."""
    traced = {symbol.name: symbol.size for symbol in graph.symbols if isinstance(symbol.size, int)}
    shapes = [value.shape for value in graph.values if value.owner is Owner.INPUT]
    shapes.sort(key=lambda shape: len(shape) < 2)  # a vector's only dimension could be either
    leading = {axis: [str(s[at]) for s in shapes if len(s) > at and s[at] in traced] for axis, at in _AXES.items()}
    if not any(len(shape) > 1 and shape[0] in traced for shape in shapes) and leading["seq"]:
        leading["batch"] = []
    lengths = {axis: traced[names[0]] for axis, names in leading.items() if names}
    anywhere = [str(size) for shape in shapes for size in shape if size in traced]
    apart = len(set(lengths.values())) == len(lengths)  # then lengths tell the axes apart, wherever they stand
    return {
        axis: [name for name in (anywhere if apart else names) if traced[name] == lengths.get(axis)]
        for axis, names in leading.items()
    }
