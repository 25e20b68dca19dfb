"""A wrapper's first pass, which records its routes, its effects and the resident tensors that it touches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from recut import compat
from recut.ops import OpCall
from recut.runtime.draws import Draw
from recut.runtime.effects import Effect
from recut.runtime.kinds import Role, tensors_in
from recut.runtime.resident import Access
from recut.runtime.routes import Routes
from recut.runtime.saves import Saved
from recut.runtime.snapshots import extent_of
from recut.runtime.tape import Answer, Args, Kwargs, Pass, Seen, Tape, map_tensors, site_of, unseen, works_in
from recut.runtime.trail import Outline, Step


class Forward(Pass):
    """The first pass, which records."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.unseen = False  # some kernel ran out of sight
        self._pending: dict[int, Answer] = {}  # saved functional collectives, until their waits
        self._arriving: list[Tensor] = []  # in the answers of saved receives: aliases, until they are copied
        self._touched: tuple[Sequence[Tensor], Sequence[Tensor]] = (), ()  # by the operator that is about to run
        self._unfilled: set[int] = set()  # storages that were allocated, and that no operator has been seen to write
        self._has_read_unfilled = False  # so a kernel filled it out of sight
        self._effect: Effect | None = None

    def saw(self, tensor: Tensor) -> None:
        """Notes a tensor that autograd saves."""
        self.unseen = self.unseen or not self._is_known(compat.storage_key(tensor))

    def _touch(self, inputs: Sequence[Tensor], targets: Sequence[Tensor], surely: bool = True) -> None:
        if surely:
            self._touched = inputs, targets  # `_call` knows which of their elements
        else:
            self._access(inputs, targets, Access())

    def _access(self, inputs: Sequence[Tensor], targets: Sequence[Tensor], access: Access) -> None:
        if self._arriving and targets:
            self._copy_arrived(targets)
        if self.is_in_graph:
            return
        resident, made = self.tape.state.resident, self._made
        for tensor in inputs:
            # After a dispatch, a tensor of unknown origin may hold its rows, and must stay unknown.
            if (
                (key := compat.storage_key(tensor)) not in made
                and (key in resident or not self.rows.dispatched)
                and key
                and not (targets and any(tensor is target for target in targets))
            ):
                resident.read(tensor, key, access)
        for tensor in targets:
            if (key := compat.storage_key(tensor)) not in made and key:
                resident.write(tensor, key, access)

    def _before(self, seen: Seen) -> None:
        (inputs, targets), self._touched = self._touched, ((), ())
        if isinstance(out := seen.kwargs.get("out"), Tensor) and not targets and compat.may_be_symmetric(out):
            targets = [out]
        if self._unfilled and not seen.kind.allocates:
            self._unfilled.difference_update(map(compat.storage_key, seen.targets))
            self._has_read_unfilled |= not self._unfilled.isdisjoint(map(compat.storage_key, seen.inputs))
        # A replay repeats an effect's write by copying over the whole of its target.
        self._access(inputs, targets, Access(seen.op, seen.args if self._effect is None else (), out))

    def _call(self, seen: Seen) -> Any:
        self._before(seen)
        op, args, kwargs, kind, inputs, targets, depends = seen
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self.tape.state.ambient.include(generator)
        if kind.draws and self._effect is None and (generators := seen.generators()):
            draw, result = Draw.record(generators, functools.partial(op, *args, **kwargs))
            if draw.before and not self.is_in_graph:
                self.rows.refuse_draw(inputs, self.tape.region)
            self.tape.answers[Draw, site_of(op)].append(draw)
        else:
            result = op(*args, **kwargs)
        if kind.allocates:
            self._unfilled.update(compat.storage_key(tensor) for tensor in tensors_in([result]) if tensor.numel())
        if kind.allocates and self.rows.dispatched:
            self.rows.note_blank(result, inputs)
        role = kind.role
        if self._effect is not None:
            self._effect.targets += targets
            self._effect.made.update(() if targets else map(compat.storage_key, tensors_in([result])))
        if role is Role.PLAIN or self._effect is not None:
            return result
        if role is Role.WAIT and (answer := self._pending.pop(compat.storage_key(args[0]), None)):
            answer.result = map_tensors(answer.result, lambda part: part.clone() if part.is_set_to(args[0]) else part)
        elif role is Role.MAY_DECIDE:
            if not depends and (routes := self._routes(seen, result)):
                self._record_routes(seen, *routes)
        elif self._is_answered(kind, inputs, targets) and (not depends or (role is Role.EFFECT and not targets)):
            if role is Role.TRANSPORT:
                self._record_transport(seen, result)
            else:
                self._record(op, inputs, result, targets)
        elif role in (Role.TRANSPORT, Role.WAIT):
            self.tape.collectives += 1
        return result

    def _record_routes(self, seen: Seen, call: OpCall, routes: list[int]) -> None:
        if len(routes) == len(call.results):
            self._record(seen.op, seen.inputs, call.returned, seen.targets)
        else:
            self.tape.answers[site_of(seen.op)].append(Routes.record(call, seen.kind.facts, routes))

    def _record_transport(self, seen: Seen, result: Any) -> None:
        op, inputs, targets, works = seen.op, seen.inputs, seen.targets, works_in(result)
        if not works:  # a functional collective's result is complete only after its wait
            self._record(op, inputs, result, targets, later=True)
            return
        is_async = compat.named_arguments(op, seen.args, seen.kwargs).get("async_op")
        # To wait for a send or a receive may deadlock, and a coalesced call is launched only when its batch ends.
        if is_async is None or (is_async and compat.is_null_work(works[0])):
            answer = self._record(op, inputs, result, targets, copy=Tensor.detach)
            self._arriving += answer.written
        else:
            compat.wait_for(works[0])
            answer = self._record(op, inputs, result, targets)
        if not compat.is_null_work(works[0]):  # it holds the payload, and may not bear a second wait
            done = compat.completed_work(answer.written)
            answer.result = (*answer.result[:-1], done) if isinstance(result, tuple) else done

    def _copy_arrived(self, written: Sequence[Tensor] | None) -> None:
        """Copies the received tensors that are about to be `written`, or all. The region has waited for those."""
        for tensor in self._arriving:
            if written is None or any(_overlap(tensor, target) for target in written):
                tensor.data = tensor.clone()

    def _record(
        self,
        op: Any,
        inputs: list[Tensor],
        result: Any,
        targets: list[Tensor],
        later: bool = False,
        copy: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> Answer:
        copies = {id(target): copy(target) for target in targets}

        def keep(tensor: Tensor) -> Tensor:
            return tensor.detach() if later else copies[id(tensor)] if id(tensor) in copies else tensor.clone()

        answer = Answer(
            [x.shape for x in inputs], map_tensors(result, keep), [copies[id(target)] for target in targets]
        )
        self._pending.update({compat.storage_key(tensor): answer for tensor in tensors_in([result]) if later})
        self.tape.answers[site_of(op)].append(answer)
        return answer

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Completes the tape. `outputs` are the tensors that the region returned."""
        for answer in self._pending.values():
            for tensor in tensors_in([answer.result]):
                compat.wait_for(tensor)
            answer.result = map_tensors(answer.result, Tensor.clone)
        self._copy_arrived(None)
        self.tape.state.leaves.seal()
        made = set(map(compat.storage_key, outputs))
        filled_unseen = self._has_read_unfilled or not self._unfilled.isdisjoint(made)
        self.tape.state.resident.seal(made, self.unseen, self.unseen or filled_unseen or self.tape.is_compiled)

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._effect is not None:
            return function(*args, **kwargs)
        self._effect = effect = Effect(self.tape.state, self.tape.region, (args, kwargs), self._made.__contains__)
        try:
            with saved_tensors_hooks(lambda tensor: Saved(tensor).settle(), Saved.unpack):  # no replay will save these
                result = function(*args, **kwargs)
        finally:
            self._effect = None
        with unseen():
            effect.end(result)
        self.tape.answers[site_of(None)].append(effect)
        return result

    def _follow(self, step: Step) -> None:
        if self._effect is None:
            self.tape.trail.append(step)

    def _follow_graph(self, outline: Outline) -> None:
        self.tape.graphs[outline.code][outline] = None


def _overlap(one: Tensor, other: Tensor) -> bool:
    return compat.storage_key(one) == compat.storage_key(other) and extent_of(one).overlaps(extent_of(other))
