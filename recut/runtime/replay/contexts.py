"""`context_fn`, as `torch.utils.checkpoint` takes it: one context for a region's forward, and one for its replay.

A context's dispatch modes stand above the wrapper's, and so see the model's operators alone. One may skip an operator
in the replay, as selective checkpointing does. The replay then passes over what forward recorded for that call.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from recut.compat.autograd import bypass_saved_tensors_hooks
from recut.compat.frames import DynamoContext
from recut.compat.modes import ObserverMode, dispatch_mode_count, without_dispatch_modes
from recut.errors import OptionError
from recut.runtime.replay.region_pass import Args, ForwardRecord, Kwargs, RegionPass
from recut.runtime.replay.replay_pass import ReplayPass

ContextFn = Callable[[], tuple[contextlib.AbstractContextManager[Any], contextlib.AbstractContextManager[Any]]]


@dataclass(frozen=True)
class _Recorded:
    """What one call of an operator added to the record: how many entries of each kind, and its draws."""

    collectives: int
    results: dict[Any, int]  # by site
    advance_generators: Callable[[], None] | None


class Contexts:
    """The pair that one call of `context_fn` gave."""

    def __init__(self, context_fn: ContextFn) -> None:
        pair = context_fn()
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OptionError(f"context_fn must return two context managers, for forward and replay, not {pair!r}.")
        self.forward, self.replay = pair
        bypass_saved_tensors_hooks(self.forward)
        self.has_modes = False  # whether forward's context put a dispatch mode in force
        self._recorded: dict[Any, list[_Recorded]] = collections.defaultdict(list)

    def run(self, within: RegionPass, dynamo: DynamoContext, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a pass, with its context inside it."""

        def call() -> Any:
            modes = dispatch_mode_count()
            with self.replay if isinstance(within, SkippingReplay) else self.forward:
                has_modes = dispatch_mode_count() > modes
                with self._above_modes(within) if has_modes else contextlib.nullcontext():
                    return dynamo.call(function, args, kwargs)
            raise RuntimeError("a context from context_fn suppressed an exception, so the region has no result.")

        return within.run(DynamoContext(), call, (), {})

    def _above_modes(self, within: RegionPass) -> ObserverMode:
        if isinstance(within, SkippingReplay):
            return _Skipper(within, {op: iter(calls) for op, calls in self._recorded.items()})
        self.has_modes = True
        return _Recorder(within.record, self._recorded)


class SkippingReplay(ReplayPass):
    """A replay that some operators may never reach."""

    was_reached = False

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        self.was_reached = True
        return super().handle(op, args, kwargs)

    def skip(self, call: _Recorded) -> None:
        """Moves on as if a call had run."""
        for site, count in call.results.items():
            for _ in range(count):
                next(self._next[site], None)
        self.collectives += call.collectives
        if call.advance_generators is not None:
            call.advance_generators()


class _Recorder(ObserverMode):
    """In forward, notes what each call adds to the record, in case the replay skips that call."""

    sees_subclasses = True

    def __init__(self, record: ForwardRecord, recorded: dict[Any, list[_Recorded]]) -> None:
        super().__init__()
        self._record, self._recorded = record, recorded

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        record = self._record
        collectives, before = record.collectives, self._result_counts()
        result = op(*args, **kwargs)
        results = dict(self._result_counts() - before)
        with without_dispatch_modes():
            advance = record.state.advance() if results else None
        self._recorded[op].append(_Recorded(record.collectives - collectives, results, advance))
        return result

    def _result_counts(self) -> collections.Counter[Any]:
        return collections.Counter({site: len(results) for site, results in self._record.results.items()})


class _Skipper(ObserverMode):
    """Matches calls by operator and order, as selective checkpointing does."""

    sees_subclasses = True

    def __init__(self, replay: SkippingReplay, recorded: dict[Any, Iterator[_Recorded]]) -> None:
        super().__init__()
        self._replay, self._recorded = replay, recorded

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        call, self._replay.was_reached = next(self._recorded.get(op, iter(())), None), False
        result = op(*args, **kwargs)
        if call is not None and not self._replay.was_reached:
            with without_dispatch_modes():
                self._replay.skip(call)
        return result
