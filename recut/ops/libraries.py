"""Other libraries' operators, by exact name. Their attention kernels are in `attention`."""

from __future__ import annotations

import enum

from recut.ops.schema import names


class Transport(enum.Enum):
    """How an operator moves data between ranks."""

    COLLECTIVE = "collective"  # one of PyTorch's, whose results come in a fixed order
    DISPATCH = "dispatch"  # opaque: it delivers rows, perhaps in another order each time
    COMBINE = "combine"  # opaque: it puts rows back in token order


# Every operator of these is an opaque transport's: DeepEP, HybridEP, torchtitan's and Transformer Engine's.
TRANSPORT_NAMESPACES = ("deepep", "deep_ep", "hybridep", "minimal_async_ep", "transformer_engine_ep")
# DeepEP allocates what it returns. The others may return a view of a buffer that a later call writes again.
ALLOCATING_NAMESPACES = ("deepep", "deep_ep")
# A gradient travels the other way, so these do the opposite of what their names say.
_REVERSED = names("minimal_async_ep", "dispatch_backward combine_backward") | names(
    "transformer_engine_ep", "dispatch_bwd combine_bwd"
)

GROUPED_MATMULS = names("transformers", "grouped_mm_fallback grouped_mm_fallback_backward") | names(
    "torchao", "emulated_blockwise_scaled_grouped_mm"
)
# Transformer Engine's permutes draw nothing, and derive their integer results from their integer arguments alone.
PERMUTES = names(
    "te_moe", "permute_index_map permute_mask_map_fwd chunk_sort_fwd unpermute_index_map_fwd unpermute_mask_map_fwd"
)


def direction(name: str) -> Transport:
    """Which way an opaque transport's operator, method or function goes. docs/deepep.md states the rule."""
    says_combine = "combine" in name
    return Transport.DISPATCH if says_combine == (name in _REVERSED) else Transport.COMBINE
