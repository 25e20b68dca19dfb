"""Which results of a call a replay may compute again, and which it must take from forward."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from recut.compat.modes import schema_of
from recut.ir.graph import Work
from recut.ops.call import OpCall, element_count, is_discrete
from recut.ops.declared import ResultKind
from recut.ops.facts import OpFacts, RngUse
from recut.ops.routes import decides, routes_of_unknown, transport_decides
from recut.ops.schema import is_built_in

# A tensor up to this size is cheaper to keep or to copy than to reason about.
SMALL_BYTES = 1 << 18


def draws(call: OpCall, facts: OpFacts) -> bool:
    """Whether a call is known to draw."""
    if facts.draws is not RngUse.SEEDED:
        return False
    # Attention kernels carry the seeded tag even with no dropout. Another custom operator may draw for other ends.
    is_for_dropout = (facts.work is Work.ATTENTION or is_built_in(call.op)) and ResultKind.RANDOM not in facts.results
    dropout = call.argument("dropout_p") if is_for_dropout else None
    return not (isinstance(dropout, int | float) and dropout == 0)


def computes_into(call: OpCall, fresh: Sequence[Tensor]) -> bool:
    """Whether an unknown kernel that writes only to these fresh tensors is a computation, and no effect.

    A kernel with a hidden effect is often given a small tensor to write, so that no compiler drops it. One that reads
    no floats may well be a source of noise, with a generator of its own.
    """
    is_large = sum(element_count(tensor) * tensor.element_size() for tensor in fresh) > SMALL_BYTES
    has_results = is_large or bool(schema_of(call.op).returns)
    return has_results and not all(map(is_discrete, call.inputs))


def results_of(call: OpCall, facts: OpFacts) -> tuple[ResultKind, ...]:
    """What each of a call's results is."""
    count = len(call.results)
    if facts.is_effect:
        return (ResultKind.EFFECT,) * count
    if draws(call, facts):
        return (ResultKind.RANDOM,) * count
    if facts.transport:
        return (ResultKind.ROUTE if transport_decides(call) else ResultKind.TRANSPORT,) * count
    if facts.results:
        if len(facts.results) == count:
            return facts.results
        return (ResultKind.ROUTE if ResultKind.ROUTE in facts.results else ResultKind.VALUE,) * count
    if facts.is_known:
        return (ResultKind.ROUTE if decides(call) else ResultKind.VALUE,) * count
    routes = routes_of_unknown(call, facts.work is Work.ATTENTION)
    return tuple(ResultKind.ROUTE if at in routes else ResultKind.VALUE for at in range(count))
