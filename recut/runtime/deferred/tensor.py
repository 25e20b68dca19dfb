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
    new_fake_mode,
    unobserved,
    without_saved_tensor_hooks,
    without_storage,
    without_torch_function,
)
from recut.compat.frames import never_compiled
from recut.compat.tensors import PLAIN_TYPES
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.passes.tiling.region import NARROWER
from recut.runtime.deferred.calls import LateTensor, RecordedCall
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

    def __init__(self, path: str, count: int) -> None:
        self.path, self.count = path, count  # the module that makes them, and their elements
        self.tiled: list[TiledChain] = []
        self.reason = ""  # why they became real, if they did
        self._members: list[weakref.ref[DeferredTensor]] = []
        self._fake_mode = new_fake_mode()

    def record(self, function: Any, args: Any, kwargs: Any, device: torch.device) -> tuple[RecordedCall, Any]:
        """A call, and its result on fake tensors."""
        call = RecordedCall.of(function, tree_map_only(DeferredTensor, lambda it: it.call, (args, kwargs)), device)
        fakes = {id(it.call): it.fake for it in tree_leaves((args, kwargs)) if isinstance(it, DeferredTensor)}
        with unobserved(), self._fake_mode:
            return call, call.apply(lambda it: fakes[id(it)] if id(it) in fakes else self._fake_mode.from_tensor(it))

    def defer(self, call: RecordedCall, fake: Tensor) -> Tensor:
        with torch.set_grad_enabled(fake.requires_grad):
            tensor: DeferredTensor = _Deferring.apply(call, fake.detach(), *call.leaves())
        tensor.logits, tensor.call, tensor.fake, tensor.node = self, call, fake, tensor.grad_fn
        self._members.append(weakref.ref(tensor))
        return tensor

    def make_real(self, reason: str) -> None:
        """Computes those that something still holds."""
        members = [it for reference in self._members if (it := reference()) is not None]
        self._members, values = [], dict[int, Any]()
        for member in members:
            self.reason = reason
            member.call.check_unchanged()
            with _with_history():
                for call in member.call.chain():
                    if id(call) not in values:
                        values[id(call)] = call.apply(lambda it: values.get(id(it), it))
            member.made = made = values[id(member.call)]
            member.made_node = made.grad_fn
            if made.requires_grad:
                member.call.late = LateTensor(made)

    def call(self, function: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
        """Records a call or runs it in tiles. If it can do neither, it makes the logits and gives NotImplemented."""
        try:
            call, fake = self.record(function, args, kwargs, device)
        except RuntimeError:  # its shape depends on data, or it is wrong, which the real call will say
            call, fake = None, None
        results = tree_leaves(fake)
        reason = f"{_name(function)} needs them whole"
        if call is not None and all(isinstance(it, Tensor) and it.device == device for it in results):
            if sum(it.numel() for it in results) * NARROWER > self.count:
                if isinstance(fake, Tensor) and torch.is_grad_enabled():
                    return self.defer(call, fake)
            elif not _may_be_view(function, args):  # a write to a view has to reach the logits
                if isinstance(tiled := tile_chain(call), TiledChain):
                    call.check_unchanged()
                    self.tiled.append(tiled)
                    made = run_tiled(call, tiled, [it.requires_grad for it in results])
                    return made[0] if isinstance(fake, Tensor) else type(fake)(made)
                reason = tiled
        self.make_real(reason)
        return NotImplemented


@contextlib.contextmanager
def _with_history() -> Iterator[None]:
    """Lets recorded calls run as they would have when they were made, whatever the call that now needs them."""
    # A checkpoint that is running now will not compute them again, so it must not see them.
    unseen = without_saved_tensor_hooks() if scope.current.region is None else unobserved()
    with torch.inference_mode(False), torch.enable_grad(), unseen:
        yield


def _may_be_view(function: Any, args: Any) -> bool:
    """Indexing may be, unless it picks one element of each row with two index tensors."""
    return _name(function) == "__getitem__" and len(tensors_in(args[1:])) < 2


def _name(function: Any) -> str:
    """A property's getter has its property's name."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


class DeferredTensor(Tensor):
    """A tensor with no storage. Once it is real, it passes every call on to that tensor."""

    logits: Logits
    call: RecordedCall
    fake: Tensor
    node: Any  # the `grad_fn` that recut gave it
    made: Tensor | None = None
    made_node: Any = None  # the `grad_fn` of `made` that `node` stands for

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
        if self.made.grad_fn is not self.made_node and self.node is not None:
            self.node.is_stale = True  # it was written through another tensor, and a Function may be reading it now
        return self.made

    def follow_write(self) -> None:
        """After a write in place, sends this tensor's gradient to the real one, whose history has the write."""
        if self.made is not None and self.made.grad_fn is not self.made_node and torch.is_grad_enabled():
            with without_torch_function():
                _Following.apply(self, self.made)
                self.node, self.made_node = self.grad_fn, self.made.grad_fn

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        given = tree_leaves((args, kwargs))
        own = [it for it in given if isinstance(it, DeferredTensor)]
        if own and all(it.made is None and it.logits is own[0].logits for it in own):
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
        for tensor in own:
            tensor.follow_write()
        return result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.overrides.enable_reentrant_dispatch():  # autograd is off here, and the real tensors need it
            args, kwargs = _real_arguments(func, args, kwargs or {})
        return func(*args, **kwargs)


def _real_arguments(function: Any, args: Any, kwargs: Any) -> Any:
    reason = f"{_name(function)} is not known to work row by row"
    return tree_map_only(DeferredTensor, lambda it: it.computed(reason), (args, kwargs))


def may_defer(arguments: Iterable[Any]) -> bool:
    """Whether a call can be recorded. One that a checkpoint will repeat must run the same way both times."""
    is_plain = all(type(it) in PLAIN_TYPES or isinstance(it, _CONSTANTS) for it in arguments)
    return is_plain and scope.current.region is None and current_saved_tensors_hooks() is None


class _Deferring(torch.autograd.Function):
    """Gives a deferred tensor a history, for the one use that it cannot see: as an input of an autograd Function."""

    @staticmethod
    def forward(ctx: Any, call: RecordedCall, fake: Tensor, *leaves: Tensor) -> Tensor:
        ctx.call, ctx.is_stale = call, False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*leaves)
        return without_storage(DeferredTensor, fake)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if tangent is None:
            return (None,) * len(ctx.needs_input_grad)
        _check_current(ctx)
        return None, None, *ctx.call.gradients(ctx.saved_tensors, [tangent])


class _Following(torch.autograd.Function):
    """Gives a deferred tensor the history of its real one."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, made: Tensor) -> Tensor:
        ctx.is_stale = False
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(deferred)
        return deferred

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[None, Tensor | None]:
        if tangent is not None:
            _check_current(ctx)
        return None, tangent


def _check_current(ctx: Any) -> None:
    if ctx.is_stale:
        raise ReplayError(
            "the logits were written in place through a view, and also given to an autograd Function. "
            'Give it logits.clone(), or set rewrites="none".'
        )
