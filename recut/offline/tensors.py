"""Every tensor that forward computes, with what the plan does with it and why."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from recut.dumps.dump import Dump
from recut.dumps.load import DumpError
from recut.ir.sizes import evaluate

Decision = Literal["saved", "replayed", "freed"]

_RANGES = re.compile(r"\{(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\}")  # as in blocks.{1-3,5}.ffn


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


def tensor_rows(dump: Dump) -> dict[int, TensorRow]:
    """The rows by value, in the graph's order. A tensor that is saved, and replayed later on, counts as saved."""
    graph, plan = dump.planned_graph, dump.plan
    symbols = dict(plan.sizes)
    sizes = {size for value in graph.values for size in (value.bytes, *value.shape)}
    known = {size: evaluate(size, symbols) for size in sizes}
    saves, outputs, producers = set(plan.schedule.saves), set(graph.outputs), graph.producers()
    replays = Counter(plan.schedule.steps)
    why_saved, why_replayed = ({t.name: t.reason for t in tensors} for tensors in (plan.saved, plan.replayed))
    stored = {tensor.name: (tensor.save_method, tensor.bytes) for tensor in plan.saved if tensor.save_method}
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
