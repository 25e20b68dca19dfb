"""What this thread is running inside: a model's call, a wrapper's pass, a budget.

Wrappers say so outright, and nothing is guessed from autograd's state. The protocols let a lower package, such as the
buffer pool's, use an object of the runtime without importing it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from recut.options import Options, Policy


@dataclass(frozen=True)
class ModelCall:
    """What the graphs beneath a model need to know of its set-up."""

    model: Any
    options: Options
    entry: Any  # the code in which its forward begins; None once a submodule's set-up has been entered
    wrappers: tuple[tuple[str, str], ...]  # each region's kind and path
    called: set[Policy | str] = field(default_factory=set, compare=False)  # its blocks' paths and policies so far


class InRegion(Protocol):
    """A wrapper's forward or replay."""

    def effect(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def run_graph(self, graph: Any, written: Sequence[int], *args: Any) -> Sequence[Any]: ...
    def adopt(self, scratch: Any) -> None: ...
    def on_exit(self, callback: Callable[[], None]) -> None: ...


class Recording(Protocol):
    """The record of the memory that a forward holds."""

    def wrapping(self, call: Any) -> contextlib.AbstractContextManager[None]: ...
    def returned(self, call: Any, outputs: Sequence[Any]) -> None: ...


class UnderBudget(Protocol):
    """The forward of a model whose blocks keep it within a budget."""

    has_plan: bool
    heads: list[Any]

    @property
    def recorder(self) -> Recording | None: ...
    @property
    def tile_room_bytes(self) -> int: ...
    def run_block(self, region: Any, inputs: Any, run: Callable[[Any], Any]) -> Any: ...
    def run_captured(self, planner: Any, block: Any, args: Sequence[Any]) -> Sequence[Any]: ...
    def note_uncaptured(self, path: str, reason: str) -> None: ...
    def dropped(self, tensor: Any) -> None: ...
    def claim_whole_head(self, path: str, elements: int) -> bool: ...
    def note_tiles(self, results: Sequence[Any], scratch_bytes: int, backward_scratch_bytes: int) -> None: ...
    def run_graph(self, run: Any, args: Sequence[Any], peak_bytes: Any, holds_budget: bool) -> Sequence[Any]: ...


class InRoutedLayer(Protocol):
    """The call of a routed layer whose cheap saves are derived again in backward."""

    def experts_returned(self, result: Any) -> None: ...


class InStoringBlock(Protocol):
    """The call of an uncompiled block whose saves will become stand-ins."""

    def within(self, exact: bool) -> contextlib.AbstractContextManager[None]: ...


class _Scope(threading.local):
    model_call: ModelCall | None = None  # of a model that `recut.apply` or the decorator set up
    region: InRegion | None = None
    budget: UnderBudget | None = None
    rederiver: InRoutedLayer | None = None
    block_saves: InStoringBlock | None = None
    captured_block: Any = None  # the call of a block that is running as a graph
    offloads: Any = None  # those of this model's call, if it offloads what its wrappers hold
    heads: Any = None  # the function mode that defers the logits of this model's call, if they are to be tiled


current = _Scope()


def forward_recorder() -> Recording | None:
    """What is recording this forward, if anything is."""
    return current.budget.recorder if current.budget is not None else None


@contextlib.contextmanager
def entered(**fields: Any) -> Iterator[None]:
    """Sets fields of `current` for a while."""
    before = {name: getattr(current, name) for name in fields}
    vars(current).update(fields)
    try:
        yield
    finally:
        vars(current).update(before)


def is_own_frame(frame: FrameType) -> bool:
    """Whether a frame runs recut's code."""
    return str(frame.f_globals.get("__name__")).startswith("recut.")
