"""What a wrapper has to know about an operator that it sees run."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import compat
from recut.partitioner.graph import Work
from recut.passes.operators import WAIT, is_built_in, is_view, name_of, work_of
from recut.passes.routes import ROUTE

_ORDERINGS = "sort topk argsort argmax argmin kthvalue _local_scalar_dense equal"
_ROUTES = frozenset({ROUTE, *(f"aten::{name}" for name in _ORDERINGS.split())})
# Their schemas do not say that they write their running statistics.
_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")
# One pass may run these alone: autocast caches its casts, and a logger may take a mean now and then.
_ASIDES = ("aten::_to_copy", "aten::clone", "aten::sum", "aten::mean")
_BOOKKEEPING = ("profiler", "streams", "prim", "fsdp")


class Role(enum.Enum):
    """What a replay does about an operator."""

    PLAIN = "runs it"
    VIEW = "runs it; it allocates nothing"
    ROUTE = "takes forward's result"
    MAY_DECIDE = "takes forward's result, if floats went in and something discrete came out"
    EFFECT = "skips it, and repeats what it wrote"
    TRANSPORT = "runs it on every rank, or on none"
    WAIT = "completes a transport"


@dataclass(frozen=True, slots=True)
class Kind:
    """`written` holds the position and name of each argument that the operator writes."""

    role: Role
    written: tuple[tuple[int, str], ...] = ()
    allocates: bool = False  # it reads no tensor's values, so another kernel may be about to fill its result
    draws: bool = False
    is_step: bool = False  # on a tensor that needs a gradient, it is work that both passes must do alike

    def targets(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call writes."""
        return tensors_in(
            args[position] if position < len(args) else kwargs.get(name) for position, name in self.written
        )


@functools.cache
def kind_of(op: Any, transport: tuple[str, ...] = ()) -> Kind:
    """`transport` holds the user's globs."""
    name = name_of(op)
    if not isinstance(op, compat.OpOverload):
        return Kind(Role.MAY_DECIDE if "auto_functionalized" in name or "with_effects" in name else Role.PLAIN)
    formals = list(enumerate(compat.schema(op).arguments))
    written = tuple((at, formal.name) for at, formal in formals if formal.alias_info and formal.alias_info.is_write)
    if name in _NORMS:
        written = tuple((at, formal.name) for at, formal in formals if formal.name.startswith("running_"))
    if op.namespace == "c10d":
        return Kind(Role.TRANSPORT, ((0, formals[0][1].name),) if name.endswith("_") else ())
    if op.namespace in _BOOKKEEPING or torch.Tag.inplace_view in op.tags:
        return Kind(Role.VIEW)
    allocates, draws = "empty" in name and is_built_in(op), torch.Tag.nondeterministic_seeded in op.tags
    role = _role(op, name, work_of(op, transport))
    is_step = role in (Role.PLAIN, Role.MAY_DECIDE, Role.ROUTE) and name not in _ASIDES and not _takes_form(name)
    return Kind(role, written, allocates, draws, is_step)


def _role(op: Any, name: str, work: Work) -> Role:
    if name == WAIT:
        return Role.WAIT
    if is_view(op) or name.endswith("_wrap_tensor_autograd"):
        return Role.VIEW
    if work is Work.TRANSPORT:
        return Role.TRANSPORT
    if name in _ROUTES:
        return Role.ROUTE
    if not compat.schema(op).returns and (not is_built_in(op) or name == "aten::_print"):
        return Role.EFFECT
    draws = torch.Tag.nondeterministic_seeded in op.tags and name != "aten::multinomial"
    derives = _takes_form(name) or "pool" in name or "embedding" in name
    if is_built_in(op) and (draws or derives or "norm" in name):
        return Role.PLAIN
    return Role.MAY_DECIDE if work in (Work.ELEMENTWISE, Work.UNKNOWN) or not is_built_in(op) else Role.PLAIN


def _takes_form(name: str) -> bool:
    """Whether an operator reads only its argument's shape, dtype and device."""
    return name.endswith("_like") or name.startswith("aten::new_")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_discrete(tensor: Tensor) -> bool:
    """Whether a tensor holds integers or booleans."""
    return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
