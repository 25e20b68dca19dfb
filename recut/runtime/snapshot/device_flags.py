"""Reads a boolean from the device only in a region's first step, and remembers it for later steps.

A read waits for the device, and cannot be captured in a CUDA graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from recut.compat.modes import without_dispatch_modes
from recut.compat.tensors import fail_if, is_capturing


@dataclass(slots=True)
class _Finding:
    """The remembered answer to one question."""

    asker: object  # the call that asked first. It may ask again, of another tensor that is like the first.
    is_true: bool = False


_FINDINGS: weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, _Finding]] = weakref.WeakKeyDictionary()


class DeviceFlags(NamedTuple):
    """The answers that one call of a region may use."""

    owner: UntypedStorage  # that of one of the region's weights, which tells models apart and lives as long as they do
    asker: object  # stands for the call

    def read_once(self, question: Hashable, test: Callable[[], Tensor], failure: str | None) -> bool:
        """Whether `test`, which gives a boolean on a device, has ever been true. The host reads it for the first asker.

        For a later one, a kernel fails with the message `failure` if it has become true. With none, it is not tested.
        """
        finding = _FINDINGS.setdefault(self.owner, {}).setdefault(question, _Finding(self.asker))
        may_read = finding.asker is self.asker and not is_capturing(self.owner.device)
        if finding.is_true or not (may_read or failure):
            return finding.is_true
        with without_dispatch_modes():
            if may_read:
                finding.is_true = bool(test())
            elif failure:
                try:
                    fail_if(test(), failure)
                except AssertionError:  # a CPU kernel fails at once, and the process can go on
                    finding.is_true = True
        return finding.is_true
