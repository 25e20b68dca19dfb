"""Watches a wrapper's two passes, operator by operator: forward's routes and effects answer for the replay's."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recut import compat
from recut.errors import ReplayError
from recut.ops import OpCall, Transport, computes_into, libraries
from recut.ops.generators import generators_of
from recut.runtime import scope
from recut.runtime.kinds import Kind, Role, is_discrete, kind_of, tensors_in
from recut.runtime.opaque import Rows, is_opaque_op
from recut.runtime.resident import COPIED_BYTES
from recut.runtime.routes import routes_among, with_targets
from recut.runtime.state import State
from recut.runtime.trail import Outline, Step, numbers_in

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_GAVE_UP = (
    " Or Dynamo gave up on its code in between, as it does at a graph break in a loop: then call the model once "
    "before training."
)


class Seen(NamedTuple):
    """One call of an operator. It writes `targets`, and `depends` on the order of an opaque transport's rows."""

    op: Any
    args: Args
    kwargs: Kwargs
    kind: Kind
    inputs: list[Tensor]
    targets: list[Tensor]
    depends: bool

    def generators(self) -> list[Any]:
        """The generators from which this call may draw."""
        return generators_of(OpCall(self.op, self.args, self.kwargs, inputs=self.inputs), self.kind.facts)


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
        return map_tensors(self.result, lambda value: same[id(value)] if id(value) in same else value.clone())


