"""The tensor that a head returns in the place of its logits."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import current_saved_tensors_hooks
from recut.compat.deferring import is_in_function_forward, without_storage, without_torch_function
from recut.compat.frames import calling_frames, never_compiled
from recut.compat.tensors import PLAIN_TYPES, storage_key
from recut.errors import ReplayError
from recut.integrations import is_sharding_code
from recut.ops import tensors_in
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.functions import CASTS, METADATA, ROW_WISE, as_masked_fill, function_name, out_of_place
from recut.runtime.deferred.logits import Logits
from recut.runtime.deferred.operands import TensorLayout

# In the name of a hook.
_REPLAYING, OFFLOADING = re.compile("checkpoint|recomput|remat"), re.compile("save_on_cpu|activation_offloading")
_CONSTANTS = (int, float, str, slice, type(None), type(...), torch.dtype, torch.device, torch.Size, torch.memory_format)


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
            if self.made is None and self.call.is_narrow:
                self.logits.finish_rows()
            elif self.made is None:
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
        kwargs = kwargs or {}
        own = [one for one in tree_leaves((args, kwargs)) if isinstance(one, DeferredTensor)]
        for tensor in own if is_in_function_forward() else ():
            tensor.logits.note_as_input()
        with without_torch_function():
            if (result := _recorded(func, args, kwargs, own)) is not NotImplemented:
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


def _recorded(function: Any, args: Any, kwargs: Any, own: Sequence[DeferredTensor]) -> Any:
    """A call's result, or NotImplemented if it needs real tensors."""
    name = function_name(function)
    if not (waiting := [one for one in own if one.made is None]) or not waiting[0].logits.is_open:
        return NotImplemented
    if name in METADATA:
        return function(*args, **kwargs)
    if name in ("register_hook", "_base") and any(map(is_sharding_code, calling_frames(None))):
        waiting[0].logits.note_as_input()
        return function(waiting[0].call.placeholder, *args[1:])
    if len({one.call.is_narrow for one in waiting}) > 1:
        for tensor in waiting:
            tensor.logits.finish_rows()
        return _recorded(function, args, kwargs, own)
    if len(waiting) < len(own):
        args, kwargs = tree_map_only(
            DeferredTensor, lambda one: one if one.made is None else one.computed(""), (args, kwargs)
        )
    is_method = bool(args) and type(args[0]) is DeferredTensor
    if name == "view_as" and is_method and len(args) == 2 and type(args[1]) is Tensor:
        return _recorded(Tensor.view, (args[0], *args[1].shape), {}, own) if args[1].dim() else NotImplemented
    if is_method and name == "__setitem__" and (fill := as_masked_fill(*args)) is not None:
        result = _recorded(Tensor.masked_fill_, (args[0], *fill), {}, own)
        return result if result is NotImplemented else None
    others = [one for one in tree_leaves((args, kwargs)) if type(one) is not DeferredTensor]
    is_written, logits = is_method and bool(out_of_place(name)), waiting[0].logits
    if logits.is_lasting and not logits.awaits_loss:  # a trainer may cast every output, and never read it
        is_recorded = name in CASTS and not tensors_in(others) and not waiting[0].call.is_narrow
    else:
        is_recorded = is_written or name in ROW_WISE
    if (
        not is_recorded
        or "out" in kwargs
        or kwargs.get("inplace")
        or not may_defer(others, logits.settings.outer_hooks)
    ):
        return NotImplemented
    if not all(one.logits is waiting[0].logits or waiting[0].logits.join(one.logits) for one in waiting):
        return NotImplemented
    if is_written:
        return args[0] if args[0].logits.write(args[0], function, args, kwargs) else NotImplemented
    return waiting[0].logits.call(function, args, kwargs)


def new_deferred(layout: TensorLayout) -> DeferredTensor:
    return without_storage(DeferredTensor, layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)


def real_parts(tensor: Tensor) -> list[Tensor]:
    """A tensor itself or, for logits that are still unmade after their model's call, the copies that they hold.

    If their loss is yet to come, backward will begin at the activations that they come from.
    """
    if not (isinstance(tensor, DeferredTensor) and tensor.is_lasting):
        return [tensor]
    roots = (one.tensor for one in tensor.call.operands if tensor.logits.awaits_loss and one.tensor.grad_fn is not None)
    return [*(operand.held for operand in tensor.call.operands), *roots]


def _real_arguments(function: Any, args: Any, kwargs: Any) -> Any:
    reason = f"{function_name(function)} is not known to work row by row"
    return tree_map_only(DeferredTensor, lambda tensor: tensor.computed(reason), (args, kwargs))


def may_defer(arguments: Iterable[Any], outer_hooks: object) -> bool:
    """Whether a call can be recorded. One that a checkpoint will repeat must run the same way both times.

    Any saved-tensor hooks may be a checkpoint's, unless they offload, or are the `outer_hooks` around the whole model.
    """
    if scope.current.region is not None or not all(_is_dense(one) or isinstance(one, _CONSTANTS) for one in arguments):
        return False
    if (hooks := current_saved_tensors_hooks()) is None:
        return True
    name = f"{getattr(hooks[0], '__module__', '')}.{getattr(hooks[0], '__qualname__', '')}"
    return not _REPLAYING.search(name) and (hooks == outer_hooks or bool(OFFLOADING.search(name)))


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
