"""Lightning, whose trainer calls a module's `training_step` and not its `forward`."""

from __future__ import annotations

from recut.integrations.base import Integration


class Lightning(Integration):
    step_methods = ("training_step",)
