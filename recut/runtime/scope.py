"""What this thread is running inside. Wrappers say so outright; nothing is guessed from autograd's state."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recut.runtime.install import Step
    from recut.runtime.tape import Pass


class _Scope(threading.local):
    step: Step | None = None  # the call of a model that `recut.apply` or the decorator set up
    region: Pass | None = None  # a wrapper's forward or replay
    rederiving: bool = False


current = _Scope()


@contextlib.contextmanager
def entered(**fields: Any) -> Iterator[None]:
    """Sets fields of `current` for a while."""
    before = {name: getattr(current, name) for name in fields}
    vars(current).update(fields)
    try:
        yield
    finally:
        vars(current).update(before)
