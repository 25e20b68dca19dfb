"""`context_fn`, as `torch.utils.checkpoint` takes it: one context for a region's forward, and one for its replay.

A context's dispatch modes stand above the wrapper's, and so see the model's operators alone. One may answer for an
operator in the replay, as selective checkpointing does. The replay then passes over what the tape holds for that call.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from recut import compat
from recut.errors import OptionError
from recut.runtime.replay import Replay
from recut.runtime.tape import Args, Kwargs, Pass, Tape

ContextFn = Callable[[], tuple[contextlib.AbstractContextManager[Any], contextlib.AbstractContextManager[Any]]]


@dataclass(frozen=True)
class _Recorded:
    """What one call of an operator added to the tape."""

    steps: int
    collectives: int
    answers: dict[Any, int]  # how many, by site
    advance_generators: Callable[[], None] | None


class Contexts:
    """The pair that one call of `context_fn` gave."""

    def __init__(self, context_fn: ContextFn) -> None:
        pair = context_fn()
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OptionError(f"context_fn must return two context managers, for forward and replay, not {pair!r}.")
        self.forward, self.replay = pair
        self.has_modes = False  # whether forward's context put a dispatch mode in force
        self._recorded: dict[Any, list[_Recorded]] = collections.defaultdict(list)

    def run(self, within: Pass, compiling: compat.Compiling, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a pass, with its context inside it."""

        def call() -> Any:
            modes = compat.dispatch_mode_count()
            with self.replay if isinstance(within, SkippingReplay) else self.forward:
                has_modes = compat.dispatch_mode_count() > modes
                with self._above_modes(within) if has_modes else contextlib.nullcontext():
                    return compiling.call(function, args, kwargs)
            raise RuntimeError("a context from context_fn suppressed an exception, so the region has no result.")

        return within.run(compat.Compiling(), call, (), {})

    def _above_modes(self, within: Pass) -> compat.Watcher:
        if isinstance(within, SkippingReplay):
            return _Skipper(within, {op: iter(calls) for op, calls in self._recorded.items()})
        self.has_modes = True
        return _Recorder(within.tape, self._recorded)


class SkippingReplay(Replay):
    """A replay that some operators may never reach."""

    was_reached = False

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        self.was_reached = True
        return super().handle(op, args, kwargs)

    def skip(self, call: _Recorded) -> None:
        """Moves on as if a call had run."""
        _drop(self._trail, call.steps)
        for site, count in call.answers.items():
            _drop(self._next[site], count)
        self.collectives += call.collectives
        if call.advance_generators is not None:
            call.advance_generators()


def _drop(items: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(items, count), maxlen=0)


class _Recorder(compat.Watcher):
    sees_subclasses = True

    def __init__(self, tape: Tape, recorded: dict[Any, list[_Recorded]]) -> None:
        super().__init__()
        self._tape, self._recorded = tape, recorded

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        tape = self._tape
        steps, collectives, before = len(tape.trail), tape.collectives, self._answer_counts()
        result = op(*args, **kwargs)
        answers = dict(self._answer_counts() - before)
        with compat.unwatched():
            advance = tape.state.ambient.advance() if answers else None
        self._recorded[op].append(_Recorded(len(tape.trail) - steps, tape.collectives - collectives, answers, advance))
        return result

    def _answer_counts(self) -> collections.Counter[Any]:
        return collections.Counter({site: len(answers) for site, answers in self._tape.answers.items()})


class _Skipper(compat.Watcher):
    """Matches calls by operator and order, as selective checkpointing does."""

    sees_subclasses = True

    def __init__(self, replay: SkippingReplay, recorded: dict[Any, Iterator[_Recorded]]) -> None:
        super().__init__()
        self._replay, self._recorded = replay, recorded

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        call, self._replay.was_reached = next(self._recorded.get(op, iter(())), None), False
        result = op(*args, **kwargs)
        if call is not None and not self._replay.was_reached:
            with compat.unwatched():
                self._replay.skip(call)
        return result
