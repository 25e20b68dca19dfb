"""Graph nodes, their operators and their symbolic sizes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeGuard

import sympy
import torch
import torch._inductor.inductor_prims
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental import symbolic_shapes

from recut.compat.dynamo import current_shape_env
from recut.compat.meta import EXAMPLE_VALUE, FAKE_VALUE, UNBACKED_BINDINGS

_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBER_TYPES = (*_SYMBOLIC_TYPES, int, float, bool)
UNBACKED_NAME = re.compile(r"\b(u\d+)\b")  # of a symbol for an integer that depends on data


def sympy_expression(number: Any) -> Any:
    """A symbolic number's expression, or the number itself."""
    if isinstance(number, int):
        return number
    if isinstance(number, _SYMBOLIC_TYPES):
        number = number.node.expr
    return int(number) if isinstance(number, sympy.Integer) else number


def is_symbolic_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a tensor with a symbolic size or stride."""
    return isinstance(value, torch.Tensor) and value._has_symbolic_sizes_strides


def tensor_signature(tensor: torch.Tensor) -> Hashable:
    """All that describes a fake tensor, in a form that can be compared without adding a guard."""
    layout = tensor.layout
    sizes: Any = (*tensor.shape, *(tensor.stride() if layout is torch.strided else ()))
    if tensor._has_symbolic_sizes_strides:
        sizes = tuple(map(sympy_expression, sizes))
    return tensor.dtype, tensor.device, layout, sizes


def size_hint(number: Any) -> int | None:
    """A symbolic number's value in the call that is being compiled, if it is known before the call runs."""
    known = number.node.hint
    return None if known is None else int(known)


def traced_value(symbol: sympy.Symbol) -> int | None:
    """An input symbol's value in the call that is being compiled; None for one that depends on data."""
    symbols = current_shape_env()
    known = (symbols.backed_var_to_val if hasattr(symbols, "backed_var_to_val") else symbols.var_to_val).get(symbol)
    return int(known) if isinstance(known, sympy.Integer) else None


def upper_bound(symbol: sympy.Symbol) -> int | None:
    """The most that a symbol can be, if that is known."""
    bounds = current_shape_env().var_to_range.get(symbol)
    return int(bounds.upper) if bounds is not None and isinstance(bounds.upper, sympy.Integer) else None


def symbols_in(value: Any) -> list[sympy.Symbol]:
    """The symbols in a value's sizes and strides."""
    sized = is_symbolic_tensor(value) or isinstance(value, _SYMBOLIC_TYPES)
    return sorted(symbolic_shapes.free_symbols(value), key=lambda symbol: symbol.name) if sized else []


def symbol_bindings(graph: fx.Graph) -> dict[sympy.Symbol, fx.Node]:
    """The node that gives each symbol its value.

    PyTorch 2.16 lists an input under its first symbol, even if tracing has since replaced that with an equal one.
    """
    found = symbolic_shapes.find_symbol_binding_fx_nodes(graph)
    inputs = {sympy_expression(node.meta[FAKE_VALUE]): node for node in found.values() if node.op == "placeholder"}
    return {symbol: node for symbol, node in inputs.items() if isinstance(symbol, sympy.Symbol)} | found


def binds_sizes(node: fx.Node) -> bool:
    """Whether a node's result has a size, or is a number, that depends on data."""
    return bool(node.meta.get("unbacked_bindings"))


def bind_sizes_read_from_inputs(graph: fx.Graph) -> None:
    """In a Dynamo graph, makes each `.item()` of an integer input with no dimensions a size that depends on data.

    Dynamo gives it the symbol of an input, but AOTAutograd traces it again and gets a new data-dependent one. With a
    binding, that new symbol takes a name which the Dynamo graph knows, as that of any other `.item()` does.
    """
    seen = set()  # every read of one tensor gives the same symbol
    for node in graph.find_nodes(op="call_method", target="item"):
        value, tensor = node.meta.get(EXAMPLE_VALUE), node.all_input_nodes[0].meta.get(EXAMPLE_VALUE)
        if isinstance(value, torch.SymInt) and size_hint(value) is not None and id(tensor) not in seen:
            seen.add(id(tensor))
            symbols = value.node.shape_env
            with symbols.ignore_fresh_unbacked_symbols():
                size = symbols.create_unbacked_symint()
            node.meta |= {EXAMPLE_VALUE: size, UNBACKED_BINDINGS: {sympy_expression(size): ()}}


def op_name(target: Any) -> str:
    """An operator's name without its overload, such as "aten::mm"."""
    if isinstance(target, OpOverload):
        return str(target._schema.name)
    return f"higher_order::{target.name()}" if isinstance(target, HigherOrderOperator) else str(target.__name__)


def node_argument(node: fx.Node, name: str) -> Any:
    """A call's argument by its name in the schema; None if there is none."""
    if not isinstance(node.target, OpOverload) or name not in (formals := _formals(node.target)):
        return None
    position, formal = formals[name]
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, formal.default_value)


@functools.cache
def _formals(op: OpOverload) -> dict[str, tuple[int, Any]]:
    """The arguments of an operator's schema with their positions, by name."""
    return {formal.name: (position, formal) for position, formal in enumerate(op._schema.arguments)}


def is_mutating(target: Any) -> bool:
    """Whether an operator writes to an argument."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


@functools.cache
def is_inductor_fallback(target: OpOverload) -> bool:
    """Whether Inductor runs an operator by calling PyTorch's own kernel."""
    from torch._inductor import lowering

    return target in lowering.fallbacks or target not in lowering.lowerings


def create_node(graph: fx.Graph, op: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> fx.Node:
    """As `graph.create_node`, but faster: it does not search the arguments for symbolic numbers to warn about."""
    node = graph.create_node(op, target, name=name)
    node._update_args_kwargs(args, kwargs)
    return node


def copy_node(graph: fx.Graph, node: fx.Node, transform: Callable[[fx.Node], Any]) -> fx.Node:
    """As `graph.node_copy`, but faster."""
    # FX would count up from a taken name's number, past those of every later block.
    name = f"{node.name}_again" if node.name in graph._graph_namespace._used_names else node.name
    copy = create_node(graph, node.op, node.target, *fx.map_arg((node.args, node.kwargs), transform), name=name)
    if node.type is not None:  # FX files a node anew whenever any of its attributes is set
        copy.type = node.type
    copy.meta.update(node.meta)
    return copy


def force_realize(node: fx.Node) -> None:
    """Makes Inductor write a node's result where it stands, instead of computing it inside each reader."""
    node.meta["inductor_realize_to_strides"] = True


def confine_rewrites(graph: fx.Graph, starts: Collection[fx.Node]) -> None:
    """Stops Inductor's patterns from reaching back past any of `starts`, as they never do past a mutation."""
    region = 0
    for node in graph.nodes:
        if node in starts or is_mutating(node.target):
            region += 1
        node.meta["mutation_region_id"] = region


# On the CPU, Inductor writes out a result that has several readers if it takes one of these (ir.StorageBox).
WRITTEN_IF_SHARED = frozenset(f"aten::{name}" for name in ("exp", "log", "log10", "log1p", "log2", "sigmoid", "tanh"))


# What an operator raises on fake tensors when its result would depend on a size that only data decides.
DataDependentError = symbolic_shapes.GuardOnDataDependentSymNode
