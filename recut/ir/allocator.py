"""The bytes that CUDA's caching allocator hands out for a request, by the rules in c10/cuda/CUDACachingAllocator.cpp.

A request is cut from a fresh segment here. One that reuses a freed block may keep up to 1 MiB more of it, which
depends on all that ran before and counts as fragmentation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recut.ir.sizes import Size, total

_MIB = 1 << 20
_UNIT = 512  # every block is a multiple of this
_SMALL = _MIB  # requests up to this size share small segments; a remainder of up to this size is not split off
_SHARED_SEGMENT = 20 * _MIB
_OWN_SEGMENT = 10 * _MIB  # from this size, a request gets a segment of its own, in multiples of the next
_SEGMENT_UNIT = 2 * _MIB


def allocated_bytes(requested: int) -> int:
    """What `torch.cuda.memory_allocated` counts for one storage, with its share of its segment's remainder."""
    size = _round_up(requested, _UNIT)
    if size <= _SMALL:
        return size
    segment = _SHARED_SEGMENT if size < _OWN_SEGMENT else _round_up(size, _SEGMENT_UNIT)
    count, remainder = divmod(segment, size)
    return size + -(-remainder // count) if remainder <= _SMALL else size


def most_rounding_bytes(total_bytes: Any, count: int, minimum: Callable[[Any, Any], Any]) -> Any:
    """The most that `allocated_bytes` adds to some large storages, given their sum, which `minimum` must accept."""
    return minimum(count * _SMALL, total_bytes // (_OWN_SEGMENT // _SMALL))


def with_most_rounding(size: Size, count: int) -> Size:
    """The most that `allocated_bytes` gives for that many storages of any sizes, given their sum."""
    return total(size, count * _UNIT, f"min({count * _SMALL},({size})//{_OWN_SEGMENT // _SMALL})")


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
