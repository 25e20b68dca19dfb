"""TRL, whose trainers read more of a model's result than its loss."""

from __future__ import annotations

from recut.integrations.base import Integration


class Trl(Integration):
    reads_whole_results = ("trl",)
