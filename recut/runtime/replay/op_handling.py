"""What a wrapper's replay does about an operator, given the facts about it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recut.compat.aliases import OpOverload
from recut.compat.modes import schema_of
from recut.ir.graph import PRODUCTS, Work
from recut.ops import (
    WAIT,
    OpCall,
    OpFacts,
    ResultKind,
    RngUse,
    aten,
    cached_until_declared,
    facts_of,
    is_built_in,
    is_view,
    name_of,
    tensors_in,
)
from recut.ops.declared import declaration_of
from recut.ops.generators import generators_of
from recut.ops.routes import always_decides


class ReplayAction(enum.Enum):
    """What a replay does about an operator."""

    PLAIN = "runs it"
    VIEW = "runs it; it allocates nothing"
    ROUTE = "takes forward's result"
    MAY_DECIDE = "runs it, and takes from forward whichever of its results are routes"
    EFFECT = "skips it, and repeats what it wrote"
    TRANSPORT = "runs it on every rank, or on none"
    WAIT = "completes a transport"


@dataclass(frozen=True, slots=True)
class OpHandling:
    """The facts about an operator, with what follows from them for a wrapper."""

    action: ReplayAction
    facts: OpFacts
    written: tuple[tuple[int, str], ...] = ()  # the position and name of each argument that it writes
    allocates: bool = False  # it reads no tensor's values, so another kernel may be about to fill its result
    is_fresh: bool = False  # its result is uninitialised, or one constant
    draws: bool = False  # it may draw random numbers
    is_costly: bool = False  # it is a matmul or attention, so a budget may keep its results
    is_simple: bool = False  # it is PyTorch's own, and only computes new tensors from others
    is_flat: bool = False  # it takes each of its tensors as a positional argument, and none in a list
    is_checked: bool = False  # a replay may take its floats from forward, which would hide a change in its input
    adds_first: bool = False  # it is a matmul whose first argument is a term to add

    def targets(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call writes."""
        return tensors_in(
            args[position] if position < len(args) else kwargs.get(name) for position, name in self.written
        )


class ObservedCall(NamedTuple):
    """One call of an operator, as a pass sees it."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    handling: OpHandling
    inputs: list[Tensor]
    targets: list[Tensor]  # the tensors that it writes in place
    depends: bool  # its results depend on the order in which an opaque transport delivered rows

    def generators(self) -> list[Any]:
        """The generators from which this call may draw."""
        return generators_of(OpCall(self.op, self.args, self.kwargs, inputs=self.inputs), self.handling.facts)


@cached_until_declared
def handling_of(op: Any, transport: tuple[str, ...] = ()) -> OpHandling:
    """How wrappers handle an operator. `transport` holds the user's globs."""
    name, facts = name_of(op), facts_of(op, transport)
    draws = facts.draws is not RngUse.NEVER
    if not isinstance(op, OpOverload):
        wraps_an_operator = name in aten.FUNCTIONALIZED or facts.is_effect
        action = ReplayAction.MAY_DECIDE if wraps_an_operator else ReplayAction.PLAIN
        return OpHandling(action, facts, draws=draws)
    if facts.is_bookkeeping or torch.Tag.inplace_view in op.tags:
        return OpHandling(ReplayAction.VIEW, facts)
    action, allocates = _action(op, name, facts), name in aten.ALLOCATIONS
    is_costly = facts.work in PRODUCTS and action in (ReplayAction.PLAIN, ReplayAction.MAY_DECIDE)
    is_fresh = allocates or name in aten.FILLS
    is_simple = (
        op.namespace == "aten"
        and action in (ReplayAction.PLAIN, ReplayAction.MAY_DECIDE)
        and not (facts.written or facts.results or is_fresh or draws or name in aten.MODE_DEPENDENT)
    )
    taken = [formal for formal in schema_of(op).arguments if "Tensor" in str(formal.type)]
    is_flat = not any(formal.kwarg_only or "List" in formal.type.annotation_str for formal in taken)
    return OpHandling(
        action,
        facts,
        facts.written,
        allocates,
        is_fresh,
        draws,
        is_costly,
        is_simple,
        is_flat,
        is_checked=is_costly or name in aten.SORTS,
        adds_first=name in aten.ADDING_MATMULS,
    )


@cached_until_declared
def handlings_by_id(transport: tuple[str, ...]) -> dict[int, OpHandling]:
    """A cache in front of `handling_of`, which keeps the operators alive. An operator's own hash runs Python."""
    return {}


def _action(op: Any, name: str, facts: OpFacts) -> ReplayAction:
    if name == WAIT:
        return ReplayAction.WAIT
    if is_view(op):
        return ReplayAction.VIEW
    if facts.transport:
        return ReplayAction.TRANSPORT
    if facts.is_effect or not (facts.is_known or schema_of(op).returns):
        return ReplayAction.EFFECT
    if always_decides(name):
        return ReplayAction.ROUTE
    if ResultKind.RANDOM in declaration_of(op).results:  # its generator may be one that recut cannot rewind
        return ReplayAction.ROUTE
    if not is_built_in(op):
        return ReplayAction.PLAIN if set(facts.results) == {ResultKind.VALUE} else ReplayAction.MAY_DECIDE
    is_drawn_again = facts.draws is RngUse.SEEDED and name != "aten::multinomial"  # which picks by its input's floats
    return ReplayAction.PLAIN if is_drawn_again or facts.work is not Work.ELEMENTWISE else ReplayAction.MAY_DECIDE
