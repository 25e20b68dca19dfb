"""Megatron-LM: its RNG tracker, and the metrics that its layers add to in forward."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from recut.integrations.base import StateHook, attribute_hook

_RANDOM = ("megatron.core.tensor_parallel.random", "megatron.core.tensor_parallel")
_TRACKER = "_CUDA_RNG_STATE_TRACKER"
# Each one's module, its class if it has one, and its name. Layers write them whenever gradients are enabled.
_METRICS = (
    ("megatron.core.transformer.moe.moe_logging", None, "_MOE_METRICS_TRACKER"),
    ("megatron.core.transformer.moe.moe_utils", None, "_MOE_LAYER_WISE_LOGGING_TRACKER"),
    ("megatron.core.transformer.experimental_attention_variant.dsa", "DSAIndexerLossLoggingHelper", "tracker"),
    ("megatron.core.transformer.multi_token_prediction", "MTPLossLoggingHelper", "tracker"),
)


def state_hooks() -> Iterator[StateHook]:
    """The hooks for as much of Megatron as is loaded."""
    if (tracker := _rng_tracker()) is not None:
        # The tracker is itself part of the state, so that the name of the open fork is rewound with it.
        yield StateHook(lambda: (tracker, tracker.get_states()), lambda state: tracker.set_states(dict(state[1])))
    for module, helper, name in _METRICS:
        owner = sys.modules.get(module)
        owner = owner if helper is None else getattr(owner, helper, None)
        if hasattr(owner, name):
            yield attribute_hook(owner, name, follows_effects=False)


def _rng_tracker() -> Any:
    """The getter makes a tracker with default settings if there is none, so the global is read where it exists."""
    for module in filter(None, map(sys.modules.get, _RANDOM)):
        if hasattr(module, _TRACKER):
            return getattr(module, _TRACKER)
        if hasattr(module, "get_cuda_rng_tracker"):
            return module.get_cuda_rng_tracker()
    return None
