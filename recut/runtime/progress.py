"""The lines that recut prints for a user, such as why a step is taking long."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator

from recut.distributed.agreement import own_rank

_PATIENCE_S = 10.0


def say(line: str) -> None:
    """Prints a line to standard error, on rank 0."""
    if own_rank() == 0:
        print(f"recut: {line}", file=sys.stderr)


@contextlib.contextmanager
def noting_if_slow(work: str) -> Iterator[None]:
    """On rank 0, prints a line to standard error every few seconds until the context ends."""
    done = threading.Event()

    def note() -> None:
        for count in itertools.count(1):
            if done.wait(_PATIENCE_S):
                return
            say(f"{work} ({count * _PATIENCE_S:.0f} s)")

    if own_rank() == 0:
        threading.Thread(target=note, daemon=True).start()
    try:
        yield
    finally:
        done.set()
