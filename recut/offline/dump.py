"""Writes a graph with its plan as JSON."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import msgspec

from recut.errors import BudgetError
from recut.options import Options
from recut.partitioner.graph import Graph
from recut.partitioner.plan import Plan


def write_dump(
    folder: str,
    graph: Graph,
    options: Options,
    plan: Plan | BudgetError,
    sizes: Mapping[str, int],
    transport: frozenset[int] | None,
    rank: int,
) -> Path:
    """Writes one file, atomically. `sizes` and `transport` are what `make_plan` was given."""
    path = Path(folder) / f"rank{rank}-{uuid.uuid4().hex[:8]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    request = {"sizes": dict(sizes), "transport": transport and sorted(transport), "budget": options.budget}
    draft = path.with_suffix(".tmp")
    draft.write_bytes(
        msgspec.json.encode({"graph": graph, "plan": plan if isinstance(plan, Plan) else None, **request})
    )
    os.replace(draft, path)
    return path
