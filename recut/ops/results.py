"""Which results of a call a replay may compute again, and which it must take from forward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recut import compat
from recut.ops import aten
from recut.ops.call import OpCall, is_discrete
from recut.ops.declared import Result
from recut.ops.facts import Draws, Facts
from recut.ops.schema import name_of
from recut.partitioner.graph import Work

# A tensor up to this size is cheaper to keep or to copy than to reason about.
SMALL_BYTES = 1 << 18
# A generator's seed and offset. Attention kernels return them, and leave them uninitialised when there is no dropout.
_RNG_STATE_ELEMENTS = 2
# Permuted rows have at least this many elements for each entry of their map. Routing weights have about one.
_ROW_ELEMENTS = 8
_UNKNOWN_SIZE = 1 << 12  # taken for a size that depends on data


def draws(call: OpCall, facts: Facts) -> bool:
    """Whether a call is known to draw. Attention kernels carry the seeded tag even when they draw nothing."""
    dropout = call.argument("dropout_p") if facts.draws is Draws.SEEDED else 0
    return not (isinstance(dropout, int | float) and dropout == 0)


def computes_into(call: OpCall, fresh: Sequence[Tensor]) -> bool:
    """Whether an unknown kernel that writes only to these fresh tensors is a computation, and no effect.

    A kernel with a hidden effect is often given a small tensor to write, so that no compiler drops it. One that reads
    no floats may well be a source of noise, with a generator of its own.
    """
    is_large = sum(_elements(tensor) * tensor.element_size() for tensor in fresh) > SMALL_BYTES
    has_results = is_large or bool(compat.schema(call.op).returns)
    return has_results and not all(map(is_discrete, call.inputs))


def results_of(call: OpCall, facts: Facts) -> tuple[Result, ...]:
    """What each of a call's results is."""
    count = len(call.results)
    if facts.is_effect:
        return (Result.EFFECT,) * count
    if draws(call, facts):
        return (Result.RANDOM,) * count
    discrete = {at: result for at, result in enumerate(call.results) if is_discrete(result) and at not in call.unread}
    if facts.transport:  # counts and indices are what other ranks decided, unlike a payload packed in bytes
        decided = discrete and all(result.element_size() > 1 for result in discrete.values())
        return (Result.ROUTE if decided else Result.TRANSPORT,) * count
    if facts.results:
        if len(facts.results) == count:
            return facts.results
        return (Result.ROUTE if Result.ROUTE in facts.results else Result.VALUE,) * count
    if facts.is_known:
        return (Result.ROUTE if _decides(call, bool(discrete)) else Result.VALUE,) * count
    if facts.work is Work.ATTENTION:
        discrete = {at: result for at, result in discrete.items() if _elements(result) > _RNG_STATE_ELEMENTS}
    return _unknown_results(call, discrete)


def _decides(call: OpCall, has_discrete_result: bool) -> bool:
    """Whether the last bit of a float, or the order of a tie, could change what one of PyTorch's operators gives."""
    name = name_of(call.op)
    if name in aten.ORDERINGS:
        return True
    if name in aten.INCIDENTAL_INTEGERS or name in aten.SHAPED_LIKE:
        return False
    return has_discrete_result and not all(map(is_discrete, call.inputs))


def _unknown_results(call: OpCall, discrete: dict[int, Tensor]) -> tuple[Result, ...]:
    """An unknown operator's integer results are routes. So are its floats, which may follow from them.

    Rows beside their map are too large to keep for that reason. They may be computed again if the operator was given
    routes to follow, and the replay then checks that the map is the same.
    """
    floats = sum(_elements(result) for result in call.results if not is_discrete(result))
    integers = sum(map(_elements, discrete.values()))
    largest_input = max((_elements(tensor) for tensor in call.inputs if not is_discrete(tensor)), default=0)
    follows_routes = any(map(is_discrete, call.inputs)) and floats >= max(largest_input, _ROW_ELEMENTS * integers)
    kind = Result.VALUE if follows_routes or not discrete else Result.ROUTE
    return tuple(Result.ROUTE if at in discrete else kind for at in range(len(call.results)))


def _elements(tensor: Tensor) -> int:
    return math.prod(map(_estimate, tensor.shape))


def _estimate(size: Any) -> int:
    known = size if isinstance(size, int) else compat.hint(size)
    return _UNKNOWN_SIZE if known is None else known
