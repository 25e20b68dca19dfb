"""Calls of PyTorch's functions that have been recorded instead of run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.deferring import tensor_version
from recut.errors import ReplayError
from recut.ops import tensors_in


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One call. In its arguments, each deferred tensor is the call that makes it."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: tuple[str, torch.dtype, bool]  # the device type, the dtype, and whether it was on
    versions: tuple[int, ...]  # of its real tensors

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

    def run(self, leaves: Sequence[Tensor]) -> Any:
        """Runs the whole chain on other tensors in the place of its leaves."""
        values: dict[int, Any] = dict(zip(map(id, self.leaves()), leaves, strict=True))
        for call in self.chain():
            values[id(call)] = call.apply(lambda it: values[id(it)])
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
        with torch.enable_grad():
            own = [it.view_as(it) for it in leaves]  # one leaf may come from another, as with tied weights
            pairs = zip(tree_leaves(self.run(own)), tangents, strict=True)
            results, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        wanted = [it for it in own if it.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, given, create_graph=creates_graph, allow_unused=True))
        return [next(found) if it.requires_grad else None for it in own]
