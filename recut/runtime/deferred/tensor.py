"""The tensor that a head returns in the place of its logits."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import current_saved_tensors_hooks
from recut.compat.deferring import (
    is_in_function_forward,
    new_fake_mode,
    unobserved,
    without_saved_tensor_hooks,
    without_storage,
    without_torch_function,
)
from recut.compat.frames import never_compiled
from recut.compat.tensors import PLAIN_TYPES, set_version_counter, storage_key, version_of
from recut.errors import ReplayError
from recut.passes.tiling.region import NARROWER
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import CopyOnWrite, Operand, check_in_backward
from recut.runtime.deferred.tiled import TiledChain, run_tiled, tile_chain

# The functions that are recorded, by name. They draw nothing and write nothing, and most work row by row.
_ROW_WISE = (
    "view reshape flatten unflatten contiguous squeeze unsqueeze transpose permute movedim detach clone __getitem__ "
    "float double bfloat16 half to type_as add sub mul div true_divide neg pow square exp log tanh sigmoid clamp "
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__ __pow__ masked_fill softmax log_softmax "
    "logsumexp gather take_along_dim sum mean amax max argmax topk cross_entropy nll_loss"
)
_METADATA = (
    "shape size dim ndim numel dtype device is_cuda is_cpu layout requires_grad is_floating_point is_contiguous "
    "stride element_size is_sparse is_nested __len__"
)
_CONSTANTS = (int, float, str, slice, type(None), type(...), torch.dtype, torch.device, torch.Size, torch.memory_format)


class Logits:
    """One product's result, and the deferred tensors that come from it.

    They become real all at once, so that a later write to one of them reaches just the others that it should.
    """

    def __init__(self, path: str, count: int, copies: CopyOnWrite) -> None:
        self.path, self.count = path, count  # the module that makes them, and their elements
        self.tiled: list[TiledChain] = []
        self.reason = ""  # why they became real, if they did
        self.is_in_graph = False  # an autograd node takes one of their placeholders as an input
        self.is_open = True  # calls on them may still be recorded
        self._copies, self._fake_mode = copies, new_fake_mode()
        self._calls: list[RecordedCall] = []
        self._members: list[weakref.ref[DeferredTensor]] = []

    def record(self, function: Any, args: Any, kwargs: Any, device: torch.device) -> tuple[RecordedCall, Any]:
        """A call, and its result on fake tensors."""
        arguments = tree_map_only(Tensor, self._argument, (args, kwargs))
        self._calls.append(call := RecordedCall(function, arguments, device))
        self._copies.protect(operand.held for operand in call.own_operands)
        fakes = {one.call: one.fake for one in tree_leaves((args, kwargs)) if isinstance(one, DeferredTensor)}
        with unobserved(), self._fake_mode:
            fake = call.apply(lambda one: fakes[one] if one in fakes else self._fake_mode.from_tensor(one.tensor))
        if isinstance(fake, Tensor):
            call.base = next((source for source in fakes if storage_key(fakes[source]) == storage_key(fake)), None)
        return call, fake

    def _argument(self, tensor: Tensor) -> Operand | RecordedCall:
        """Autograd would not have saved a constant such as a prior, so it may be updated before backward."""
        if isinstance(tensor, DeferredTensor):
            return tensor.call
        if not self._calls or tensor.requires_grad:
            return Operand(tensor)
        is_small = tensor.dim() == 1 or tensor.numel() <= self._calls[0].own_operands[0].held.numel()
        return Operand(tensor.clone(), is_private=True) if is_small else Operand(tensor)

    def defer(self, call: RecordedCall, fake: Tensor) -> Tensor:
        call.add_placeholder(fake)
        tensor = without_storage(DeferredTensor, fake)
        tensor.logits, tensor.call, tensor.fake = self, call, fake
        tensor.follow(call.placeholder)
        self._members.append(weakref.ref(tensor))
        return tensor

    def make_real(self, reason: str) -> None:
        """Computes those that something still holds.

        If no autograd node takes their placeholders yet, they get the very history that they would have had.
        """
        members = [member for reference in self._members if (member := reference()) is not None]
        results: dict[RecordedCall, Tensor] = {}
        with _with_history(not self.is_in_graph):
            for call in dict.fromkeys(call for member in members for call in member.call.chain):
                results[call] = call.apply_as_recorded(results)
        with _with_history(True), without_torch_function():
            for member in members:
                self.reason = reason
                member.made = member.call.fill(results) if self.is_in_graph else results[member.call]
                version = version_of(member)
                member.follow(member.made)
                set_version_counter(member, version)  # its values are as they were, and a checkpoint may have saved it
            operands = [operand for call in results for operand in call.own_operands]
            check_in_backward(operands, (member.made for member in members if member.made is not None))
        for call in self._calls:
            call.release()
        self._calls, self._members = [], []

    def abandon(self) -> None:
        """Ends the recording, even after an error. A placeholder and its call form a cycle that Python cannot see."""
        self.is_open = self.is_in_graph = False
        for call in self._calls:
            call.drop_placeholder()

    def call(self, function: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
        """Records a call or runs it in tiles. If it can do neither, it makes the logits and gives NotImplemented."""
        try:
            call, fake = self.record(function, args, kwargs, device)
        except (RuntimeError, ValueError, IndexError):  # its shape depends on data, or the real call will raise too
            call, fake = None, None
        for given in tree_leaves((args, kwargs)):
            if isinstance(given, DeferredTensor) and fake is given.fake:  # as from `float()` of floats
                return given
        results = tree_leaves(fake)
        reason = f"{_name(function)} needs them whole"
        if call is not None and any(operand.has_changed for operand in call.operands):
            reason = "a tensor that they come from was changed before the loss"
        elif call is not None and all(isinstance(one, Tensor) and one.device == device for one in results):
            if sum(one.numel() for one in results) * NARROWER > self.count:
                if isinstance(fake, Tensor) and torch.is_grad_enabled():
                    return self.defer(call, fake)
            elif call.base is None:  # a write to a view has to reach the logits
                if isinstance(tiled := tile_chain(call), TiledChain):
                    differentiable = [one.requires_grad for one in results]
                    self.tiled.append(tiled)
                    self.is_in_graph |= any(differentiable)
                    made = run_tiled(call, tiled, differentiable, self._copies)
                    return made[0] if isinstance(fake, Tensor) else type(fake)(made)
                reason = tiled
        self.make_real(reason)
        return NotImplemented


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
    fake: Tensor
    made: Tensor | None = None
    node: Any = None  # the `grad_fn` that recut gave it
    followed: Any = None  # the `grad_fn` to which `node` passes its gradient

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
        own = [it for it in given if isinstance(it, DeferredTensor)]
        for tensor in own if is_in_function_forward() else ():
            tensor.logits.is_in_graph = tensor.logits.is_open
        if own and own[0].logits.is_open and all(one.made is None and one.logits is own[0].logits for one in own):
            with without_torch_function():
                if name in _METADATA.split():
                    return func(*args, **kwargs)
                if (
                    name in _ROW_WISE.split()
                    and "out" not in kwargs
                    and may_defer(it for it in given if type(it) is not cls)
                ):
                    result = own[0].logits.call(func, args, kwargs, own[0].device)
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
                tensor.logits.is_in_graph = tensor.logits.is_open
        with torch.overrides.enable_reentrant_dispatch():  # autograd is off here, and the real tensors need it
            args, kwargs = _real_arguments(func, args, kwargs or {})
        return func(*args, **kwargs)


def _real_arguments(function: Any, args: Any, kwargs: Any) -> Any:
    reason = f"{_name(function)} is not known to work row by row"
    return tree_map_only(DeferredTensor, lambda it: it.computed(reason), (args, kwargs))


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
