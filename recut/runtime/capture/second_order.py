"""Gradients of a captured block that can be differentiated again.

Its saved tensors have no history, so Dynamo's graph runs once more under autograd. That repeats no Python effect.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from recut.compat.tensors import is_capturing, is_tensor
from recut.ops.generators import default_generators

# How far two correct gradients may be apart, in units of their dtype's precision or else of BF16's under autocast.
_ROUNDING = 16
_LEAST_TOLERANCE = 1e-3


class ForwardSettings(NamedTuple):
    """What a block's forward depended on besides its arguments."""

    autocast: Mapping[str, torch.dtype]
    rng_states: Sequence[tuple[Any, Tensor]]  # each generator with its state

    @staticmethod
    def now(args: Sequence[Any], draws: bool) -> ForwardSettings:
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        devices = {value.device for value in args if is_tensor(value)} if draws else ()
        generators = (
            generator for device in devices if not is_capturing(device) for generator in default_generators(device)
        )
        return ForwardSettings(autocast, [(generator, generator.get_state()) for generator in generators])

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            for generator, state in self.rng_states:
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield


def differentiate_again(
    module: fx.GraphModule,
    args: Sequence[Any],
    written: Sequence[int],
    settings: ForwardSettings,
    arrived: Mapping[int, Any],
    node: Any,
    plain: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...] | None:
    """What a block's autograd node should give, with a graph. `arrived` has its results' gradients by position.

    `plain` is what the node gave without one. If the two differ, something has changed since forward, and this is None.
    """
    # With aliases, a weight that an earlier block also reads gets only this block's share.
    aliases = {at: value.view_as(value) for at, value in enumerate(args) if is_tensor(value) and value.requires_grad}
    inputs = [aliases.get(at, value) for at, value in enumerate(args)]
    with settings.restored():
        results = module(*(value.clone() if at in written else value for at, value in enumerate(inputs)))
    roots, given = [results[at] for at in arrived], list(arrived.values())
    found = torch.autograd.grad(roots, list(aliases.values()), given, create_graph=True, allow_unused=True)
    by_edge = {get_gradient_edge(args[at])[:2]: gradient for at, gradient in zip(aliases, found, strict=True)}
    gradients = []
    scale = max((gradient.detach().abs().float().norm() for gradient in plain if gradient is not None), default=0)
    for edge, expected in zip(node.next_functions, plain, strict=True):
        gradient = by_edge.get(edge) if expected is not None else None
        if expected is not None and not _is_close(gradient, expected, scale, settings):
            return None
        gradients.append(expected if gradient is None else gradient)
    return tuple(gradients)


def _is_close(gradient: Tensor | None, expected: Tensor, scale: Any, settings: ForwardSettings) -> bool:
    precision = max(torch.finfo(dtype).eps for dtype in (expected.dtype, *settings.autocast.values()))
    difference = (expected if gradient is None else gradient - expected).detach().abs().float().norm()
    return not bool(difference > max(_LEAST_TOLERANCE, _ROUNDING * precision) * scale)
