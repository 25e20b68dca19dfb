"""Every tensor that forward computes, with what the plan does with it and why; and every tensor at the peak."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from recut.dumps.dump import Dump
from recut.dumps.load import DumpError
from recut.ir.graph import Graph, Owner, Work
from recut.ir.sizes import evaluate
from recut.offline.timeline import Timeline
from recut.partitioner.analysis.blocks import enclosing, find_blocks

Decision = Literal["saved", "replayed", "freed"]

_RANGES = re.compile(r"\{(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\}")  # as in blocks.{1-3,5}.ffn
_KINDS = {
    "saved": "saved tensors",
    "replayed": "recomputed tensors",
    "gradient": "weight gradients",
    "output": "outputs",
    "working": "temporaries",
}


@dataclass(frozen=True, slots=True)
class TensorRow:
    """One tensor. It is `freed` if backward neither reads it nor derives anything from it."""

    name: str
    op: str
    module: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    decision: Decision
    replays: int
    reason: str
    source: str

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class HeldTensor:
    """A tensor at the peak, in the model's terms."""

    name: str
    kind: str  # such as "logits" or "weight gradients"
    module: str  # within a block, the child of the block that made it
    module_class: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    source: str


def tensor_rows(dump: Dump) -> dict[int, TensorRow]:
    """The rows by value, in the graph's order. A tensor that is saved, and replayed later on, counts as saved."""
    graph, plan = dump.planned_graph, dump.plan
    symbols = dict(plan.sizes)
    sizes = {size for value in graph.values for size in (value.bytes, *value.shape)}
    known = {size: evaluate(size, symbols) for size in sizes}
    saves, outputs, producers = set(plan.schedule.saves), set(graph.outputs), graph.producers()
    replays = Counter(plan.schedule.steps)
    why_saved, why_replayed = ({t.name: t.reason for t in tensors} for tensors in (plan.saved, plan.replayed))
    stored = {it.name: (it.save_method, it.bytes) for it in plan.saved if it.save_method}
    rows = {}
    for index, value in enumerate(graph.values):
        op = graph.ops[producers[index]] if producers[index] >= 0 else None
        if not value.bytes or (op.backward if op else index not in saves):
            continue
        decision: Decision
        if index in saves:
            decision, reason = "saved", why_saved.get(value.name, "")
        elif replays[producers[index]]:
            decision, reason = "replayed", why_replayed.get(value.name, "")
        else:
            decision, reason = "freed", "the model returns it" if index in outputs else "backward does not need it"
        target, module, source = (op.target, graph.path(op), op.source) if op else ("input", "", "")
        shape = tuple([known[size] for size in value.shape])
        count = replays[producers[index]]
        dtype, size = stored.get(value.name, (value.dtype, known[value.bytes]))
        rows[index] = TensorRow(value.name, target, module, dtype, shape, size, decision, count, reason, source)
    return rows


def find(dump: Dump, query: str) -> list[TensorRow]:
    """The tensor of that name, or all that a module computes. A module is a path, its tail, or a glob."""
    rows = list(tensor_rows(dump).values())
    if named := [row for row in rows if row.name == query]:
        return named
    paths = dict.fromkeys(row.module for row in rows)
    modules = {path for path in paths if _names_module(query, path)}
    if found := [row for row in rows if row.module in modules or fnmatch.fnmatchcase(row.name, query)]:
        return found
    names = dict.fromkeys([*(call.path for call in dump.graph.calls), *(row.name for row in rows)])
    if query in names or any(value.name == query for value in dump.planned_graph.values):
        raise DumpError(f"{query!r} allocates nothing in forward, so there is nothing of it to save or replay.")
    nearest = difflib.get_close_matches(query, names, n=1, cutoff=0.4)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else "`recut inspect` with no name lists the modules."
    raise DumpError(f"no tensor or module is named {query!r}. {advice}")


