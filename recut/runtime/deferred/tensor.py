"""The tensor that a head returns in the place of its logits."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import current_saved_tensors_hooks
from recut.compat.deferring import (
    Symbols,
    is_in_function_forward,
    unobserved,
    without_saved_tensor_hooks,
    without_storage,
    without_torch_function,
)
from recut.compat.frames import calling_frames, never_compiled
from recut.compat.nodes import sympy_expression
from recut.compat.tensors import PLAIN_TYPES, set_version_counter, storage_key, version_of
from recut.errors import ReplayError
from recut.integrations import is_sharding_code
from recut.ir.sizes import Size, evaluate
from recut.ops import tensors_in
from recut.passes.symbols import expression_text
from recut.passes.tiling.region import NARROWER
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import CopyOnWrite, Operand, TensorLayout, check_in_backward
from recut.runtime.deferred.record import HeadRecord
from recut.runtime.deferred.tiled import TiledChain, TiledRun, run_tiled, tile_chain
from recut.runtime.deferred.traces import traced

# These compute the same for a Python number as for a tensor that holds it.
_ARITHMETIC = "add sub mul div true_divide __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__"
# The functions that are recorded, by name. They draw nothing and write nothing, and most work row by row.
_ROW_WISE = (
    "view reshape flatten unflatten contiguous squeeze unsqueeze transpose permute movedim detach clone __getitem__ "
    "float double bfloat16 half to type_as neg pow square exp log tanh sigmoid clamp __rsub__ __neg__ __pow__ topk "
    "masked_fill softmax log_softmax logsumexp gather take_along_dim sum mean amax max argmax cross_entropy "
    f"nll_loss {_ARITHMETIC}"
)
# After the model's call only these are, which a trainer may apply to every output.
_CASTS = "float double bfloat16 half to"
_METADATA = (
    "shape size dim ndim numel dtype device is_cuda is_cpu layout requires_grad is_floating_point is_contiguous "
    "stride element_size is_sparse is_nested __len__"
)
_CONSTANTS = (int, float, str, slice, type(None), type(...), torch.dtype, torch.device, torch.Size, torch.memory_format)


class _Results(NamedTuple):
    """The metadata of what a call returns."""

    layouts: Sequence[TensorLayout]
    container: Any  # the type of the tuple that holds them, or None for one tensor
    base: int | None  # which of the call's sources they are a view of
    is_base: bool  # the call returns that very tensor, as `float()` of floats does


def _infer_results(call: RecordedCall, symbols: Symbols, symbolic_arguments: Callable[[], Any]) -> _Results | str:
    """Runs one call on fake tensors."""
    arguments, layouts = symbolic_arguments()
    with symbols.fake_mode:
        fakes = {one: layout.empty() for one, layout in layouts}
        try:
            result = call.apply(fakes.__getitem__, arguments)
        except (RuntimeError, ValueError, IndexError) as error:  # its shape depends on data, or the real call raises
            return str(error)
        results, sources = tree_leaves(result), [fakes[source] for source in call.sources]
        if not all(isinstance(one, Tensor) for one in results):
            return "it returns something other than tensors"
        return _Results(
            [TensorLayout.of(one).map_sizes(_size_text) for one in results],
            None if isinstance(result, Tensor) else type(result),
            next((at for at, source in enumerate(sources) if storage_key(source) == storage_key(results[0])), None),
            any(source is result for source in sources),
        )


def _size_text(number: Any) -> Size:
    """Unlike the planner's sizes, which may be estimates, this is exact or raises ValueError."""
    size = number if isinstance(number := sympy_expression(number), int) else expression_text(number)
    evaluate(size, defaultdict(lambda: 2))
    return size


