"""What an operator's schema says about it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from recut.compat.aliases import OpOverload
from recut.compat.modes import schema_of
from recut.compat.nodes import op_name

WAIT, ALL_TO_ALL = "_c10d_functional::wait_tensor", "_c10d_functional::all_to_all_single"

_BUILT_IN = ("aten", "prims", "inductor", "inductor_prims", "rngprims")
# These return a view, though their schemas do not say so.
_VIEWS = ("aten::_unsafe_view", "prims::view_of", "prims::broadcast_in_dim")
# These write their running statistics, though their schemas do not say so.
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")


def names(namespace: str, short_names: str) -> frozenset[str]:
    """Full operator names, from short ones separated by spaces."""
    return frozenset(f"{namespace}::{name}" for name in short_names.split())


@functools.cache
def name_of(op: Any) -> str:
    """An operator's name without its overload, such as "aten::mm". A view as another dtype is no reshape."""
    return "aten::view_dtype" if op is torch.ops.aten.view.dtype else op_name(op)


def is_view(op: Any) -> bool:
    """Whether an operator's result shares its first argument's storage, and nothing is written."""
    return isinstance(op, OpOverload) and (op.is_view or name_of(op) in _VIEWS)


def is_built_in(op: Any) -> bool:
    """Whether an operator is one of PyTorch's own kernels."""
    return isinstance(op, OpOverload) and op.namespace in _BUILT_IN


def argument_names(op: Any) -> list[str]:
    """The names of an operator's arguments. A higher-order operator has none."""
    return [formal.name for formal in schema_of(op).arguments] if isinstance(op, OpOverload) else []


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an operator writes."""
    if not isinstance(op, OpOverload):
        return ()
    name, formals = name_of(op), list(enumerate(schema_of(op).arguments))
    if op.namespace == "c10d":  # an in-place collective writes its first argument, and its schema does not say so
        return ((0, formals[0][1].name),) if name.endswith("_") else ()
    if name in _BATCH_NORMS:
        return tuple((at, formal.name) for at, formal in formals if formal.name in ("running_mean", "running_var"))
    return tuple((at, formal.name) for at, formal in formals if formal.alias_info and formal.alias_info.is_write)