def _names_module(query: str, path: str) -> bool:
    """Whether a query names a module or one that holds it. It may fold numbered blocks, as the summaries do."""
    if not (folded := _RANGES.search(query)):
        return f".{query}." in f".{path}." or fnmatch.fnmatchcase(f".{path}.", f"*.{query}.*")
    runs = [[int(end) for end in run.split("-")] for run in folded[1].split(",")]
    keys = [key for key in re.findall(r"\d{1,9}", path) if any(run[0] <= int(key) <= run[-1] for run in runs)]
    return any(_names_module(query[: folded.start()] + key + query[folded.end() :], path) for key in keys)


def held_tensors(dump: Dump, timeline: Timeline) -> list[HeldTensor]:
    """The tensors that have storage of their own at the peak, largest first."""
    graph, symbols = timeline.graph, dict(dump.plan.sizes)
    present = [index for index in timeline.at_peak if index not in timeline.overwritten]
    sizes = {size for index in present for size in (graph.values[index].bytes, *graph.values[index].shape)}
    known = {size: evaluate(size, symbols) for size in sizes}
    blocks = enclosing(graph.calls, find_blocks(graph.calls, dump.options.structure.blocks))
    parts, producers, origins = _block_parts(graph, blocks), graph.producers(), _outputs_of_tangents(graph, symbols)
    vocabulary = _vocabulary(dump.graph, blocks, symbols)
    held = []
    for index in present:
        value, maker = graph.values[index], producers[origins.get(index, index)]
        call, source = (graph.ops[maker].call, graph.ops[maker].source) if maker >= 0 else (-1, "")
        shape, role = tuple(known[size] for size in value.shape), timeline.at_peak[index]
        is_tangent = value.owner is Owner.TANGENT
        kind = "gradients of outputs" if is_tangent else _KINDS[role]
        if role != "gradient" and blocks[call] < 0 and len(shape) > 1 and shape[-1] == vocabulary:
            is_gradient = is_tangent or (maker >= 0 and graph.ops[maker].backward)
            kind = "gradients of the logits" if is_gradient else "logits"
        path, name = (graph.calls[parts[call]].path, graph.calls[parts[call]].kind) if call >= 0 else ("", "")
        size = known[value.bytes]
        held.append(HeldTensor(value.name, kind, path, name.rpartition(".")[2], value.dtype, shape, size, source))
    return sorted(held, key=lambda tensor: -tensor.bytes)


def _block_parts(graph: Graph, blocks: Sequence[int]) -> list[int]:
    """For each module call, the child of a block that it lies in, such as the attention; or else the call itself."""
    parts: list[int] = []
    for index, call in enumerate(graph.calls):
        parts.append(index if blocks[index] in (-1, index, call.parent) else parts[call.parent])
    return parts


def _outputs_of_tangents(graph: Graph, symbols: Mapping[str, int]) -> dict[int, int]:
    """The output whose gradient each tangent is. The graph does not pair them, but they have one order and one size."""
    waiting = [(value, evaluate(graph.values[value].bytes, symbols)) for value in graph.outputs]
    paired = {}
    for index, value in enumerate(graph.values):
        if value.owner is Owner.TANGENT:
            size = evaluate(value.bytes, symbols)
            if (at := next((at for at, (_, own) in enumerate(waiting) if own == size), None)) is not None:
                paired[index] = waiting.pop(at)[0]
    return paired


def _vocabulary(graph: Graph, blocks: Sequence[int], symbols: Mapping[str, int]) -> int | None:
    """The width of a language model's logits: a matmul outside the blocks has a column for each row of an embedding."""
    forward = [op for op in graph.ops if not op.backward and op.inputs and op.outputs]
    tables = [graph.values[op.inputs[0]].shape for op in forward if op.target == "aten::embedding"]
    rows = {evaluate(shape[0], symbols) for shape in tables if len(shape) == 2 and shape[0] != shape[1]}
    results = [graph.values[op.outputs[0]].shape for op in forward if op.work is Work.MATMUL and blocks[op.call] < 0]
    return max(rows.intersection(evaluate(shape[-1], symbols) for shape in results if shape), default=None)
