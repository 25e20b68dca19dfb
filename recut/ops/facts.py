"""What holds for every call of an operator."""

from __future__ import annotations

import enum
import fnmatch
import operator
from dataclasses import dataclass
from typing import Any

import torch

from recut.compat.aliases import OpOverload, flop_registry
from recut.compat.operators import has_registered_effect
from recut.integrations import (
    GROUPED_MATMUL_OPS,
    PACKED_MATMUL_OPS,
    PERMUTE_OPS,
    TRANSPORT_NAMESPACES,
    UNALIASED_NAMESPACES,
    UNPACKING_OPS,
)
from recut.ir.graph import Work
from recut.ops import aten, attention
from recut.ops.declared import ResultKind, cached_until_declared, declaration_of
from recut.ops.schema import argument_names, is_built_in, name_of, written_arguments
from recut.ops.transport import TransportKind, transport_direction

ROUTE = "recut::route"
COPY = "recut::copy"
# What grouped products call the rows of each group.
_GROUP_ARGUMENTS = frozenset({"offs", "offsets", "m_splits", "m_sizes", "batch_sizes", "group_sizes"})


class RngUse(enum.Enum):
    """Whether an operator draws from a random generator."""

    NEVER = "never"
    SEEDED = "seeded"  # it does, unless it is attention with no dropout
    MAYBE = "maybe"  # it is unknown, and a custom operator seldom carries the tag that would say


@dataclass(frozen=True, slots=True)
class OpFacts:
    """What holds for every call of an operator."""

    work: Work
    draws: RngUse
    transport: TransportKind | None
    is_effect: bool  # it acts on something other than its results
    is_bookkeeping: bool  # it marks time, streams or memory, and touches no tensor's values
    is_known: bool  # PyTorch, an exact name or a declaration says what its results are
    borrows: bool  # a result may be a view of a buffer that a later call writes again
    results: tuple[ResultKind, ...]  # what its results are, if that never depends on the call; one kind stands for all
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes


@cached_until_declared
def facts_of(op: Any, transport_globs: tuple[str, ...] = ()) -> OpFacts:
    """The facts about an operator. `transport_globs` are those of the `structure` option."""
    name, transport = name_of(op), transport_of(op, transport_globs)
    namespace = name.partition("::")[0]
    results = declaration_of(op).results or _listed_results(name)
    is_known = bool(results) or is_built_in(op) or op is operator.getitem or transport is TransportKind.COLLECTIVE
    is_bookkeeping = namespace in aten.BOOKKEEPING_NAMESPACES or name in aten.BOOKKEEPING
    has_effect = isinstance(op, OpOverload) and not is_built_in(op) and has_registered_effect(op)
    return OpFacts(
        work=Work.TRANSPORT if transport else _work(op, name),
        draws=_draws(op, name, results, is_known or is_bookkeeping or transport is not None),
        transport=transport,
        is_effect=name in aten.EFFECTS or ResultKind.EFFECT in results or (has_effect and not transport),
        is_bookkeeping=is_bookkeeping,
        is_known=is_known,
        borrows=transport not in (None, TransportKind.COLLECTIVE) and namespace not in UNALIASED_NAMESPACES,
        results=results,
        written=() if is_bookkeeping else written_arguments(op),
    )


@cached_until_declared
def transport_of(op: Any, transport_globs: tuple[str, ...] = ()) -> TransportKind | None:
    """How an operator moves data between ranks, if it does."""
    name = name_of(op)
    namespace = name.partition("::")[0]
    is_declared = any(fnmatch.fnmatchcase(name, glob.replace(".", "::", 1)) for glob in transport_globs)
    if namespace in aten.COLLECTIVE_NAMESPACES and not is_declared:
        return TransportKind.COLLECTIVE
    if is_declared or namespace in TRANSPORT_NAMESPACES or ResultKind.TRANSPORT in declaration_of(op).results:
        return transport_direction(name)
    return None


def registered_formula(op: Any) -> Any:
    """An operator's formula in PyTorch's FLOP registry, or None."""
    return flop_registry.get(getattr(op, "overloadpacket", None))


def _listed_results(name: str) -> tuple[ResultKind, ...]:
    if name == ROUTE:
        return (ResultKind.ROUTE,)
    is_plain = name in attention.KERNELS or name in PERMUTE_OPS | GROUPED_MATMUL_OPS | PACKED_MATMUL_OPS | UNPACKING_OPS
    return (ResultKind.VALUE,) if is_plain or name.startswith("recut::") else ()


def _work(op: Any, name: str) -> Work:
    if name in aten.GROUPED_MATMULS or name in GROUPED_MATMUL_OPS:
        return Work.GROUPED_MATMUL
    if attention.is_attention(op):
        return Work.ATTENTION
    if is_built_in(op) or op is operator.getitem:
        return Work.MATMUL if name in aten.MATMULS else Work.ELEMENTWISE
    if name in PERMUTE_OPS | UNPACKING_OPS:
        return Work.ELEMENTWISE
    if name in PACKED_MATMUL_OPS or declaration_of(op).flops or registered_formula(op):
        return Work.MATMUL if _GROUP_ARGUMENTS.isdisjoint(argument_names(op)) else Work.GROUPED_MATMUL
    return Work.UNKNOWN


def _draws(op: Any, name: str, results: tuple[ResultKind, ...], is_known: bool) -> RngUse:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    has_dropout = name in attention.KERNELS and "dropout_p" in argument_names(op)
    if is_tagged or has_dropout or ResultKind.RANDOM in results or name in aten.UNTAGGED_DRAWS:
        return RngUse.SEEDED
    # A Triton kernel cannot reach a generator. It is given its seed.
    return RngUse.NEVER if is_known or name in aten.TRITON_KERNELS else RngUse.MAYBE
