"""recut's error types, and the wording that its messages share."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable
from typing import Any


class BudgetError(RuntimeError):
    """No plan fits the budget. `minimum_bytes` is the lowest budget that the same options accept."""

    plan: Any = None  # the plan that the message describes, if the planner raised it

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class GraphBreakError(RuntimeError):
    """A region or a budget spans several graphs, and the backend sees one at a time."""


class RankError(RuntimeError):
    """The ranks of a process group cannot run the same collectives in the same order."""


class ReplayError(RuntimeError):
    """A wrapper cannot replay what its forward computed, so backward stops instead of giving wrong gradients."""

    is_after_backward = False  # it was raised as backward ended, so every gradient has been written


class NotCaptured(Exception):
    """A call of a block cannot run as a graph, and none of it has run. The message says why, to follow "because".

    It never reaches a user. With `is_lasting`, another trace of such a block would most likely fail too.
    """

    def __init__(self, reason: str, is_lasting: bool = False) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


class PoolError(RuntimeError):
    """A buffer pool is exhausted, or a lease is misused."""


class BudgetWarning(UserWarning):
    """A step may exceed its budget, because it differs from what its plan assumed."""


class OptionError(ValueError):
    """An option is wrong, or does not apply to the model. Users catch it as a ValueError."""


def unknown(what: str, given: object, choices: Iterable[str]) -> OptionError:
    """The error for a name that is not among `choices`; it suggests the nearest."""
    valid = list(choices)
    nearest = difflib.get_close_matches(str(given), valid, n=1, cutoff=0)
    listed = ", ".join(valid if len(valid) <= 16 else [*valid[:8], "...", valid[-1]])
    advice = f" Did you mean {nearest[0]!r}? The choices are {listed}." if nearest else ""
    return OptionError(f"unknown {what} {given!r}.{advice}")


def warn_of_no_effect(cause: str) -> None:
    """Warns that a set-up does nothing."""
    advice = 'Call each block as a module, or name the modules that are called with policy="modules" or structure.'
    warnings.warn(f"recut has no effect here: {cause}. {advice}", stacklevel=3)


def still_lazy(name: str) -> OptionError:
    """The error for a parameter or a buffer of a lazy module that has never been called."""
    return OptionError(f"{name} is lazy, and has no shape yet. Call the model once before you set it up.")
