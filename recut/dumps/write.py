"""Writes dump files."""

from __future__ import annotations

import hashlib
import os
import uuid
from pathlib import Path

from recut.dumps.dump import Dump
from recut.dumps.format import encode_dump
from recut.errors import OptionError


def save(dump: Dump, folder: Path) -> Path:
    """Writes a dump into a folder. The name is a digest of the content, so only an equal dump replaces it."""
    content = encode_dump(dump) + b"\n"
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
