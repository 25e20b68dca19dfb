"""Wraps a call as a region, with the kind of wrapper that it turns out to need."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from recut import scope
from recut.compat.frames import DynamoContext
from recut.errors import OptionError
from recut.runtime.replay.abandoned import sweep_if_piling_up
from recut.runtime.replay.contexts import Contexts
from recut.runtime.replay.reentrant import reenter
from recut.runtime.replay.region_call import RegionCall, RegionConfig

_calls = 0


def calls_wrapped() -> int:
    """How many calls have had a wrapper so far."""
    return _calls


def wrap(region: RegionConfig, dynamo: DynamoContext, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function as a region. Inside another region, the wider one has it."""
    if not torch.is_grad_enabled() or scope.current.region is not None:
        context_fn = region.context_fn if torch.is_grad_enabled() else None
        with contextlib.nullcontext() if context_fn is None else Contexts(context_fn).forward:
            return dynamo.call(function, args, kwargs)
    global _calls
    _calls += 1
    sweep_if_piling_up(region.name)
    call = RegionCall(region, dynamo, function, args, kwargs)
    with (
        recorder.wrapping(call) if (recorder := scope.forward_recorder()) else contextlib.nullcontext(),
        contextlib.closing(call),
    ):
        result = call.forward()
        if call.has_opaque_transport:
            check_opaque(region)
        if call.has_private_graph and region.chained:
            raise OptionError(
                f'chunk cannot hold {region.name}, which builds a graph of its own. Use policy="per_block".'
            )
        if call.contexts is not None and call.contexts.has_modes and call.is_reentrant:
            raise OptionError(
                f"{region.name} needs a reentrant wrapper, for an opaque transport or a graph of its own, and a "
                "dispatch mode from context_fn could give its replay results of another pass. Drop context_fn."
            )
        return reenter(call, result) if call.is_reentrant else result


def check_opaque(region: RegionConfig) -> None:
    """Refuses the ways of wrapping that an opaque transport rules out."""
    if region.chained:
        raise OptionError(
            f"chunk cannot hold {region.name}: it calls DeepEP or another opaque transport, whose handles are valid "
            'for one pass only. Use policy="per_block".'
        )
    if region.reentrant is False:
        raise OptionError(
            f"reentrant=False cannot replay {region.name}: it calls DeepEP or another opaque transport, which may "
            'deliver rows in another order each time. Use reentrant="auto".'
        )
    if region.saves_transport:
        raise OptionError(
            f"{region.name} calls DeepEP or another opaque transport, which this region must leave outside. Name the "
            'module that only computes with structure={"experts": "<glob>"}, or use policy="per_block".'
        )
