"""Tags the nodes that must never run twice: routes, random draws and effects."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from recut import compat
from recut.ops import (
    Facts,
    OpCall,
    Result,
    aten,
    computes_into,
    facts_of,
    is_built_in,
    is_discrete,
    libraries,
    name_of,
    results_of,
)
from recut.partitioner.graph import Pin
from recut.passes.nodes import call_of, inner_nodes, is_fresh, name_of_node, tensors, written_nodes

_SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def pin_of(node: fx.Node, call: OpCall, facts: Facts, is_users_mask: bool) -> Pin | None:
    """Why a node must not be replayed, if it must not. `is_users_mask`: it is part of a comparison the user wrote."""
    if _is_effect(node, call, facts):
        return Pin.EFFECT
    kinds = results_of(_without_draws(node, call), facts)
    if _draws(call, kinds):
        return Pin.RANDOM
    if compat.binds_sizes(node) or not kinds or _decides(call, kinds, is_users_mask):
        return Pin.ROUTE
    if isinstance(node.target, compat.HigherOrderOperator) and (pin := _pin_inside(node)):
        return pin
    return Pin.USER if node.meta.get("recompute") in _SAVED else None


def checkpoint_of(node: fx.Node) -> int:
    """The number of the user's checkpoint that holds a node, or -1."""
    return int(node.meta.get("ac_graph_id", -1)) if node.meta.get("recompute") is not None else -1


def _is_effect(node: fx.Node, call: OpCall, facts: Facts) -> bool:
    """A custom kernel that writes to a tensor with a past is an effect. One that fills a fresh tensor may not be."""
    name = name_of_node(node)
    if facts.is_effect or facts.is_bookkeeping or compat.mutates(node.target) or node.meta.get("val") is None:
        return True
    if name in aten.FUNCTIONALIZED:
        written = written_nodes(node)
        computes = facts.is_known or (all(map(is_fresh, written)) and computes_into(call, tensors(written)))
        return facts.transport is not None or not computes
    return name in aten.ASSERTIONS or name in aten.SIZE_CONSTRAINTS


def _draws(call: OpCall, kinds: tuple[Result, ...]) -> bool:
    depends_on_fusion = name_of(call.op) in aten.FUSION_DEPENDENT_DRAWS and not call.results[0].is_cpu
    return depends_on_fusion or Result.RANDOM in kinds


def _without_draws(node: fx.Node, call: OpCall) -> OpCall:
    """A mask or an integer that comes from Inductor's random numbers alone is as repeatable as they are."""
    others = [source for source in node.all_input_nodes if name_of_node(source) not in aten.FUSION_DEPENDENT_DRAWS]
    is_same = len(others) == len(node.all_input_nodes) or not is_built_in(call.op)
    return call if is_same else dataclasses.replace(call, inputs=tensors(others))


def _decides(call: OpCall, kinds: tuple[Result, ...], is_users_mask: bool) -> bool:
    """Whether all of a node's results are routes. So is the order in which an opaque transport delivers its rows.

    The masks inside an op such as relu are no decisions: it is continuous where they flip.
    """
    if name_of(call.op).partition("::")[0] in libraries.TRANSPORT_NAMESPACES:
        return True
    if is_built_in(call.op) and not is_users_mask and name_of(call.op) not in aten.ORDERINGS:
        read = [result for at, result in enumerate(call.results) if at not in call.unread and is_discrete(result)]
        if all(result.dtype is torch.bool for result in read):
            return False
    return all(kind is Result.ROUTE for kind in kinds)


def _pin_inside(node: fx.Node) -> Pin | None:
    """A higher-order op runs whole, so anything pinned in its bodies pins it. So does a collective there."""
    for inner in inner_nodes(node):
        facts = facts_of((call := call_of(inner)).op)
        if facts.transport:
            return Pin.EFFECT
        if pin := pin_of(inner, call, facts, is_users_mask=False):
            return pin
        if Result.ROUTE in results_of(call, facts) and not is_built_in(call.op):
            return Pin.ROUTE
    return None
