"""bitsandbytes. A 4-bit weight's `QuantState` is part of that weight, so a snapshot copies none of its scales."""

from __future__ import annotations

from recut.integrations.base import Integration


class Bitsandbytes(Integration):
    traceable_packages = ("bitsandbytes",)
    service_modules = ("bitsandbytes.functional",)
