"""What wrappers have to know about other training stacks. None of them is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from recut import compat
from recut.errors import OptionError

# OLMo-core's rowwise blocks lease their buffers until backward unless this is set.
_OLMO_SCRATCH = "_ep_no_sync_force_scratch_lifetime_buffers"
# Where it keeps buffers that take a collective to make, and that must survive from a replay to its backward.
BUFFER_ATTRIBUTES = frozenset(
    [
        "_deepep_v2_runtime",
        "_deepep_v2_runtime_cache",
        "_ep_no_sync_shared_pool",
        "_ep_no_sync_symm_cache",
        "_ep_no_sync_symm_lease_pools",
        "_ep_no_sync_static_buffer_cache",
        "_ep_no_sync_rowwise_fp8_static_buffer_cache",
    ]
)


def refuse_own_checkpointing(module: Any, name: str) -> None:
    """transformers' Trainer turns its own recompute on late, so this is asked at every call."""
    if getattr(module, "gradient_checkpointing", False) is True and module.training:
        raise OptionError(
            f"{name} has its own gradient checkpointing on, and would be recomputed twice. Call "
            "model.gradient_checkpointing_disable(), or give the Trainer gradient_checkpointing=False."
        )


def refuse_wrapped_modules(model: nn.Module) -> None:
    """PyTorch's checkpoint_wrapper would replay around our wrappers, and repeat the effects inside them."""
    for path, module in model.named_modules():
        if compat.is_checkpoint_wrapper(module):
            raise OptionError(
                f"{path} is in PyTorch's checkpoint_wrapper, and would be recomputed twice. "
                "Turn the stack's own activation checkpointing off, then call recut.apply."
            )


@contextlib.contextmanager
def scratch_buffers(module: Any) -> Iterator[None]:
    """Makes an OLMo-core block that will be replayed take scratch buffers. Its replay sees the same setting."""
    if vars(module).get(_OLMO_SCRATCH) is not False:
        yield
        return
    setattr(module, _OLMO_SCRATCH, True)
    try:
        yield
    finally:
        setattr(module, _OLMO_SCRATCH, False)
