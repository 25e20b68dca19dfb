"""The kinds of operator that move data between ranks."""

from __future__ import annotations

import enum

from recut.integrations import REVERSED_TRANSPORT_OPS


class TransportKind(enum.Enum):
    """How an operator moves data between ranks."""

    COLLECTIVE = "collective"  # one of PyTorch's, whose results come in a fixed order
    DISPATCH = "dispatch"  # opaque: it delivers rows, perhaps in another order each time
    COMBINE = "combine"  # opaque: it puts rows back in token order


def transport_direction(name: str) -> TransportKind:
    """Which way an opaque transport's operator, method or function goes. docs/distributed.md states the rule."""
    says_combine = "combine" in name
    return TransportKind.DISPATCH if says_combine == (name in REVERSED_TRANSPORT_OPS) else TransportKind.COMBINE
