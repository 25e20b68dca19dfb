"""What a wrapper's replay does about an operator, given the facts about it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import compat
from recut.ops import WAIT, Draws, Facts, Result, aten, cached_until_declared, facts_of, is_built_in, is_view, name_of
from recut.ops import is_discrete as is_discrete
from recut.ops import tensors_in as tensors_in
from recut.ops.declared import declaration_of
from recut.ops.facts import ROUTE
from recut.partitioner.graph import Work

# One pass may run these alone: autocast caches its casts, and a logger may take a mean now and then.
_ASIDES = ("aten::_to_copy", "aten::clone", "aten::sum", "aten::mean")


class Role(enum.Enum):
    """What a replay does about an operator."""

    PLAIN = "runs it"
    VIEW = "runs it; it allocates nothing"
    ROUTE = "takes forward's result"
    MAY_DECIDE = "runs it, and takes from forward whichever of its results are routes"
    EFFECT = "skips it, and repeats what it wrote"
    TRANSPORT = "runs it on every rank, or on none"
    WAIT = "completes a transport"


@dataclass(frozen=True, slots=True)
class Kind:
    """The facts about an operator, with what follows from them for a wrapper."""

    role: Role
    facts: Facts
    written: tuple[tuple[int, str], ...] = ()  # the position and name of each argument that it writes
    allocates: bool = False  # it reads no tensor's values, so another kernel may be about to fill its result
    is_fresh: bool = False  # its result is uninitialised, or one constant
    draws: bool = False  # it may draw random numbers
    is_step: bool = False  # on a tensor that needs a gradient, it is work that both passes must do alike

    def targets(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call writes."""
        return tensors_in(
            args[position] if position < len(args) else kwargs.get(name) for position, name in self.written
        )


@cached_until_declared
def kind_of(op: Any, transport: tuple[str, ...] = ()) -> Kind:
    """`transport` holds the user's globs."""
    name, facts = name_of(op), facts_of(op, transport)
    draws = facts.draws is not Draws.NEVER
    if not isinstance(op, compat.OpOverload):
        wraps_an_operator = name in aten.FUNCTIONALIZED or facts.is_effect
        return Kind(Role.MAY_DECIDE if wraps_an_operator else Role.PLAIN, facts, draws=draws)
    if facts.is_bookkeeping or torch.Tag.inplace_view in op.tags:
        return Kind(Role.VIEW, facts)
    role, allocates = _role(op, name, facts), name in aten.ALLOCATIONS
    is_step = role in (Role.PLAIN, Role.MAY_DECIDE, Role.ROUTE) and name not in _ASIDES and name not in aten.SHAPED_LIKE
    return Kind(role, facts, facts.written, allocates, allocates or name in aten.FILLS, draws, is_step)


def _role(op: Any, name: str, facts: Facts) -> Role:
    if name == WAIT:
        return Role.WAIT
    if is_view(op):
        return Role.VIEW
    if facts.transport:
        return Role.TRANSPORT
    if facts.is_effect or not (facts.is_known or compat.schema(op).returns):
        return Role.EFFECT
    if name in aten.ORDERINGS or name in aten.HOST_READS or name == ROUTE:
        return Role.ROUTE
    if Result.RANDOM in declaration_of(op).results:  # its generator may be one that recut cannot rewind
        return Role.ROUTE
    if not is_built_in(op):
        return Role.PLAIN if set(facts.results) == {Result.VALUE} else Role.MAY_DECIDE
    is_drawn_again = facts.draws is Draws.SEEDED and name != "aten::multinomial"  # which picks by its input's floats
    return Role.PLAIN if is_drawn_again or facts.work is not Work.ELEMENTWISE else Role.MAY_DECIDE
