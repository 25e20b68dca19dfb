"""Watches a wrapper's two passes, operator by operator: forward's routes and effects answer for the replay's."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from recut import compat
from recut.errors import ReplayError
from recut.runtime import scope
from recut.runtime.kinds import Kind, Role, is_discrete, kind_of, tensors_in
from recut.runtime.opaque import Rows, is_opaque_op
from recut.runtime.resident import COPIED_BYTES
from recut.runtime.saves import Saved
from recut.runtime.state import State

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass
class Answer:
    """What a call returned and wrote in forward, as copies, and the shapes that it was given."""

    shapes: list[torch.Size]
    result: Any
    written: list[Tensor]

    def give(self, targets: Sequence[Tensor]) -> Any:
        """Repeats the call's writes, to these tensors, and returns its result."""
        for target, value in zip(targets, self.written, strict=True):
            target.copy_(value)
        same = {id(value): target for target, value in zip(targets, self.written, strict=True)}
        return _map(self.result, lambda value: same[id(value)] if id(value) in same else value.clone())


def _map(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    return type(result)([_map(part, change) for part in result]) if isinstance(result, list | tuple) else result


@dataclass
class Tape:
    """What one forward leaves for its replays. Answers are kept by operator and source line, in order."""

    region: str
    state: State
    declared: tuple[str, ...]
    saves_transport: bool
    shards: bool  # FSDP's hooks run inside the region
    answers: dict[Any, list[Any]] = field(default_factory=lambda: collections.defaultdict(list))
    collectives: int = 0  # launches and waits that a replay repeats


class Pass(compat.Watcher):
    """A forward or a replay."""

    replaying = False

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.rows = tape, Rows(tape.declared, Pass.run.__code__)
        self.collectives = 0
        self._made: set[int] = set()
        self._exit = contextlib.ExitStack()
        self._graph_depends: bool | None = None  # while one of our graphs runs: whether it reads dispatched rows

    def run(self, compiling: compat.Compiling, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the region."""
        with scope.entered(region=self, rederiver=None), compat.oldest_graph_first(), self._exit, self:
            return compiling.call(function, args, kwargs)

    def run_graph(self, graph: compat.Compiled, written: Sequence[int], *args: Any) -> Sequence[Any]:
        """Calls a graph of our backend, whose fused kernels read and write out of sight."""
        inputs = [local for tensor in tensors_in(args) for local in compat.local_tensors(tensor)]
        self._touch(inputs, [local for position in written for local in compat.local_tensors(args[position])])
        depends = self._graph_depends = self.rows.dispatched and self.rows.depend(inputs, self._is_known)
        try:
            results = graph(*args)
        finally:
            self._graph_depends = None
        given = set(map(compat.storage_key, inputs))
        outputs = (local for tensor in tensors_in(results) for local in compat.local_tensors(tensor))
        self._note([tensor for tensor in outputs if compat.storage_key(tensor) not in given], depends)
        return results

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        kind = kind_of(op, self.tape.declared)
        role = kind.role
        if role is Role.VIEW or scope.current.region is not self:
            return op(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()] if kwargs else args)
        targets = kind.targets(args, kwargs) if kind.written else []
        unusual = role not in (Role.PLAIN, Role.MAY_DECIDE) or kind.allocates or not inputs or "generator" in kwargs
        if (unusual or self.rows.dispatched or is_opaque_op(op, self.tape.declared)) and (
            site := self.rows.call_site(op)
        ):
            result = op(*args, **kwargs)
            self._note([*tensors_in([result]), *targets], "combine" not in site)
            return result
        if self.tape.shards and any(map(compat.is_sharding_code, compat.callers(Pass.run.__code__))):
            return op(*args, **kwargs)
        depends = self._graph_depends
        if depends is None:
            depends = self.rows.dispatched and (kind.allocates or self.rows.depend(inputs, self._is_known))
        self._touch(inputs, targets if "out" not in kwargs or len(set(map(id, inputs))) < len(inputs) else [])
        result = self._call(op, args, kwargs, kind, inputs, targets, depends)
        if not targets:
            self._note([result] if isinstance(result, Tensor) else tensors_in([result]), depends)
        elif depends:
            self.rows.note(targets, True)
        return result

    def on_exit(self, callback: Callable[[], None]) -> None:
        """Calls a function when this pass ends."""
        self._exit.callback(callback)

    def adopt(self, scratch: Tensor) -> None:
        """Counts a tensor as one that the region made itself."""
        self._note([scratch], self.rows.dispatched)

    def _is_known(self, key: int) -> bool:
        return key in self._made or key in self.tape.state.resident

    def _note(self, results: Sequence[Tensor], depends: bool) -> None:
        self._made.update(map(compat.storage_key, results))
        if self.rows.dispatched:
            self.rows.note(results, depends)

    def _touch(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Called before tensors are read and written."""

    def _call(
        self,
        op: Any,
        args: Args,
        kwargs: Kwargs,
        kind: Kind,
        inputs: list[Tensor],
        targets: list[Tensor],
        depends: bool,
    ) -> Any:
        raise NotImplementedError

    def _is_answered(self, role: Role, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
        """For all roles but MAY_DECIDE: whether forward answers for this call. Both passes must agree."""
        if role is Role.EFFECT:
            return sum(target.nbytes for target in targets) <= COPIED_BYTES
        if role is Role.TRANSPORT:  # counts and indices that other ranks decided, unlike a payload packed in bytes
            return self.tape.saves_transport or (
                bool(inputs) and all(is_discrete(x) and x.itemsize > 1 for x in inputs)
            )
        return role is Role.ROUTE

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls a function that the user has marked as an effect."""
        raise NotImplementedError


def _site(op: Any) -> tuple[Any, str, int]:
    """An operator with the user's line that runs it."""
    for frame in compat.callers(Pass.run.__code__):
        if not str(frame.f_globals.get("__name__")).startswith(("recut.", "torch.")):
            return op, frame.f_code.co_filename, frame.f_lineno
    return op, "PyTorch's own code", 0


def _decides(op: Any, args: Args, inputs: Sequence[Tensor], result: Any) -> bool:
    """Whether the last bit of a float could change a discrete result. A wrapped call with no result counts too."""
    if isinstance(result, Tensor):
        return is_discrete(result) and not all(map(is_discrete, inputs))
    if not isinstance(op, compat.OpOverload):
        inner = next(arg for arg in args if isinstance(arg, compat.OpOverload | compat.HigherOrderOperator))
        if kind_of(inner).role is Role.EFFECT:
            return sum(tensor.nbytes for tensor in tensors_in([result])) <= COPIED_BYTES
    return any(map(is_discrete, tensors_in([result]))) and not all(map(is_discrete, inputs))


class Forward(Pass):
    """The first pass, which records."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.unseen = False  # some kernel ran out of sight
        self._pending: dict[int, Answer] = {}  # saved functional collectives, until their waits
        self._effect_targets: list[Tensor] | None = None

    def saw(self, tensor: Tensor) -> None:
        """Notes a tensor that autograd saves."""
        self.unseen = self.unseen or not self._is_known(compat.storage_key(tensor))

    def _touch(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        if self._graph_depends is not None:
            return
        resident, made = self.tape.state.resident, self._made
        for tensor in inputs:
            # After a dispatch, a tensor of unknown origin may hold its rows, and must stay unknown.
            if (
                (key := compat.storage_key(tensor)) not in made
                and (key in resident or not self.rows.dispatched)
                and key
            ):
                resident.read(tensor, key)
        for tensor in targets:
            if (key := compat.storage_key(tensor)) not in made and key:
                with compat.unwatched():
                    resident.write(tensor, key)
                if self._effect_targets is not None:
                    self._effect_targets.append(tensor)

    def _call(
        self,
        op: Any,
        args: Args,
        kwargs: Kwargs,
        kind: Kind,
        inputs: list[Tensor],
        targets: list[Tensor],
        depends: bool,
    ) -> Any:
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self.tape.state.ambient.include(generator)
        result = op(*args, **kwargs)
        role = kind.role
        if role is Role.PLAIN or self._effect_targets is not None:
            return result
        if role is Role.WAIT and (answer := self._pending.pop(compat.storage_key(args[0]), None)):
            answer.result = _map(answer.result, lambda part: part.clone() if part.is_set_to(args[0]) else part)
        elif role is Role.MAY_DECIDE:
            if not depends and _decides(op, args, inputs, result):
                self._record(op, inputs, result, targets)
        elif self._is_answered(role, inputs, targets) and (not depends or (role is Role.EFFECT and not targets)):
            self._record(op, inputs, result, targets, role is Role.TRANSPORT)
        elif role in (Role.TRANSPORT, Role.WAIT):
            self.tape.collectives += 1
        return result

    def _record(
        self, op: Any, inputs: list[Tensor], result: Any, targets: list[Tensor], launched: bool = False
    ) -> None:
        works = works_in(result) if launched else []
        for work in works:
            work.wait()
        copies = {id(target): target.clone() for target in targets}
        later = launched and not works  # a functional collective's result is complete only after its wait

        def keep(tensor: Tensor) -> Tensor:
            return tensor.detach() if later else copies[id(tensor)] if id(tensor) in copies else tensor.clone()

        answer = Answer([x.shape for x in inputs], _map(result, keep), [copies[id(target)] for target in targets])
        self._pending.update({compat.storage_key(tensor): answer for tensor in tensors_in([result]) if later})
        self.tape.answers[_site(op)].append(answer)

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Completes the tape. `outputs` are the tensors that the region returned."""
        for answer in self._pending.values():
            for tensor in tensors_in([answer.result]):
                compat.wait_for(tensor)
            answer.result = _map(answer.result, Tensor.clone)
        self.tape.state.resident.seal(set(map(compat.storage_key, outputs)), self.unseen)

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._effect_targets is not None:
            return function(*args, **kwargs)
        state, written = self.tape.state, list[Tensor]()
        end, self._effect_targets = state.watch_attributes(), written
        try:
            with saved_tensors_hooks(lambda tensor: Saved(tensor).settle(), Saved.unpack):  # no replay will save these
                result = function(*args, **kwargs)
        finally:
            self._effect_targets = None
        with unseen():
            writes = [(tensor, tensor.detach().clone()) for tensor in written]
            kept = compat.tree_map_only(Tensor, Tensor.detach, result)
        self.tape.answers[_site(None)].append((kept, writes, end(), state.ambient.advance()))
        return result


def unseen() -> contextlib.AbstractContextManager[None]:
    """A context whose operators no pass records or answers."""
    return scope.entered(region=None)


def works_in(result: Any) -> list[Any]:
    """The handles by which a c10d collective is awaited."""
    return [
        part for part in (result if isinstance(result, tuple) else [result]) if isinstance(part, torch.ScriptObject)
    ]


class Replay(Pass):
    """A later pass."""

    replaying = True

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self._next: dict[Any, Iterator[Any]] = {site: iter(answers) for site, answers in tape.answers.items()}
        self._given: set[int] = set()  # collectives' results that came from the tape, and need no wait
        self._launched: dict[int, Any] = {}

    def _call(
        self,
        op: Any,
        args: Args,
        kwargs: Kwargs,
        kind: Kind,
        inputs: list[Tensor],
        targets: list[Tensor],
        depends: bool,
    ) -> Any:
        role = kind.role
        if role is Role.MAY_DECIDE and not depends:
            if not isinstance(op, compat.OpOverload) and _site(op) in self._next and _is_effect_call(args):
                return self._answer(op, inputs).give(targets)
            result = op(*args, **kwargs)
            return self._answer(op, inputs).give(targets) if _decides(op, args, inputs, result) else result
        if role is Role.WAIT and compat.storage_key(args[0]) in self._given:
            self._given.remove(compat.storage_key(args[0]))
            return args[0]
        if self._is_answered(role, inputs, targets) and (not depends or (role is Role.EFFECT and not targets)):
            result = self._answer(op, inputs).give(targets)
            if role is Role.TRANSPORT and not works_in(result):
                self._given.update(map(compat.storage_key, tensors_in([result])))
            return result
        result = op(*args, **kwargs)
        if role is Role.WAIT:
            self.collectives += 1
            self._launched.pop(compat.storage_key(args[0]), None)
        elif role is Role.TRANSPORT:
            self.collectives += 1
            self._launched.update({id(work): work for work in works_in(result)})
            if "functional" in op.namespace:
                self._launched.update({compat.storage_key(part): part for part in tensors_in([result])})
        return result

    def _take(self, op: Any, what: str) -> Any:
        site = _site(op)
        answer = next(self._next.get(site, iter(())), None)
        if answer is None:
            raise diverged(self.tape.region, f"it reached {what} at {site[1]}:{site[2]} more often than forward did")
        return answer

    def _answer(self, op: Any, inputs: Sequence[Tensor]) -> Answer:
        answer: Answer = self._take(op, str(op))
        if answer.shapes != (shapes := [tensor.shape for tensor in inputs]):
            raise diverged(self.tape.region, f"{op} was given shapes {shapes}, and {answer.shapes} in forward")
        return answer

    def finish(self) -> None:
        """Waits for whatever the replay launched and left running."""
        while self._launched:
            compat.wait_for(self._launched.popitem()[1])

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        result, writes, repeat_attributes, repeat_draws = self._take(None, "an effect")
        with unseen(), torch.no_grad():
            for tensor, value in writes:
                tensor.copy_(value)
        repeat_attributes()
        repeat_draws()
        return result


def _is_effect_call(args: Args) -> bool:
    return any(isinstance(arg, compat.OpOverload) and kind_of(arg).role is Role.EFFECT for arg in args)


def diverged(region: str, how: str) -> ReplayError:
    """The error for a replay that took another path than its forward."""
    return ReplayError(
        f"the replay of {region} differs from its forward: {how}. It depends on something that changed and that recut "
        "cannot rewind, such as a global. Keep that on the module, or mark the code that writes it with recut.effect."
    )
