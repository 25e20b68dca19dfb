"""Writes forward's tensors as a Graphviz graph, coloured by decision, with a cluster for each block."""

from __future__ import annotations

from recut.dumps.dump import Dump
from recut.offline.tensors import TensorRow, tensor_rows
from recut.offline.views.dataflow import COLOURS, by_block, sources
from recut.offline.views.text import printable, show_type
from recut.quantities import show_bytes

_MAX_LINE = 200  # Graphviz refuses a string of over 16 KiB
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def render(dump: Dump) -> str:
    """The DOT text. Nodes and clusters are named by number, so a dump's own text stands only in quoted labels."""
    rows = tensor_rows(dump)
    lines = ["digraph plan {", '  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=10];']
    for number, (path, values) in enumerate(by_block(dump, rows)):
        nodes = [_node(value, rows[value]) for value in values]
        cluster = [f"  subgraph cluster_{number} {{", f"    label={_quoted(path)};", *(f"  {n}" for n in nodes), "  }"]
        lines += cluster if path else nodes
    lines += [f"  v{read} -> v{value};" for value, reads in sources(dump, rows).items() for read in reads]
    return "\n".join([*lines, "}", ""])


def _node(value: int, row: TensorRow) -> str:
    label = _quoted(row.name, row.module or "(root)", f"{show_type(row)}, {show_bytes(row.bytes)}", row.decision)
    return f'  v{value} [label={label}, tooltip={_quoted(row.reason)}, fillcolor="{COLOURS[row.decision]}"];'


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(printable(line)[:_MAX_LINE].translate(_ESCAPES) for line in lines) + '"'
