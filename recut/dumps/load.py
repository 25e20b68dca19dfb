"""Opens dump files and folders. Whatever is wrong with one becomes a line that names the file and the cause."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from recut.dumps.dump import Dump
from recut.dumps.format import FORMAT, NEWEST_VERSION, decode_dump
from recut.dumps.validate import validate

MAX_FILE_BYTES = 1 << 29  # a graph of 100,000 ops takes about 45 MiB
MAX_NODES = 1_000_000

_WRITE_ONE = "Write one with the dump= option or `recut trace`."


class DumpError(ValueError):
    """A file is no dump that this release can read, or a dump cannot answer what was asked."""


@dataclass(frozen=True)
class DumpListing:
    """What a folder's listing shows of a dump."""

    path: Path
    rank: int
    peak_bytes: int
    fits: bool


class _FormatKeys(msgspec.Struct):
    """The two keys that every version has."""

    format: object = None
    version: object = None


class _Node(msgspec.Struct, gc=False):
    """Anything that is only counted."""


class _Nodes(msgspec.Struct):
    ops: list[_Node]
    values: list[_Node]
    calls: list[_Node] = []
    symbols: list[_Node] = []
    alternatives: list[_Node] = []


class _Peak(msgspec.Struct):
    peak_bytes: int


class _ListingKeys(msgspec.Struct):
    """What can be read of a dump without building it."""

    graph: _Nodes
    plan: _Peak
    rank: int = 0
    error: str | None = None


def load(path: Path) -> Dump:
    """The dump in a file."""
    text = _read(path)
    if _outline(path, text) is None:
        raise _foreign(path)
    with _refusing(path):
        validate(dump := decode_dump(text))
    return dump


def survey(path: Path) -> list[DumpListing]:
    """The dumps in a folder, or the one in a file, by rank and then by falling peak. Other JSON is passed over."""
    files = [path]
    if os.path.isdir(path):
        files = sorted(file for file in path.glob("[!.]*.json") if os.path.isfile(file))
    entries = []
    for file in files:
        if outline := _outline(file, _read(file)):
            entries.append(DumpListing(file, outline.rank, outline.plan.peak_bytes, outline.error is None))
    if not entries:
        raise DumpError(f"{path} holds no dumps. {_WRITE_ONE}") if path.is_dir() else _foreign(path)
    return sorted(entries, key=lambda entry: (entry.rank, -entry.peak_bytes))


def worst(entries: list[DumpListing], rank: int | None = None) -> DumpListing:
    """The dump that stands for a folder or a rank: one whose budget failed if there is any, with the highest peak."""
    if not (candidates := [entry for entry in entries if rank in (None, entry.rank)]):
        ranks = ", ".join(map(str, dict.fromkeys(entry.rank for entry in entries)))
        place = entries[0].path.parent if len(entries) > 1 else entries[0].path
        raise DumpError(f"{place} has no dump of rank {rank}. Its ranks are: {ranks}.")
    return max(candidates, key=lambda entry: (not entry.fits, entry.peak_bytes))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe or a device states no size, so the read is bounded as well.
            if path.stat().st_size > MAX_FILE_BYTES or len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise DumpError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit for a dump.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise DumpError(f"cannot read {path}: {error.strerror}. Give a dump file, or a folder of them.") from None
    except UnicodeDecodeError:
        raise DumpError(f"{path} is not UTF-8 text, so it is no dump. If it was one, save it as UTF-8.") from None


def _outline(path: Path, text: str) -> _ListingKeys | None:
    """None for a file that does not claim to be a dump."""
    if not text or text.isspace():
        raise DumpError(f"{path} is empty. {_WRITE_ONE}")
    with _refusing(path):
        if not re.match(r"\s*\{", text) or (marker := msgspec.json.decode(text, type=_FormatKeys)).format != FORMAT:
            return None
        if type(marker.version) is not int or marker.version < 1:
            raise ValueError("its version is not a whole number from 1")
    if marker.version > NEWEST_VERSION:
        raise DumpError(
            f"{path} has format version {marker.version}; this recut reads up to {NEWEST_VERSION}. Upgrade recut."
        )
    with _refusing(path):
        outline = msgspec.json.decode(text, type=_ListingKeys)
    if max(map(len, msgspec.structs.astuple(outline.graph))) > MAX_NODES:
        raise DumpError(f"{path} has over {MAX_NODES:,} ops, values, module calls or symbols, the limit for a dump.")
    return outline


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError) as error:
        if type(error) is msgspec.DecodeError:  # and not its subclass, for JSON of the wrong types
            raise DumpError(f"{path} is not whole JSON: {error}. Copy or write it again.") from None
        raise DumpError(f"{path} is not a valid dump: {error}. Write it again.") from None
    except RecursionError:
        raise DumpError(f"{path} is nested too deeply to be a dump. {_WRITE_ONE}") from None


def _foreign(path: Path) -> DumpError:
    return DumpError(f'{path} is not a recut dump: it is no JSON object with "format": "{FORMAT}". {_WRITE_ONE}')
