"""Keeps each graph with its plan beside Inductor's cache, because a cache hit never calls the partitioner."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

import recut
from recut.compat.compilers import compiler_state, inductor_cache_folder
from recut.dumps.write import write_file
from recut.errors import OptionError
from recut.ir.graph import Graph
from recut.ir.plan import Plan
from recut.runtime.rereads import NO_REREADS, Rereads


@dataclass(frozen=True)
class CacheEntry:
    """What a compile decided. Inference has neither a graph nor a plan."""

    graph: Graph | None = None
    plan: Plan | None = None
    rereads: Rereads = NO_REREADS


def cache_key(*parts: object) -> str:
    """A key for these parts, under this very source code and PyTorch's present settings."""
    return hashlib.sha256(repr((_source_digest(), compiler_state(), parts)).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(recut.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load(key: str) -> CacheEntry | None:
    """The entry under a key. A damaged one counts as missing."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=CacheEntry) if (path := _path(key)) else None
    except (OSError, msgspec.MsgspecError):
        return None


def store(key: str, entry: CacheEntry) -> None:
    """Writes an entry atomically, since ranks share the folder. If it cannot be written, a later run plans again."""
    if path := _path(key):
        with contextlib.suppress(OptionError):
            write_file(path, msgspec.json.encode(entry))


def _path(key: str) -> Path | None:
    folder = inductor_cache_folder()
    return folder / "recut" / f"{key}.json" if folder else None