class Logits:
    """One product's result, and the deferred tensors that come from it.

    They become real all at once, so that a later write to one of them reaches just the others that it should.
    """

    def __init__(self, record: HeadRecord, device: torch.device, copies: CopyOnWrite) -> None:
        self.record = record
        self.is_in_graph = False  # an autograd node takes one of their placeholders as an input
        self.is_open = True  # calls on them may still be recorded
        self.is_lasting = False  # they have outlived the model's call, with copies of all that they come from
        self._device, self._copies, self._is_training = device, copies, torch.is_grad_enabled()
        self._on_early_read: Callable[[int], None] | None = None  # until backward reaches them
        self._calls: list[RecordedCall] = []
        self._members: list[weakref.ref[DeferredTensor]] = []

    def _record(self, function: Any, args: Any, kwargs: Any) -> tuple[RecordedCall, _Results | None]:
        """A call, and the metadata of its results if that is known."""
        has_number = _name(function) in _ARITHMETIC.split() and len(args) == 2 and type(args[1]) in (int, float)
        if has_number and args[0].is_floating_point():  # as an input of the trace, a temperature may change
            args = args[0], torch.scalar_tensor(args[1], dtype=torch.float64, device="cpu")
        self._calls.append(call := RecordedCall(function, map_aggregate((args, kwargs), self._argument), self._device))
        self._copies.protect(operand.held for operand in call.own_operands)
        inputs: list[Operand | RecordedCall] = [*call.own_operands, *call.sources]
        layouts = [(one, one.layout) for one in inputs]
        key = function, call.autocast, torch.is_grad_enabled()
        results, sizes = traced(key, (call.arguments, layouts), functools.partial(_infer_results, call))
        if isinstance(results, str):
            return call, None
        call.base = None if results.base is None else call.sources[results.base]
        sized = [layout.map_sizes(lambda size: evaluate(size, sizes)) for layout in results.layouts]
        return call, results._replace(layouts=sized)

    def _argument(self, tensor: Any) -> Any:
        """What a recorded call holds for one argument.

        A small constant such as a prior is copied: autograd would not have saved it, so it may change before backward.
        """
        if not isinstance(tensor, Tensor):
            return tensor
        if isinstance(tensor, DeferredTensor):
            return tensor.call
        if not self._calls or tensor.requires_grad:
            return Operand(tensor)
        is_small = tensor.dim() == 1 or tensor.numel() <= self._calls[0].own_operands[0].held.numel()
        return Operand(tensor.clone(), is_private=True) if is_small else Operand(tensor)

    def _defer(self, call: RecordedCall, layout: TensorLayout) -> Tensor:
        call.layout = layout
        call.add_placeholder()
        tensor = without_storage(DeferredTensor, layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
        tensor.logits, tensor.call = self, call
        tensor.follow(call.placeholder)
        self._members.append(weakref.ref(tensor, self._member_died))
        return tensor

    def _held_members(self) -> list[DeferredTensor]:
        return [member for reference in self._members if (member := reference()) is not None]

    def _member_died(self, reference: object) -> None:
        if self.is_lasting and not self._held_members():
            self._release()

    def _release(self) -> None:
        calls, self._calls, self._members = self._calls, [], []
        for call in calls:
            call.release()

    def outlive_call(self, on_early_read: Callable[[int], None]) -> None:
        """As the model returns: leaves those that are still held unmade, if their loss has run in tiles.

        Nothing watches for writes after the call, so they take copies of their operands, which go when they go.
        """
        members = self._held_members()
        needed = dict.fromkeys(call for member in members for call in member.call.chain)
        operands = [operand for call in needed for operand in call.own_operands]
        if not (members and self.record.runs) or self.is_in_graph != self._is_training:
            return
        if any(operand.has_changed for operand in operands):
            return
        if sum(operand.held.nbytes for operand in operands) > self.record.whole_bytes(with_backward=False):
            return
        for operand in operands:
            operand.freeze()
        for call in set(self._calls).difference(needed):
            call.release()
        self._calls, self.is_lasting = list(needed), True
        if self._is_training and (node := self._calls[0].placeholder.grad_fn) is not None:
            self._on_early_read = on_early_read
            node.register_prehook(functools.partial(_reached_by_backward, weakref.ref(self)))

    def make_real(self, reason: str) -> None:
        """Computes those that something still holds.

        If no autograd node takes their placeholders yet, they get the very history that they would have had.
        """
        members = self._held_members()
        results: dict[RecordedCall, Tensor] = {}
        with _with_history(self._is_training and not self.is_in_graph):
            for call in dict.fromkeys(call for member in members for call in member.call.chain):
                results[call] = call.apply_as_recorded(results)
        with _with_history(True), without_torch_function():
            for member in members:
                self.record.reason = reason
                member.made = member.call.fill(results) if self.is_in_graph else results[member.call]
                version = version_of(member)
                member.follow(member.made)
                set_version_counter(member, version)  # its values are as they were, and a checkpoint may have saved it
            operands = [operand for call in results for operand in call.own_operands]
            check_in_backward(operands, (member.made for member in members if member.made is not None))
        self._release()
        if members and (on_read := self._on_early_read) is not None:
            on_read(sum(result.nbytes for call, result in results.items() if call.base is None))

    def note_as_input(self) -> None:
        """Notes that an autograd node may be taking one of them as an input."""
        self.is_in_graph = self.is_open and self._is_training

    def forget_reader(self) -> None:
        self._on_early_read = None

    def end_call(self) -> None:
        """Ends the recording, even after an error. A placeholder and its call form a cycle that Python cannot see."""
        if not self.is_lasting:
            self.is_open = self.is_in_graph = False
            for call in self._calls:
                call.drop_placeholder()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Records a call or runs it in tiles. If it can do neither, it makes the logits and gives NotImplemented."""
        call, results = self._record(function, args, kwargs)
        if results is not None and results.is_base:
            return next(member for ref in self._members if (member := ref()) is not None and member.call is call.base)
        reason = f"{_name(function)} needs them whole"
        if any(operand.has_changed for operand in call.operands):
            reason = "a tensor that they come from was changed before the loss"
        elif results is not None and all(layout.device == self._device for layout in results.layouts):
            if sum(math.prod(layout.shape) for layout in results.layouts) * NARROWER > self.record.elements:
                if results.container is None and (torch.is_grad_enabled() == self._is_training or self.is_lasting):
                    return self._defer(call, results.layouts[0])
            elif call.base is None:  # a write to a view has to reach the logits
                is_budgeted = self._is_training and scope.current.budget is not None
                if isinstance(tiled := tile_chain(call, self.record.no_skipping is None, is_budgeted), TiledChain):
                    differentiable = [layout.requires_grad for layout in results.layouts]
                    self.record.runs.append(run := TiledRun(tiled))
                    self.is_in_graph |= any(differentiable)
                    made = run_tiled(call, run, differentiable, self._copies)
                    return made[0] if results.container is None else results.container(made)
                reason = tiled
        self.make_real(reason)
        return NotImplemented


def _reached_by_backward(reference: weakref.ref[Logits], gradients: object) -> None:
    if (logits := reference()) is not None:
        logits.forget_reader()


@contextlib.contextmanager
def _with_history(is_grad_enabled: bool) -> Iterator[None]:
    """Lets recorded calls run as they would have when they were made, whatever the call that now needs them."""
    # A checkpoint that is running now will not compute them again, so it must not see them.
    unseen = without_saved_tensor_hooks() if scope.current.region is None else unobserved()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled), unseen:
        yield


def _name(function: Any) -> str:
    """A property's getter has its property's name."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


class DeferredTensor(Tensor):
    """A tensor with no storage. Once it is real, it passes every call on to that tensor."""

    logits: Logits
    call: RecordedCall
    made: Tensor | None = None
    node: Any = None  # the `grad_fn` that recut gave it
    followed: Any = None  # the `grad_fn` to which `node` passes its gradient

    @property
    def is_lasting(self) -> bool:
        """Whether it is still unmade after its model's call."""
        return self.made is None and self.logits.is_lasting

    def computed(self, reason: str) -> Tensor:
        """The real tensor."""
        with without_torch_function():
            if id(self.grad_fn) != id(self.node):
                raise ReplayError(
                    "an autograd Function has marked the logits as written in place before recut had computed them. "
                    'Give it logits.clone(), or set rewrites="none".'
                )
            self.logits.make_real(reason)
        assert self.made is not None
        if self.made.grad_fn is not self.followed and self.node is not None:
            self.node.is_stale = True  # it was written through another tensor, and a Function may be reading it now
        return self.made

    def follow(self, tensor: Tensor) -> None:
        """Sends this tensor's gradient to another. It gets one only as an input of an autograd Function or of C++."""
        with without_torch_function():
            if tensor.grad_fn is not self.followed and torch.is_grad_enabled():
                _Following.apply(self, tensor)
                self.node, self.followed = self.grad_fn, tensor.grad_fn

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        given = tree_leaves((args, kwargs))
        own = [one for one in given if isinstance(one, DeferredTensor)]
        for tensor in own if is_in_function_forward() else ():
            tensor.logits.note_as_input()
        if own and own[0].logits.is_open and all(one.made is None and one.logits is own[0].logits for one in own):
            with without_torch_function():
                if name in _METADATA.split():
                    return func(*args, **kwargs)
                others = [one for one in given if type(one) is not cls]
                if own[0].is_lasting and name == "register_hook" and any(map(is_sharding_code, calling_frames(None))):
                    return own[0].call.placeholder.register_hook(*args[1:])
                is_cast = name in _CASTS.split() and not tensors_in(others)
                is_recorded = is_cast if own[0].is_lasting else name in _ROW_WISE.split()
                if is_recorded and "out" not in kwargs and may_defer(others):
                    result = own[0].logits.call(func, args, kwargs)
                    if result is not NotImplemented:
                        return result
        args, kwargs = _real_arguments(func, args, kwargs)
        result = func(*args, **kwargs)
        for tensor in own:  # which the call may have written in place
            assert tensor.made is not None
            tensor.follow(tensor.made)
        return result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, DeferredTensor):
                tensor.logits.note_as_input()
        with torch.overrides.enable_reentrant_dispatch():  # autograd is off here, and the real tensors need it
            args, kwargs = _real_arguments(func, args, kwargs or {})
        return func(*args, **kwargs)


