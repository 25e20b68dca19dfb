"""The PyTorch releases on which the test suite has passed. docs/contributing.md says how to add one."""

from __future__ import annotations

import warnings

import torch

TESTED = ("2.11", "2.13", "2.14", "2.16")


def warn_if_untested(version: str) -> None:
    """recut leans on private names, whose meaning a release may change without any error."""
    if ".".join(version.split(".")[:2]) not in TESTED:
        warnings.warn(
            f"recut has not been tested on PyTorch {version}, only on {', '.join(TESTED)}. "
            "Check your model with recut.verify before a long run.",
            stacklevel=2,
        )


warn_if_untested(torch.__version__)
