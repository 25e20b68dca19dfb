"""Writes the arguments of a node that are no tensors as plain data, for the planner's graph and the dump."""

from __future__ import annotations

import math
from typing import Any, cast

import torch
from torch import Tensor, fx

from recut.compat.aliases import OpOverload
from recut.compat.meta import FAKE_VALUE
from recut.ir.graph import Argument, Constant
from recut.ops.schema import argument_names
from recut.passes.symbols import size_of


def constant_arguments(node: fx.Node) -> tuple[tuple[str, Argument], ...]:
    """Those that the node gives, by their names in the schema. A higher-order operator has none."""
    given = dict(zip(argument_names(node.target), node.args, strict=False))
    named = {**given, **node.kwargs} if isinstance(node.target, OpOverload) else {}
    return tuple((name, _argument(value)) for name, value in named.items() if not _holds_tensors(value))


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, fx.Node):
        return isinstance(value.meta.get(FAKE_VALUE), Tensor)
    return isinstance(value, list | tuple) and any(map(_holds_tensors, value))


def _argument(value: Any) -> Argument:
    return tuple(map(_constant, value)) if isinstance(value, list | tuple) else _constant(value)


def _constant(value: Any) -> Constant:
    value = value.meta.get(FAKE_VALUE) if isinstance(value, fx.Node) else value
    if isinstance(value, torch.SymInt):
        return size_of(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return cast("Constant", value)
    is_printable = isinstance(value, float | complex | torch.dtype | torch.device | torch.layout | torch.memory_format)
    return str(value).removeprefix("torch.") if is_printable else type(value).__name__
