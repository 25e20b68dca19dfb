"""What a model has shown of the logits that it returns: whether its caller reads them before backward."""

from __future__ import annotations

from collections.abc import Callable


class ReturnedLogits:
    """Logits whose loss ran in tiles stay unmade after the call, since most trainers never read them.

    Once a caller has read them before backward, they are made within each call, where a budget counts them.
    `on_read` is told of that, with their bytes.
    """

    def __init__(self, on_read: Callable[[int], None] | None) -> None:
        self.are_read, self._on_read = False, on_read
        self.sharded_in_vain: set[str] = set()  # heads in FSDP units that were deferred, and then had to be made whole

    def note_read(self, count_bytes: int) -> None:
        if not self.are_read:
            self.are_read = True
            if self._on_read is not None:
                self._on_read(count_bytes)