def real_parts(tensor: Tensor) -> list[Tensor]:
    """A tensor itself or, for logits that are still unmade after their model's call, the copies that they hold."""
    if isinstance(tensor, DeferredTensor) and tensor.is_lasting:
        return [operand.held for operand in tensor.call.operands]
    return [tensor]


def _real_arguments(function: Any, args: Any, kwargs: Any) -> Any:
    reason = f"{_name(function)} is not known to work row by row"
    return tree_map_only(DeferredTensor, lambda tensor: tensor.computed(reason), (args, kwargs))


def may_defer(arguments: Iterable[Any]) -> bool:
    """Whether a call can be recorded. One that a checkpoint will repeat must run the same way both times."""
    is_plain = all(_is_dense(value) or isinstance(value, _CONSTANTS) for value in arguments)
    return is_plain and scope.current.region is None and current_saved_tensors_hooks() is None


def _is_dense(value: Any) -> bool:
    """A sparse tensor has no storage, and nor has one inside `vmap`."""
    return type(value) in PLAIN_TYPES and storage_key(value) != 0


class _Following(torch.autograd.Function):
    """Gives a deferred tensor the history of its placeholder, or of its real one."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, made: Tensor) -> Tensor:
        ctx.is_stale = False
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(deferred)
        return deferred

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[None, Tensor | None]:
        if tangent is not None and ctx.is_stale:
            raise ReplayError(
                "the logits were written in place through a view, and also given to an autograd Function. "
                'Give it logits.clone(), or set rewrites="none".'
            )
        return None, tangent
