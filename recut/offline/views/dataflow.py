"""Forward's tensors as a graph to draw: whole for DOT, and block by block for the page, which lays it out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recut.dumps.dump import Dump
from recut.offline.summary import fold
from recut.offline.tensors import TensorRow
from recut.partitioner.analysis.blocks import enclosing, find_blocks

COLOURS = {"saved": "#bcd7f7", "replayed": "#fdd9a8", "freed": "#eceef1"}  # told apart with any colour vision

_MAX_BLOCKS, _MAX_NODES = 12, 400


@dataclass(frozen=True)
class Drawing:
    """The graph of one or more equal blocks. Its nodes are positions among the dump's values."""

    title: str
    inputs: list[int]  # what it reads from outside
    nodes: list[int]
    edges: list[tuple[int, int]]
    left_out: int


def sources(dump: Dump, rows: Mapping[int, TensorRow]) -> dict[int, list[int]]:
    """For each row, the rows that it is computed from."""
    ops, producers = dump.planned_graph.ops, dump.planned_graph.producers()
    reads = {value: ops[producers[value]].inputs if producers[value] >= 0 else () for value in rows}
    return {value: [read for read in reads[value] if read in rows] for value in rows}


def by_block(dump: Dump, rows: Mapping[int, TensorRow]) -> list[tuple[str, list[int]]]:
    """Each block's path and rows. Those outside every block come under an empty path."""
    graph, producers = dump.planned_graph, dump.planned_graph.producers()
    owners = enclosing(graph.calls, find_blocks(graph.calls, dump.options.structure.blocks))
    members: dict[int, list[int]] = defaultdict(list)
    for value in rows:
        members[owners[graph.ops[producers[value]].call] if producers[value] >= 0 else -1].append(value)
    return [(graph.calls[call].path if call >= 0 else "", values) for call, values in members.items()]


def drawings(dump: Dump, rows: Mapping[int, TensorRow]) -> tuple[list[Drawing], int]:
    """A drawing of each distinct block, the most typical first, and how many more there would have been."""
    alike: dict[tuple[object, ...], list[tuple[str, list[int]]]] = defaultdict(list)
    for path, values in by_block(dump, rows):
        alike[tuple((rows[v].op, rows[v].bytes, rows[v].decision) for v in values)].append((path, values))
    groups = sorted(alike.values(), key=lambda group: (not group[0][0], -len(group) * len(group[0][1])))
    reads, drawn = sources(dump, rows), []
    for group in groups[:_MAX_BLOCKS]:
        title = ", ".join(path for path, _, _ in fold((path, None) for path, _ in group))
        drawn.append(_draw(title or "outside the blocks", group[0][1], reads))
    return drawn, len(groups) - len(drawn)


def _draw(title: str, values: Sequence[int], reads: Mapping[int, list[int]]) -> Drawing:
    shown = list(values[:_MAX_NODES])
    edges = list(dict.fromkeys((read, value) for value in shown for read in reads[value]))[: 2 * _MAX_NODES]
    inputs = sorted({read for read, _ in edges}.difference(shown))
    return Drawing(title, inputs, shown, edges, len(values) - len(shown))
