"""Which results are *routes*: decisions, such as top-k indices, that backward must take from forward.

A replay's floats may differ from forward's in their last bits, so a decision that it made again could differ
altogether. Graphs and wrappers both follow the rules here.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from recut.ops import aten
from recut.ops.call import OpCall, element_count, is_discrete
from recut.ops.facts import ROUTE
from recut.ops.schema import is_built_in, name_of

# A generator's seed and offset. Attention kernels return them, and leave them uninitialised when there is no dropout.
_RNG_STATE_ELEMENTS = 2
# Permuted rows have at least this many elements for each entry of their map. Routing weights have about one.
_ROW_ELEMENTS = 8


def always_decides(name: str) -> bool:
    """Whether every call of an operator is a decision: an ordering, a read by the host, or a marked route."""
    return name in aten.ORDERINGS or name in aten.HOST_READS or name == ROUTE


def decides(call: OpCall) -> bool:
    """Whether the last bit of a float, or the order of a tie, could change what a call gives."""
    name = name_of(call.op)
    if name in aten.ORDERINGS:
        return True
    if name in aten.INCIDENTAL_INTEGERS or name in aten.SHAPED_LIKE:
        return False
    return bool(_discrete_results(call)) and not all(map(is_discrete, call.inputs))


def is_inner_mask(call: OpCall) -> bool:
    """Whether a call could be a comparison inside an op such as relu, which is continuous where its mask flips."""
    makes_masks = all(result.dtype is torch.bool for result in _discrete_results(call).values())
    return makes_masks and is_built_in(call.op) and name_of(call.op) not in aten.ORDERINGS


def holds_decisions(transported: Tensor) -> bool:
    """Whether a collective's tensor holds counts or indices that other ranks decided. Bytes are a packed payload."""
    return is_discrete(transported) and transported.element_size() > 1


def transport_decides(call: OpCall) -> bool:
    """Whether a transport delivers decisions. Any rows that come with them are in an order that they describe."""
    discrete = _discrete_results(call).values()
    return bool(discrete) and all(map(holds_decisions, discrete))


def draw_decides(call: OpCall) -> bool:
    """Whether a random draw picks, as sampling does."""
    return any(map(is_discrete, call.results))


def routes_of_unknown(call: OpCall, is_attention: bool) -> Collection[int]:
    """The positions of an unknown operator's routes: its integer results, and its floats, which may follow from them.

    Rows beside their map are too large to keep for that reason. They may be computed again if the operator was given
    routes to follow, and the replay then checks that the map is the same.
    """
    discrete = _discrete_results(call)
    if is_attention:
        discrete = {at: result for at, result in discrete.items() if element_count(result) > _RNG_STATE_ELEMENTS}
    floats = sum(element_count(result) for result in call.results if not is_discrete(result))
    integers = sum(map(element_count, discrete.values()))
    largest_input = max((element_count(tensor) for tensor in call.inputs if not is_discrete(tensor)), default=0)
    follows_routes = any(map(is_discrete, call.inputs)) and floats >= max(largest_input, _ROW_ELEMENTS * integers)
    return discrete if follows_routes or not discrete else range(len(call.results))


def _discrete_results(call: OpCall) -> dict[int, Tensor]:
    return {at: result for at, result in enumerate(call.results) if is_discrete(result) and at not in call.unread}
