"""A wrapper's later passes, in which the tape answers for routes and effects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor

from recut import compat
from recut.runtime import trail
from recut.runtime.draws import Draw
from recut.runtime.kinds import Role, tensors_in
from recut.runtime.resident import Access
from recut.runtime.routes import Routes, wrapped_kind
from recut.runtime.tape import Answer, Args, Kwargs, Pass, Seen, Tape, site_of, unseen, works_in


class Replay(Pass):
    """A later pass."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self._next: dict[Any, Iterator[Any]] = {site: iter(answers) for site, answers in tape.answers.items()}
        self._given: set[int] = set()  # collectives' results that came from the tape, and need no wait
        self._launched: dict[int, Callable[[], None]] = {}  # how to wait for each collective that may be running
        self._trail = iter(tape.trail)

    def run(self, compiling: compat.Compiling, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = self.tape.state.ambient.variables.copy().run(super().run, compiling, function, args, kwargs)
        if (left := next(self._trail, None)) is not None:
            raise self.tape.diverged(f"it ended where forward ran {trail.show(left)}")
        return result

    def _follow(self, step: trail.Step) -> None:
        if (expected := next(self._trail, None)) is None or not trail.agree(step, expected):
            self._strayed(step, expected)

    def _follow_graph(self, outline: trail.Outline) -> None:
        """Dynamo may compile again for a replay, which is harmless if it comes to the same steps."""
        known = self.tape.graphs.get(outline.code, {})
        if known and outline not in known and all(differences := [outline.difference(it) for it in known]):
            self._strayed(*next(filter(None, differences)))

    def _strayed(self, step: trail.Step | None, expected: trail.Step | None) -> NoReturn:
        _, file, line = site_of(None)
        raise self.tape.diverged(f"near {file}:{line} it ran {trail.show(step)}, and forward {trail.show(expected)}")

    def _call(self, seen: Seen) -> Any:
        for target in seen.targets:
            self.tape.state.resident.rewrite(target, Access(seen.op, seen.args))
        op, args, kwargs, kind, inputs, targets, depends = seen
        role, run = kind.role, functools.partial(op, *args, **kwargs)
        if kind.draws and (generators := seen.generators()):
            draw = next(self._next.get((Draw, site_of(op)), iter(())), None)
            run = functools.partial(draw.repeat, generators, run, self.tape.region) if draw else run
        if role is Role.MAY_DECIDE and not depends:
            if not isinstance(op, compat.OpOverload) and site_of(op) in self._next and _runs_once(args):
                return self._answer(op, inputs).give(targets)
            if (routes := self._routes(seen, result := run())) is None:
                return result
            answer = self._answer(op, inputs)
            return answer.impose(routes[0]) if isinstance(answer, Routes) else answer.give(targets)
        if role is Role.WAIT and compat.storage_key(args[0]) in self._given:
            self._given.remove(compat.storage_key(args[0]))
            return args[0]
        if self._is_answered(kind, inputs, targets) and (not depends or (role is Role.EFFECT and not targets)):
            result = self._answer(op, inputs).give(targets)
            if role is Role.TRANSPORT and not works_in(result):
                self._given.update(map(compat.storage_key, tensors_in([result])))
            return result
        result = run()
        if role is Role.WAIT:
            self.collectives += 1
            self._launched.pop(compat.storage_key(args[0]), None)
        elif role is Role.TRANSPORT:
            self.collectives += 1
            for work in works_in(result):
                self._launched[id(work)] = functools.partial(compat.wait_for, work, all(x.is_cpu for x in inputs))
            if "functional" in op.namespace:
                for part in tensors_in([result]):
                    self._launched[compat.storage_key(part)] = functools.partial(compat.wait_for, part)
        return result

    def _take(self, op: Any, what: str) -> Any:
        site = site_of(op)
        answer = next(self._next.get(site, iter(())), None)
        if answer is None:
            raise self.tape.diverged(f"it reached {what} at {site[1]}:{site[2]} more often than forward did")
        return answer

    def _answer(self, op: Any, inputs: Sequence[Tensor]) -> Any:
        answer: Answer | Routes = self._take(op, str(op))
        if answer.shapes != (shapes := [tensor.shape for tensor in inputs]):
            raise self.tape.diverged(f"{op} was given shapes {shapes}, and {answer.shapes} in forward")
        return answer

    def finish(self) -> None:
        """Waits for whatever the replay launched and left running."""
        while self._launched:
            self._launched.popitem()[1]()

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        effect = self._take(None, "an effect")
        with unseen():
            return effect.repeat((args, kwargs))


def _runs_once(args: Args) -> bool:
    return (kind := wrapped_kind(args)) is not None and kind.role in (Role.EFFECT, Role.ROUTE)
