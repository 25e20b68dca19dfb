"""The dump: one graph with its options and plan, as versioned JSON. docs/dumps.md describes every key.

The format is these dataclasses and those that they hold. Old dumps must open whole, so a field may be added, with a
default, but never renamed, narrowed or removed. VERSION rises when an older reader would misread the new field.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from recut.errors import BudgetError, OptionError
from recut.options import Options
from recut.partitioner.graph import Graph
from recut.partitioner.hardware import Hardware, default_hardware
from recut.partitioner.plan import Plan

FORMAT = "recut-dump"
VERSION = 1

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True, kw_only=True)
class Dump:
    """All that `make_plan` was given, and its answer. With an `error`, `plan` is the one with the lowest peak.

    `wrappers` holds the kind and module path of each region that a wrapper replays around this graph.
    """

    format: str = FORMAT
    version: int = VERSION
    rank: int = 0
    error: str | None = None
    options: Options
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    transport: tuple[int, ...] | None = None
    wrappers: tuple[tuple[str, str], ...] = ()
    plan: Plan = dataclasses.field(repr=False)
    graph: Graph = dataclasses.field(repr=False)

    @property
    def hardware(self) -> Hardware:
        return self.options.hardware or default_hardware(self.graph.device)


def make_dump(
    graph: Graph,
    options: Options,
    sizes: Mapping[str, int] | None = None,
    transport: frozenset[int] | None = None,
    plan: Plan | BudgetError | None = None,
) -> Dump:
    """Plans a graph, unless `plan` already holds the answer."""
    from recut.partitioner.planner import make_plan  # SciPy takes longer to import than `recut inspect` takes to run

    if plan is None:
        try:
            plan = make_plan(graph, options, sizes, transport)
        except BudgetError as error:
            plan = error
    lowest = dataclasses.replace(options, budget="min")
    # The profile is spelled out, because a later release may price the same device differently.
    hardware = options.hardware or default_hardware(graph.device)
    # An Inductor setting may be any object. No plan depends on one, so its type's name will do.
    inductor = tuple((name, v if type(v) in _PLAIN else type(v).__name__) for name, v in options.inductor)
    return Dump(
        error=None if isinstance(plan, Plan) else str(plan),
        options=dataclasses.replace(options, dump=None, hardware=hardware, inductor=inductor),
        sizes=dict(sizes or {}),
        transport=None if transport is None else tuple(sorted(transport)),
        plan=plan if isinstance(plan, Plan) else make_plan(graph, lowest, sizes, transport),
        graph=graph,
    )


def write_dump(
    folder: str,
    graph: Graph,
    options: Options,
    plan: Plan | BudgetError,
    sizes: Mapping[str, int],
    transport: frozenset[int] | None,
    rank: int,
    wrappers: Sequence[tuple[str, str]] = (),
) -> Path:
    """What `dump=` does after a compile. `sizes` and `transport` are what `make_plan` was given."""
    dump = make_dump(graph, options, sizes, transport, plan)
    return save(dataclasses.replace(dump, rank=rank, wrappers=tuple(wrappers)), Path(folder))


def save(dump: Dump, folder: Path) -> Path:
    """Writes a dump into a folder. The name is a digest of the content, so only an equal dump replaces it."""
    content = msgspec.json.encode(dump) + b"\n"
    path = folder / f"rank{dump.rank}-{hashlib.sha256(content).hexdigest()[:12]}.json"
    write_file(path, content)
    return path


def write_file(path: Path, content: bytes) -> None:
    """Writes a whole file or none of it, whoever else is writing or reading there."""
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}. Choose another place.") from None
