"""Calls attention with `is_causal` in place of a mask that is only causal, so that the mask is never made.

A mask is read as a conjunction of terms, each of which compares a number for each query with one for each key, or
depends on only one of the two. Those numbers take linear memory, and show whether the mask is the lower triangle.
They are computed on the host from the graph's inputs, by a guard, so a call with another mask gets another graph.

The pass works on Dynamo's graph, where attention has not yet chosen its kernel.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from recut.compat.guards import assume
from recut.compat.meta import EXAMPLE_VALUE
from recut.compat.operators import is_surely_equal, on_real_tensors
from recut.compat.tensors import PLAIN_TYPES, is_capturing, is_readable, storage_key, version_of

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_AND = frozenset({"and_", "and", "logical_and", "bitwise_and"})
_RESHAPES = frozenset({"expand", "unsqueeze", "view", "reshape", "contiguous", "to", "bool"})
_ONES = frozenset({"ones", "new_ones"})
# What the guard may run. On integers, each of these gives the same on the host as on any device.
_PURE = (
    *(_AND | _RESHAPES | _ONES),
    *("arange", "getitem", "size", "long", "int", "add", "sub", "floordiv", "diff", "cumsum", "invert"),
    *("eq", "ne", "le", "lt", "ge", "gt"),
)


class _Relation(enum.Enum):
    """What a term asks of its operands, for the mask to be causal."""

    ALL_TRUE = enum.auto()  # as for padding
    ALL_EQUAL = enum.auto()  # as for the sequences that are packed into a row
    KEY_UP_TO_QUERY = enum.auto()  # the first operand is the keys', and `<=` gives the lower triangle
    TRIANGLE = enum.auto()  # nothing: it is a `tril` of ones


class _Term(NamedTuple):
    relation: _Relation
    operands: tuple[fx.Node, ...] = ()


def drop_causal_masks(module: fx.GraphModule, reads_inputs: bool) -> None:
    """Without `reads_inputs`, a mask stays if it depends on an input's values, which the host would wait for."""
    is_causal = functools.cache(functools.partial(_assume_causal, reads_inputs=reads_inputs))
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given: dict[str, Any] = {**dict(zip(_ATTENTION_ARGUMENTS, node.args, strict=False)), **node.kwargs}
        if (mask := given.get("attn_mask")) is None or given.get("is_causal") or _value(mask).dim() < 2:
            continue
        lengths = [_value(given["query"]).shape[-2], _value(given["key"]).shape[-2], *_value(mask).shape[-2:]]
        if all(is_surely_equal(length, lengths[0]) for length in lengths) and is_causal(mask):
            node.args, node.kwargs = (), {**given, "attn_mask": None, "is_causal": True}
    module.recompile()


def _assume_causal(mask: fx.Node, reads_inputs: bool) -> bool:
    """Whether a square mask is causal in this call, and so in every call that Dynamo lets in."""
    terms = _terms(mask)
    if terms is None or not any(term.relation in (_Relation.KEY_UP_TO_QUERY, _Relation.TRIANGLE) for term in terms):
        return False
    operands = [operand for term in terms for operand in term.operands]
    needed = _ancestors(operands)
    inputs = [node for node in needed if node.op == "placeholder"]
    if not all(map(_runs_on_host, needed)) or _may_be_written(_ancestors([mask])):
        return False
    if not reads_inputs and any(isinstance(_value(node), Tensor) for node in inputs):
        return False
    test = functools.partial(_is_causal, _host_program(needed, terms), [term.relation for term in terms])
    return assume(test, inputs, "recut: the attention mask is no longer only causal")


def _terms(mask: Any) -> list[_Term] | None:
    """The terms whose conjunction is a boolean mask, or None if it is made in some other way."""
    if not isinstance(value := _value(mask), Tensor) or value.dtype is not torch.bool:
        return None
    if _ignores(mask, -1) or _ignores(mask, -2):
        return [_Term(_Relation.ALL_TRUE, (mask,))]
    name, arguments = _name(mask), mask.args
    if name in _AND and len(arguments) == 2:
        left, right = map(_terms, arguments)
        return None if left is None or right is None else left + right
    if name in ("eq", "le", "ge") and len(arguments) == 2 and not mask.kwargs:
        swaps = name == "ge" or (name == "eq" and _ignores(arguments[0], -1))
        keys, queries = reversed(arguments) if swaps else arguments
        relation = _Relation.ALL_EQUAL if name == "eq" else _Relation.KEY_UP_TO_QUERY
        return [_Term(relation, (keys, queries))] if _ignores(keys, -2) and _ignores(queries, -1) else None
    if name == "tril" and len(arguments) == 1 and _name(arguments[0]) in _ONES:
        return [_Term(_Relation.TRIANGLE)] if mask.kwargs in ({}, {"diagonal": 0}) else None
    return _terms(arguments[0]) if _keeps_matrices(mask) else None