def map_tensors(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    return type(result)([map_tensors(part, change) for part in result]) if isinstance(result, list | tuple) else result


@dataclass
class Tape:
    """What one forward leaves for its replays. Answers are kept by operator and source line, in order."""

    region: str
    state: State
    declared: tuple[str, ...]
    saves_transport: bool
    shards: bool  # FSDP's hooks run inside the region
    is_compiled: bool
    answers: dict[Any, list[Any]] = field(default_factory=lambda: collections.defaultdict(list))
    collectives: int = 0  # launches and waits that a replay repeats
    trail: list[Step] = field(default_factory=list)
    graphs: dict[Any, dict[Outline, None]] = field(default_factory=lambda: collections.defaultdict(dict))

    def diverged(self, how: str, is_compiled: bool = False) -> ReplayError:
        """The error for a replay that took another path than its forward."""
        return ReplayError(
            f"the replay of {self.region} differs from its forward: {how}. It depends on something that changed and "
            "that recut cannot rewind, such as a global or an iterator. Keep that value on the module, or mark the "
            "code that reads or writes it with recut.effect." + _GAVE_UP * (is_compiled or self.is_compiled)
        )


class Pass(compat.Watcher):
    """A forward or a replay."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.rows = tape, Rows(tape.declared, Pass.run.__code__)
        self.collectives = 0
        self._made: set[int] = set()
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that nothing has written since they were made
        self._exit = contextlib.ExitStack()
        self._graph_depends: bool | None = None  # while one of our graphs runs: whether it reads dispatched rows

    def run(self, compiling: compat.Compiling, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the region."""
        with scope.entered(region=self, rederiver=None), compat.oldest_graph_first(), self._exit, self:
            return compiling.call(function, args, kwargs)

    def run_graph(self, graph: compat.Compiled, outline: Outline, written: Sequence[int], *args: Any) -> Sequence[Any]:
        """Calls a graph of our backend, whose fused kernels read and write out of sight."""
        self._follow_graph(outline)
        inputs = [local for tensor in tensors_in(args) for local in compat.local_tensors(tensor)]
        targets = [local for position in written for local in compat.local_tensors(args[position])]
        self._touch(inputs, targets, surely=False)  # its backward may be what writes them
        self._graph_depends = self.rows.dispatched and self.rows.depend(inputs, self._is_known)
        try:
            results = graph(*args)
        finally:
            depends, self._graph_depends = bool(self._graph_depends), None
        given = set(map(compat.storage_key, inputs))
        outputs = (local for tensor in tensors_in(results) for local in compat.local_tensors(tensor))
        self._note([tensor for tensor in outputs if compat.storage_key(tensor) not in given], depends)
        return results

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        kind = kind_of(op, self.tape.declared)
        role = kind.role
        if role is Role.VIEW or scope.current.region is not self:
            return op(*args, **kwargs)
        if role is Role.ROUTE and any(map(compat.is_guard_code, compat.callers(Pass.run.__code__))):
            return op(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()] if kwargs else args)
        targets = kind.targets(args, kwargs) if kind.written else []
        unusual = role not in (Role.PLAIN, Role.MAY_DECIDE) or kind.allocates or not inputs or "generator" in kwargs
        # A known transport allocates or communicates before anything else. A declared one may do neither.
        may_be_transport = unusual or self.tape.declared or self.rows.dispatched or is_opaque_op(op, ())
        if may_be_transport and (site := self.rows.call_site(op)):
            result = op(*args, **kwargs)
            delivers = libraries.direction(site) is Transport.DISPATCH
            self._note([*tensors_in([result]), *targets] if delivers or not targets else [], delivers)
            if self._graph_depends is not None:
                self._graph_depends = True
            return result
        if self.tape.shards and any(map(compat.is_sharding_code, compat.callers(Pass.run.__code__))):
            return op(*args, **kwargs)
        depends = self._graph_depends
        if depends is None:
            depends = self.rows.dispatched and (kind.allocates or self.rows.depend(inputs, self._is_known))
        self._touch(inputs, targets if "out" not in kwargs or len(set(map(id, inputs))) < len(inputs) else [])
        if targets and self._fresh:
            kind, inputs = self._as_filling(op, kind, inputs, targets)
        result = self._call(Seen(op, args, kwargs, kind, inputs, targets, depends))
        if kind.is_fresh and result.layout is torch.strided:
            self._fresh.add(result.untyped_storage())
        if kind.is_step and torch.is_grad_enabled() and not self.tape.is_compiled and _needs_gradient(inputs, result):
            # A custom op's numbers may count its calls.
            self._follow((op, numbers_in((*args, *kwargs.values())) if op.namespace == "aten" else []))
        if not targets:
            self._note([result] if isinstance(result, Tensor) else tensors_in([result]), depends)
        elif depends:
            self.rows.note(targets, True)
        return result

    def _as_filling(
        self, op: Any, kind: Kind, inputs: list[Tensor], targets: list[Tensor]
    ) -> tuple[Kind, list[Tensor]]:
        """The fresh tensors that a custom kernel fills are its results, and not its inputs."""
        storages = [target.untyped_storage() for target in targets if target.layout is torch.strided]
        fills = all(storage in self._fresh for storage in storages)
        self._fresh.difference_update(storages)
        if kind.facts.is_known or kind.facts.is_effect or kind.role is Role.TRANSPORT or not fills:
            return kind, inputs
        inputs = [x for x in inputs if not any(x is target for target in targets)]
        if computes_into(OpCall(op, (), {}, inputs=inputs), targets):
            return replace(kind, role=Role.MAY_DECIDE), inputs
        return replace(kind, role=Role.EFFECT, facts=replace(kind.facts, is_effect=True)), inputs

    def _routes(self, seen: Seen, result: Any) -> tuple[OpCall, list[int]] | None:
        """For MAY_DECIDE: the call and the positions of its routes, if it has any. Both passes must agree."""
        if isinstance(result, Tensor) and not (is_discrete(result) or seen.targets or seen.kind.facts.results):
            return None
        call = OpCall(seen.op, seen.args, seen.kwargs, result, seen.inputs, with_targets(result, seen.targets))
        return (call, routes) if (routes := routes_among(call, seen.kind.facts)) else None

    @property
    def is_in_graph(self) -> bool:
        """Whether a graph of our backend is running."""
        return self._graph_depends is not None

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

    def _touch(self, inputs: Sequence[Tensor], targets: Sequence[Tensor], surely: bool = True) -> None:
        """Called before tensors are read and written."""

    def _follow(self, step: Step) -> None:
        """Called after each step of uncompiled code."""
        raise NotImplementedError

    def _follow_graph(self, outline: Outline) -> None:
        """Called before each graph of our backend."""
        raise NotImplementedError

    def _call(self, seen: Seen) -> Any:
        """Runs an operator, or answers for it."""
        raise NotImplementedError

    def _is_answered(self, kind: Kind, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
        """For all roles but MAY_DECIDE: whether forward answers for this call. Both passes must agree."""
        if (role := kind.role) is Role.EFFECT:
            return kind.facts.is_effect or sum(target.nbytes for target in targets) <= COPIED_BYTES
        if role is Role.TRANSPORT:  # counts and indices that other ranks decided, unlike a payload packed in bytes
            return self.tape.saves_transport or (
                bool(inputs) and all(is_discrete(x) and x.itemsize > 1 for x in inputs)
            )
        return role is Role.ROUTE

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls a function that the user has marked as an effect."""
        raise NotImplementedError


def _needs_gradient(inputs: Sequence[Tensor], result: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) and result else result
    return any(map(_REQUIRES_GRAD, inputs)) and isinstance(first, Tensor) and not is_discrete(first)


def site_of(op: Any) -> tuple[Any, str, int]:
    """An operator with the user's line that runs it."""
    for frame in compat.callers(Pass.run.__code__):
        if not str(frame.f_globals.get("__name__")).startswith(("recut.", "torch.")):
            return op, frame.f_code.co_filename, frame.f_lineno
    return op, "PyTorch's own code", 0


def running_graph() -> str | None:
    """In a pack hook: where the compiled graph that is saving began, if one is."""
    return compat.graph_starter(itertools.dropwhile(scope.is_own_frame, compat.callers(Pass.run.__code__)))


def unseen() -> contextlib.AbstractContextManager[None]:
    """A context whose operators no pass records or answers."""
    return scope.entered(region=None)


def works_in(result: Any) -> list[Any]:
    """The handles by which a c10d collective is awaited."""
    return [
        part for part in (result if isinstance(result, tuple) else [result]) if isinstance(part, torch.ScriptObject)
    ]
