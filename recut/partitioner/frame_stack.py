"""Keeps CPython from mapping and unmapping memory for every call in a hot loop.

From 3.11, frames lie in chunks of 16 KiB, and a chunk is unmapped as soon as its first frame returns. A loop that
happens to run at the end of a chunk pays two system calls and a page fault for each call that it makes. Under Dynamo's
deep stack, that can double the time that the passes and the planner take.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# A chunk's size is a power of two. A frame of just over 256 KiB leaves as much again, for about a thousand frames.
_FRAME_WORDS = 1 << 15


def in_one_stack_chunk(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a function start a new chunk, which has room for all that it calls."""

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_FRAME_WORDS)
    return functools.wraps(function)(call)
