"""Forward's tensors as a graph to draw: whole for DOT, and block by block, laid out in layers, for the page."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recut.dumps.dump import Dump
from recut.offline.summary import fold
from recut.offline.tensors import TensorRow
from recut.partitioner.analysis.blocks import enclosing, find_blocks

NODE_WIDTH, NODE_HEIGHT = 156, 34
COLOURS = {"saved": "#bcd7f7", "replayed": "#fdd9a8", "freed": "#eceef1"}  # told apart with any colour vision

_MAX_BLOCKS, _MAX_NODES = 12, 400
_LAYER_HEIGHT, _GAP = 46, 12
_SWEEPS = 4

_Slot = tuple[int, int]  # a value, and a layer: its own, or a later one that its edges pass through


@dataclass(frozen=True)
class Drawing:
    """One or more equal blocks, with their inputs. Points are centres; an edge has one in each layer it crosses."""

    title: str
    width: float
    height: float
    nodes: list[tuple[TensorRow, float, float]]
    edges: list[list[tuple[float, float]]]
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
        drawn.append(_draw(title or "outside the blocks", group[0][1], rows, reads))
    return drawn, len(groups) - len(drawn)


def _draw(title: str, values: Sequence[int], rows: Mapping[int, TensorRow], reads: Mapping[int, list[int]]) -> Drawing:
    shown = values[:_MAX_NODES]
    pairs = [(read, value) for value in shown for read in reads[value]][: 2 * _MAX_NODES]
    layer = _layers(list(dict.fromkeys([*sorted({read for read, _ in pairs}.difference(shown)), *shown])), pairs)
    chains = [[*((a, at) for at in range(layer[a], layer[b])), (b, layer[b])] for a, b in pairs]
    widths = {slot: 0 for chain in chains for slot in chain} | dict.fromkeys(layer.items(), NODE_WIDTH)
    across = _spread(widths, {link for chain in chains for link in itertools.pairwise(chain)})
    left = min(across.values()) - NODE_WIDTH / 2 - _GAP
    at = {slot: (round(x - left, 1), (slot[1] + 0.5) * _LAYER_HEIGHT) for slot, x in across.items()}
    return Drawing(
        title=title,
        width=max(across.values()) - left + NODE_WIDTH / 2 + _GAP,
        height=(max(layer.values()) + 1) * _LAYER_HEIGHT,
        nodes=[(rows[value], *at[value, layer[value]]) for value in layer],
        edges=[[at[slot] for slot in chain] for chain in chains],
        left_out=len(values) - len(shown),
    )


def _layers(values: Sequence[int], pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Each value lies below all that it reads, and then as near to its first reader as it can."""
    layer = dict.fromkeys(values, 0)
    readers = defaultdict(list)
    for read, value in pairs:
        layer[value] = max(layer[value], layer[read] + 1)
        readers[read].append(value)
    for value in reversed(values):
        layer[value] = min((layer[reader] - 1 for reader in readers[value]), default=layer[value])
    return layer


def _spread(widths: Mapping[_Slot, int], links: set[tuple[_Slot, _Slot]]) -> dict[_Slot, float]:
    """Sweeps down and up, moving each slot towards its neighbours and then pushing overlapping ones apart."""
    layers, neighbours = defaultdict(list), defaultdict(list)
    for slot in sorted(widths):
        layers[slot[1]].append(slot)
    for upper, lower in sorted(links):
        neighbours[lower, True].append(upper)
        neighbours[upper, False].append(lower)
    across = dict.fromkeys(widths, 0.0)
    for down in (True, False) * _SWEEPS:
        for _, slots in sorted(layers.items(), reverse=not down):
            wanted = {s: statistics.fmean(across[n] for n in neighbours[s, down] or [s]) for s in slots}
            slots.sort(key=wanted.__getitem__)
            edge = 0.0
            for slot in slots:
                across[slot] = edge + widths[slot] / 2
                edge += widths[slot] + _GAP
            shift = statistics.fmean(wanted[slot] - across[slot] for slot in slots)
            across.update({slot: across[slot] + shift for slot in slots})
    return across
