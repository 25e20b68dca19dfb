"""The calls that are recorded on one head's result, and what decides whether each waits, runs in tiles or runs whole.

A call whose result is as wide as the logits is only recorded. One that narrows them runs in tiles. If that gives a
result for each row, it too waits, and so do the affine calls on it, since a mask may yet show that few rows count,
and two that meet can share their loops.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from recut import scope
from recut.compat.deferring import (
    is_in_function_forward,
    modules_running_in,
    unobserved,
    without_saved_tensor_hooks,
    without_torch_function,
)
from recut.compat.fsdp import is_fsdp2_unit, reshards_after_forward
from recut.compat.tensors import set_version_counter, version_of
from recut.passes.heads.head import NARROWER
from recut.passes.loops.program import ROW_MULTIPLE
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.functions import (
    AFFINE,
    ARITHMETIC,
    TOTALS,
    Results,
    Write,
    function_name,
    infer_results,
    out_of_place,
    with_number_as_tensor,
)
from recut.runtime.deferred.operands import CopyOnWrite, Operand, TensorLayout, check_in_backward
from recut.runtime.deferred.record import HeadRecord
from recut.runtime.deferred.running import TiledRun, add_pending_placeholder, finish_pending, run_tiled
from recut.runtime.deferred.tiled import TiledChain, TileSettings, tile_chain

_LOSS_COPIES = 3  # of the logits, that a whole loss is taken to hold: they, their softmax, and a gradient
_NUMBERS = itertools.count()


class DeferredResult(Protocol):
    """A deferred tensor."""

    logits: Logits
    call: RecordedCall
    made: Tensor | None

    def follow(self, tensor: Tensor) -> None: ...


class Logits:
    """One product's result, with those of the products that it has met, and the deferred tensors that come from them.

    They become real all at once, so that a later write to one of them reaches just the others that it should.
    `new_member` makes a deferred tensor with a layout.
    """

    def __init__(
        self,
        record: HeadRecord,
        settings: TileSettings,
        copies: CopyOnWrite,
        new_member: Callable[[TensorLayout], Any],
        is_training: bool,
    ) -> None:
        self.record, self.settings, self.copies = record, settings, copies
        self.is_in_graph = False  # an autograd node takes one of their placeholders as an input
        self.is_open = True  # calls on them may still be recorded
        self.is_lasting = False  # they have outlived the model's call, with copies of all that they come from
        self.awaits_loss = False  # and the model has computed no loss from them, so its caller may
        self.on_read: Callable[[int], None] | None = None  # told of their bytes, if they are made before backward
        self._new_member, self._is_training = new_member, is_training
        self._number = next(_NUMBERS)
        self._calls: list[RecordedCall] = []
        self._members: list[weakref.ref[DeferredResult]] = []
        self._pending: dict[RecordedCall, TiledRun] = {}  # the calls that narrow them and have yet to run

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Records a call or runs it in tiles. If it cannot, it makes what that reads and gives NotImplemented."""
        name = function_name(function)
        call, results = self._record(function, with_number_as_tensor(name, args), kwargs)
        if results is not None and results.is_base:
            return next(member for member in self._held_members() if member.call is call.base)
        if any(source.is_narrow for source in call.sources):
            if (made := self._call_on_rows(call, results)) is NotImplemented:
                self.finish_rows()
            return made
        reason = f"{name} needs them whole"
        if any(operand.has_changed for operand in call.operands):
            reason = "a tensor that they come from was changed before the loss"
        elif results is not None and all(layout.device == self.settings.device for layout in results.layouts):
            if sum(math.prod(layout.shape) for layout in results.layouts) * NARROWER > self.record.elements:
                if self._may_wait(call, results):
                    return self._defer(call)
            elif call.base is None:  # a write to a view has to reach the logits
                if isinstance(tiled := tile_chain(call, self.settings), TiledChain):
                    return self._narrow(call, results, tiled)
                reason = tiled
        self.make_real(reason)
        return NotImplemented

    def write(self, target: DeferredResult, function: Any, args: Any, kwargs: Any) -> bool:
        """Records a call that writes to its first argument, if it can. Each alias then stands for a new call."""
        views, base = target.call.views, target.call.root
        aliases = [member for member in self._held_members() if member.call.root is base]
        if (base.layout.requires_grad and not torch.is_grad_enabled()) or self._is_outside_autograd:
            return False
        if any(view.own_operands or not view.arguments[0] for member in aliases for view in member.call.views):
            return False
        # If nothing can see the rest of the storage, a number may as well scale or shift all of it.
        is_number = len(args) == 2 and not kwargs and type(args[1]) in (int, float)
        if is_number and out_of_place(function_name(function)) in ARITHMETIC:
            views = [] if all(target.call in member.call.views for member in aliases) else views
        write = Write(function, tuple(view.function for view in views))
        view_arguments = [(view.arguments[0][1:], dict(view.arguments[1])) for view in views]
        given = with_number_as_tensor(function_name(write), args)[1:]
        call, results = self._record(write, (base, view_arguments, *given), kwargs)
        if results is None or any(source.is_narrow != base.is_narrow for source in call.sources):
            return False
        if any(operand.has_changed for operand in call.operands) or (base.is_narrow and not _is_affine(call)):
            return False
        call.is_narrow, rewritten = base.is_narrow, {base: call}
        self._add_placeholder(call)
        for member in aliases:
            for view in member.call.views:
                if view not in rewritten and view.base is not None:
                    (_, *more), named = view.arguments
                    rewritten[view] = self._record(view.function, (rewritten[view.base], *more), named)[0]
                    rewritten[view].is_narrow = base.is_narrow
                    self._add_placeholder(rewritten[view])
            member.call = rewritten[member.call]
            member.follow(member.call.placeholder)
        return True

    def join(self, other: Logits) -> bool:
        """Makes one of two whose tensors meet, as a student's and a teacher's do, if it can. The older one remains."""
        if other.copies is not self.copies or other.is_lasting != self.is_lasting or not other.is_open:
            return False
        if other.record.elements != self.record.elements or other.settings.device != self.settings.device:
            return False
        kept, gone = sorted((self, other), key=lambda logits: logits._number)
        for member in gone._held_members():
            member.logits = kept
            kept._members.append(weakref.ref(member, kept._member_died))
        kept._calls += gone._calls
        kept._pending |= gone._pending
        kept.is_in_graph |= gone.is_in_graph
        kept.on_read = kept.on_read or gone.on_read
        gone._calls, gone._members, gone._pending = [], [], {}
        return True

    def _record(self, function: Any, args: Any, kwargs: Any) -> tuple[RecordedCall, Results | None]:
        """A call, and the metadata of its results if that is known."""
        call = RecordedCall(function, map_aggregate((args, kwargs), self._argument), self.settings.device)
        self._calls.append(call)
        if not self.is_lasting:
            self.copies.protect(operand.held for operand in call.own_operands)
        if (results := infer_results(call)) is not None:
            call.layout, call.base = results.layouts[0], None if results.base is None else call.sources[results.base]
        return call, results

    def _argument(self, tensor: Any) -> Any:
        """What a recorded call holds for one argument.

        A small constant such as a prior is copied: autograd would not have saved it, so it may change before backward.
        """
        if not isinstance(tensor, Tensor):
            return tensor
        if isinstance(call := getattr(tensor, "call", None), RecordedCall):
            return call
        tensor = tensor.detach() if tensor.requires_grad and self._is_training != torch.is_grad_enabled() else tensor
        if not self._calls or tensor.requires_grad:
            return Operand(tensor)
        is_small = tensor.dim() == 1 or tensor.numel() <= self._calls[0].own_operands[0].held.numel()
        return Operand(tensor.clone(), is_private=True) if is_small else Operand(tensor)

    @property
    def _is_outside_autograd(self) -> bool:
        """Whether a training step is in inference mode, or in a Function, which could return a deferred tensor."""
        return self._is_training and is_in_function_forward()

    def _may_wait(self, call: RecordedCall, results: Results) -> bool:
        """Whether a call with a wide result may be left unmade."""
        if results.container is not None or self._is_outside_autograd:
            return False
        drops_history = not call.layout.requires_grad and any(source.layout.requires_grad for source in call.sources)
        if self.is_lasting:  # a result with no history may be kept for long, and would keep the graph
            return not self.awaits_loss or (torch.is_grad_enabled() and not drops_history)
        if torch.is_grad_enabled() == self._is_training:
            return True
        # Autograd has its own rules for a view that is made with no gradients.
        return self._is_training and not (call.base and call.base.layout.requires_grad)

    def _narrow(self, call: RecordedCall, results: Results, tiled: TiledChain) -> Any:
        """Runs a call in tiles, unless a mask or another such call may follow that would spare some work."""
        has_rows = results.container is None and math.prod(call.layout.shape) >= 2 * ROW_MULTIPLE
        if not (has_rows and self.settings.skips_rows and self._is_training) or self._is_outside_autograd:
            return self._run(call, results, tiled)
        call.is_narrow, self._pending[call] = True, TiledRun(tiled)
        self.is_in_graph |= call.layout.requires_grad
        return self._defer(call)

    def _call_on_rows(self, call: RecordedCall, results: Results | None) -> Any:
        """Records an affine call on results for each row, or runs their sum in tiles if that saves work."""
        if results is None or results.container is not None or call.layout.device != self.settings.device:
            return NotImplemented
        if any(operand.has_changed for operand in call.operands) or self._is_outside_autograd:
            return NotImplemented
        if function_name(call.function) in TOTALS:
            tiled = tile_chain(call, self.settings)
            if not isinstance(tiled, TiledChain):
                return NotImplemented
            spares_replay = call.layout.requires_grad and not tiled.graphs.replays and not self.record.runs
            return self._run(call, results, tiled) if tiled.skips or spares_replay else NotImplemented
        is_same_size = math.prod(call.layout.shape) <= max(math.prod(one.layout.shape) for one in call.sources)
        keeps_history = torch.is_grad_enabled() or not any(source.layout.requires_grad for source in call.sources)
        if not (is_same_size and keeps_history and _is_affine(call)):
            return NotImplemented
        joins_loops = sum(one in self._pending for one in self._narrow_chain(call)) > 1  # as a logit less a logsumexp
        if joins_loops and call.base is None and isinstance(tiled := tile_chain(call, self.settings), TiledChain):
            return self._narrow(call, results, tiled)
        call.is_narrow = True
        return self._defer(call)

    def _narrow_chain(self, call: RecordedCall) -> list[RecordedCall]:
        """The calls on results for each row that give a call's own, in order. A pending one needs no other."""
        sources = () if call in self._pending else (source for source in call.sources if source.is_narrow)
        return list(dict.fromkeys([*(one for source in sources for one in self._narrow_chain(source)), call]))

    def _run(self, call: RecordedCall, results: Results, tiled: TiledChain) -> Any:
        differentiable = [layout.requires_grad for layout in results.layouts]
        self.record.runs.append(run := TiledRun(tiled))
        run.is_late, self.is_in_graph = self.is_lasting, self.is_in_graph or any(differentiable)
        made = run_tiled(call, run, differentiable, self.copies)
        return made[0] if results.container is None else results.container(made)

    def _add_placeholder(self, call: RecordedCall) -> None:
        units = filter(is_fsdp2_unit, modules_running_in(self.settings.model()))
        if self.is_lasting or any(map(reshards_after_forward, units)):
            self.is_in_graph |= call.layout.requires_grad
            for operand in call.own_operands[0 if call.sources else 1 :]:  # a head's input is no weight
                operand.freeze()
        if call in self._pending:
            add_pending_placeholder(call, self._pending[call])
        else:
            call.add_placeholder()
        if not self.is_lasting:
            self.copies.watch(True)

    def _defer(self, call: RecordedCall) -> Any:
        self._add_placeholder(call)
        member = self._new_member(call.layout)
        member.logits, member.call = self, call
        member.follow(call.placeholder)
        self._members.append(weakref.ref(member, self._member_died))
        return member

    def _held_members(self) -> list[DeferredResult]:
        return [member for reference in self._members if (member := reference()) is not None and member.made is None]

    def _member_died(self, reference: object) -> None:
        if self.is_lasting and not self._held_members():
            self._release()

    def _release(self) -> None:
        calls, self._calls, self._members, self._pending = self._calls, [], [], {}
        for call in calls:
            call.release()

    def _needed_calls(self) -> list[RecordedCall]:
        return list(dict.fromkeys(call for member in self._held_members() for call in member.call.chain))

    def outlast_blocks(self) -> bool:
        """Leaves them unmade while blocks run, if they have no history and come from a weight, as a teacher's do."""
        self.finish_rows()
        calls = self._needed_calls()
        if not (calls and self._is_training and self.record.has_weight) or any(
            one.layout.requires_grad for one in calls
        ):
            return False
        return self._freeze(calls, _LOSS_COPIES * self._bytes_of(calls[:1]))

    def outlive_call(self, on_read: Callable[[int], None]) -> None:
        """As the model returns: leaves those that are still held unmade, if their loss has run in tiles or may yet."""
        self.finish_rows()
        needed, has_loss = self._needed_calls(), bool(self.record.runs)
        has_history = any(call.layout.requires_grad for call in needed)
        if not needed or has_history != self._is_training or not (has_loss or has_history):
            return
        whole_bytes = self.record.whole_bytes(False) if has_loss else _LOSS_COPIES * self._bytes_of(needed[:1])
        if not self._freeze(needed, whole_bytes):
            return
        for call in set(self._calls).difference(needed):
            call.release()
        self._calls, self.is_lasting, self.is_in_graph = needed, True, self._is_training
        self.awaits_loss = not any(run.has_history for run in self.record.runs) and self._is_training
        for call in (call for call in needed if call.layout.requires_grad and not call.sources):
            self.on_read = on_read
            call.placeholder.grad_fn.register_prehook(functools.partial(_reached_by_backward, weakref.ref(self)))  # type: ignore[union-attr]

    def _freeze(self, calls: Sequence[RecordedCall], most_bytes: int) -> bool:
        """Nothing will watch for writes, so the calls take copies of their operands, which go when they go."""
        operands = [operand for call in calls for operand in call.own_operands]
        if any(one.has_changed for one in operands) or sum(one.held.nbytes for one in operands) > most_bytes:
            return False
        for operand in operands:
            operand.freeze()
        return True

    @staticmethod
    def _bytes_of(calls: Sequence[RecordedCall]) -> int:
        return sum(math.prod(call.layout.shape) * call.layout.dtype.itemsize for call in calls if call.base is None)

    def finish_rows(self) -> None:
        """Computes the results for each row that something still holds. Their placeholders are their true history."""
        members = [member for member in self._held_members() if member.call.is_narrow]
        results: dict[RecordedCall, Tensor] = {}
        with _with_history(False), without_torch_function():
            for call in dict.fromkeys(call for member in members for call in self._narrow_chain(member.call)):
                if (run := self._pending.pop(call, None)) is None:
                    results[call] = call.apply(lambda one: one.held if isinstance(one, Operand) else results[one])
                else:
                    self.record.runs.append(run)
                    run.is_late, results[call] = self.is_lasting, finish_pending(call, run, self.copies)
        for member in members:
            _make(member, member.call.fill(results))
        if members:
            self._member_died(None)

    def make_real(self, reason: str) -> None:
        """Computes those that something still holds.

        If no autograd node takes their placeholders yet, they get the very history that they would have had.
        """
        self.finish_rows()
        members = self._held_members()
        results: dict[RecordedCall, Tensor] = {}
        with _with_history(self._is_training and not self.is_in_graph):
            for call in self._needed_calls():
                results[call] = call.apply_as_recorded(results)
        for member in members:
            self.record.reason = reason
            _make(member, member.call.fill(results) if self.is_in_graph else results[member.call])
        with _with_history(True), without_torch_function():
            operands = [operand for call in results for operand in call.own_operands]
            check_in_backward(operands, (member.made for member in members if member.made is not None))
        self._release()
        if members and self.on_read is not None:
            self.on_read(self._bytes_of(list(results)))

    def note_as_input(self) -> None:
        """Notes that an autograd node may be taking one of them as an input."""
        self.is_in_graph = self.is_open and self._is_training

    def end_call(self) -> None:
        """Ends the recording, even after an error. A placeholder and its call form a cycle that Python cannot see."""
        if not self.is_lasting:
            self.is_open = self.is_in_graph = False
            for call in self._calls:
                call.drop_placeholder()