def _keeps_matrices(node: fx.Node) -> bool:
    """Whether a node changes only the dimensions of its operand that come before queries and keys."""
    if _name(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        if not all(step in (None, ..., slice(None)) for step in index):
            return False
    elif _name(node) not in _RESHAPES or not node.args:
        return False
    old, new = _value(node.args[0]).shape[-2:], _value(node).shape[-2:]
    return _name(node) == "expand" or (len(old) == 2 and all(map(is_surely_equal, old, new)))


def _ignores(node: Any, dimension: int) -> bool:
    """Whether a tensor is broadcast along the queries, at -2, or along the keys, at -1."""
    value = _value(node)
    return isinstance(value, Tensor) and (value.dim() < -dimension or is_surely_equal(value.shape[dimension], 1))


def _runs_on_host(node: fx.Node) -> bool:
    is_float = isinstance(value := _value(node), Tensor) and value.is_floating_point()
    return node.op == "placeholder" or (_name(node) in _PURE and not is_float)


def _may_be_written(nodes: Sequence[fx.Node]) -> bool:
    """Whether the graph may write in place to any of these tensors, or to an alias of one."""
    tensors = {node: value for node in nodes[0].graph.nodes if isinstance(value := _value(node), Tensor)}
    strided = {node: value for node, value in tensors.items() if value.layout is torch.strided}
    storages = {storage_key(strided[node]) for node in nodes if node in strided}
    aliases = {node: value for node, value in strided.items() if storage_key(value) in storages}
    # Nothing counts the writes to an inference tensor, or those of a Triton kernel.
    has_kernel = any("triton_kernel" in str(user.target) for node in aliases for user in node.users)
    return has_kernel or any(value.is_inference() or version_of(value) for value in aliases.values())


def _host_program(needed: Iterable[fx.Node], terms: Sequence[_Term]) -> fx.GraphModule:
    """A graph that computes each term's operands on the CPU."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def moved(argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device | str) else argument

    for node in needed:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, *fx.node.map_aggregate((args, kwargs), moved))
    graph.output([[copies[operand] for operand in term.operands] for term in terms])
    return fx.GraphModule({}, graph)


def _is_causal(program: fx.GraphModule, relations: Sequence[_Relation], *inputs: Any) -> bool:
    for tensor in (value for value in inputs if isinstance(value, Tensor)):
        if type(tensor) not in PLAIN_TYPES or not is_readable(tensor) or is_capturing(tensor.device):
            return False
    with on_real_tensors():
        operands = program.forward(*(value.cpu() if isinstance(value, Tensor) else value for value in inputs))
        return all(_holds(relation, *some) for relation, some in zip(relations, operands, strict=True))


def _holds(relation: _Relation, *operands: Tensor) -> bool:
    if relation in (_Relation.ALL_TRUE, _Relation.TRIANGLE):
        return all(operand.all() for operand in operands)
    keys, queries = torch.atleast_2d(operands[0]), torch.atleast_2d(operands[1]).mT
    if relation is _Relation.ALL_EQUAL:
        return bool((keys == queries).all() and (keys == keys[..., :1]).all())
    return bool((keys <= queries).all() and (queries[..., :-1] < keys[..., 1:]).all())


def _ancestors(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """These nodes and all that they are computed from, in the graph's order."""
    found, waiting = set[fx.Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def _name(node: Any) -> str:
    """The name of a tensor's method, or of a function of `torch` or `operator`. Anything else has none."""
    if node.op == "call_method":  # PyTorch 2.11 traces `==` as `__eq__`
        return str(node.target).removeprefix("__").removesuffix("__")
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(module, name, None) is node.target for module in (torch, operator)) else ""


def _value(node: Any) -> Any:
    return node.meta.get(EXAMPLE_VALUE) if isinstance(node, fx.Node) else node
