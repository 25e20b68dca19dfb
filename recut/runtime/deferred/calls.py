"""Calls of PyTorch's functions that have been recorded instead of run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import pending_gradient_hooks
from recut.compat.deferring import tensor_version
from recut.compat.tensors import running_backward
from recut.errors import ReplayError
from recut.ops import tensors_in


class LateTensor:
    """The result of a call, made real. A loss that was computed from the call's record does not pass through it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.hooks = weakref.ref(tensor), pending_gradient_hooks(tensor)
        self._reached_in: int | None = None  # the latest backward that gave it a gradient
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(lambda _: self.note_gradient())

    def note_gradient(self) -> None:
        """Raises if its gradient comes in parts, because a hook must get their sum."""
        if self.hooks and self._reached_in == running_backward():
            raise ReplayError(
                "a hook on the logits needs their whole gradient, but recut computes that of each loss by itself. "
                'Register the hook before the first loss is computed, or set rewrites="none".'
            )
        self._reached_in = running_backward()

    @property
    def is_watched(self) -> bool:
        return bool(self.hooks) or ((tensor := self.tensor()) is not None and tensor.retains_grad)

    def watch(self, gradient: Tensor) -> Tensor:
        """Does with the loss's gradient what autograd would have, had the loss been computed from this tensor."""
        for hook in list(self.hooks.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        if (tensor := self.tensor()) is not None and tensor.retains_grad:
            tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad + gradient
        return gradient


@dataclass(eq=False)
class RecordedCall:
    """One call. In its arguments, each deferred tensor is the call that makes it."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: tuple[str, torch.dtype, bool]  # the device type, the dtype, and whether it was on
    versions: tuple[int, ...]  # of its real tensors
    late: LateTensor | None = None

    @staticmethod
    def of(function: Callable[..., Any], arguments: Any, device: torch.device) -> RecordedCall:
        autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        return RecordedCall(function, arguments, autocast, tuple(map(tensor_version, tensors_in(arguments))))

    def chain(self) -> list[RecordedCall]:
        """The calls that this one needs, and then itself."""
        earlier = (
            it for source in tree_leaves(self.arguments) if isinstance(source, RecordedCall) for it in source.chain()
        )
        return [*dict.fromkeys(earlier), self]

    def leaves(self) -> list[Tensor]:
        """The real tensors that the chain reads, each once."""
        return list({id(it): it for call in self.chain() for it in tensors_in(call.arguments)}.values())

    def check_unchanged(self) -> None:
        if any(call.versions != tuple(map(tensor_version, tensors_in(call.arguments))) for call in self.chain()):
            raise ReplayError(
                "a tensor from which the logits come was written in place before recut had computed them. "
                'Write to a copy of it, or set rewrites="none".'
            )

    def apply(self, value_of: Callable[[Any], Any]) -> Any:
        """Runs the call, on what `value_of` gives for each tensor and each earlier call among its arguments."""
        args, kwargs = tree_map_only((Tensor, RecordedCall), value_of, self.arguments)
        with torch.autocast(*self.autocast, cache_enabled=False):
            return self.function(*args, **kwargs)

    @property
    def is_watched(self) -> bool:
        """Whether something waits for the gradient of a tensor in the chain."""
        return any(call.late is not None and call.late.is_watched for call in self.chain())

    def run(self, leaves: Sequence[Tensor], is_watched: bool = False) -> Any:
        """Runs the whole chain on other tensors in the place of its leaves."""
        values: dict[int, Any] = dict(zip(map(id, self.leaves()), leaves, strict=True))
        for call in self.chain():
            values[id(call)] = call.apply(lambda it: values[id(it)])
            if is_watched and call.late is not None:
                values[id(call)].register_hook(call.late.watch)
        return values[id(self)]

    def signature(self) -> str:
        """Text that is equal for chains that trace to the same graph."""
        chain, leaves = self.chain(), self.leaves()
        numbers = {id(it): f"#{at}" for at, it in enumerate([*leaves, *chain])}
        calls = [
            (
                call.function,
                call.autocast,
                tree_map_only((Tensor, RecordedCall), lambda it: numbers[id(it)], call.arguments),
            )
            for call in chain
        ]
        layouts = [(it.shape, it.stride(), it.dtype, it.device, it.requires_grad) for it in leaves]
        return repr((calls, layouts, torch.is_grad_enabled()))

    def gradients(self, leaves: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """In backward: the leaves' gradients, by running the chain whole. They have a graph if backward makes one."""
        creates_graph = torch.is_grad_enabled()
        for call in self.chain():
            if call.late is not None:
                call.late.note_gradient()
        with torch.enable_grad():
            own = [it.view_as(it) for it in leaves]  # one leaf may come from another, as with tied weights
            pairs = zip(tree_leaves(self.run(own, is_watched=True)), tangents, strict=True)
            results, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        wanted = [it for it in own if it.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, given, create_graph=creates_graph, allow_unused=True))
        return [next(found) if it.requires_grad else None for it in own]
