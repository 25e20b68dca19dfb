"""Finds the symbols that stand for batch and sequence length: dimensions 0 and 1 of a graph's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from recut.ir.graph import Graph, Owner

AXES = {"batch": 0, "seq": 1}


def axis_symbols(graph: Graph) -> dict[str, list[str]]:
    """Each input may have its own symbol for one length, and a mask has the sequence's in several places."""
    traced = {symbol.name: symbol.size for symbol in graph.symbols if isinstance(symbol.size, int)}
    shapes = [value.shape for value in graph.values if value.owner is Owner.INPUT]
    shapes.sort(key=lambda shape: len(shape) < 2)  # a vector's only dimension could be either
    leading = {axis: [str(s[at]) for s in shapes if len(s) > at and s[at] in traced] for axis, at in AXES.items()}
    if not any(len(shape) > 1 and shape[0] in traced for shape in shapes) and leading["seq"]:
        leading["batch"] = []
    lengths = {axis: traced[names[0]] for axis, names in leading.items() if names}
    anywhere = [str(size) for shape in shapes for size in shape if size in traced]
    apart = len(set(lengths.values())) == len(lengths)  # then lengths tell the axes apart, wherever they stand
    return {
        axis: [name for name in (anywhere if apart else names) if traced[name] == lengths.get(axis)]
        for axis, names in leading.items()
    }


def at_largest(graph: Graph, sizes: Mapping[str, int], largest: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Some values of symbols, with the batch and the sequence length raised to the largest that will come."""
    raised, traced = dict(sizes), {symbol.name: symbol.size for symbol in graph.symbols}
    for axis, length in largest:
        for name in axis_symbols(graph)[axis]:
            raised[name] = max(length, raised.get(name, int(traced[name])))
    return raised