def _is_affine(call: RecordedCall) -> bool:
    """Whether autograd's node for a call needs none of the values that are yet to be computed."""
    name, given = function_name(call.function), list[Any]()
    map_aggregate(call.arguments, given.append)
    waiting = [one for one in given if isinstance(one, RecordedCall)]
    is_product = "mul" in name or "div" in name
    if (is_product and len(waiting) > 1) or ("div" in name and given[0] is not waiting[0]):
        return False
    is_condition = name in ("where", "masked_fill") and any(one.layout.dtype is torch.bool for one in waiting)
    has_constants = not any(operand.layout.requires_grad for operand in call.own_operands)
    return has_constants and not is_condition and (name in AFFINE or call.base is not None)


def _make(member: Any, made: Tensor) -> None:
    with _with_history(True), without_torch_function():
        member.made, version = made, version_of(member)
        member.follow(made)
        set_version_counter(member, version)  # its values are as they were, and a checkpoint may have saved it


def _reached_by_backward(reference: weakref.ref[Logits], gradients: object) -> None:
    if (logits := reference()) is not None:
        logits.on_read, logits.awaits_loss = None, False


@contextlib.contextmanager
def _with_history(is_grad_enabled: bool) -> Iterator[None]:
    """Lets recorded calls run as they would have when they were made, whatever the call that now needs them."""
    # A checkpoint that is running now will not compute them again, so it must not see them.
    unseen = without_saved_tensor_hooks() if scope.current.region is None else unobserved()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled), unseen:
        yield
