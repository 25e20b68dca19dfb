"""Tags the nodes that must never run twice: routes, random draws and effects."""

from __future__ import annotations

import dataclasses

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from recut.compat.aliases import HigherOrderOperator
from recut.compat.meta import CHECKPOINT_ID, CHECKPOINT_POLICY, FAKE_VALUE
from recut.compat.nodes import binds_sizes, is_mutating
from recut.ir.graph import Pin
from recut.ops import (
    OpCall,
    OpFacts,
    ResultKind,
    TransportKind,
    aten,
    computes_into,
    facts_of,
    is_built_in,
    name_of,
    results_of,
)
from recut.ops.routes import is_inner_mask
from recut.passes.nodes import call_of, inner_nodes, is_fresh, name_of_node, tensors, written_nodes

_SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def pin_of(node: fx.Node, call: OpCall, facts: OpFacts, is_users_mask: bool) -> Pin | None:
    """Why a node must not be replayed, if it must not. `is_users_mask`: it is part of a comparison the user wrote."""
    if _is_effect(node, call, facts):
        return Pin.EFFECT
    kinds = results_of(_without_draws(node, call), facts)
    if _draws(call, kinds):
        return Pin.RANDOM
    if binds_sizes(node) or not kinds or _decides(call, facts, kinds, is_users_mask):
        return Pin.ROUTE
    if isinstance(node.target, HigherOrderOperator) and (pin := _pin_inside(node)):
        return pin
    return Pin.USER if node.meta.get(CHECKPOINT_POLICY) in _SAVED else None


def checkpoint_of(node: fx.Node) -> int:
    """The number of the user's checkpoint that holds a node, or -1."""
    return int(node.meta.get(CHECKPOINT_ID, -1)) if node.meta.get(CHECKPOINT_POLICY) is not None else -1


def _is_effect(node: fx.Node, call: OpCall, facts: OpFacts) -> bool:
    """A custom kernel that writes to a tensor with a past is an effect. One that fills a fresh tensor may not be."""
    name = name_of_node(node)
    if facts.is_effect or facts.is_bookkeeping or is_mutating(node.target) or node.meta.get(FAKE_VALUE) is None:
        return True
    if name in aten.FUNCTIONALIZED:
        written = written_nodes(node)
        computes = facts.is_known or (all(map(is_fresh, written)) and computes_into(call, tensors(written)))
        return facts.transport is not None or not computes
    return name in aten.ASSERTIONS or name in aten.SIZE_CONSTRAINTS


def _draws(call: OpCall, kinds: tuple[ResultKind, ...]) -> bool:
    depends_on_fusion = name_of(call.op) in aten.FUSION_DEPENDENT_DRAWS and not call.results[0].is_cpu
    return depends_on_fusion or ResultKind.RANDOM in kinds


def _without_draws(node: fx.Node, call: OpCall) -> OpCall:
    """A mask or an integer that comes from Inductor's random numbers alone is as repeatable as they are."""
    others = [source for source in node.all_input_nodes if name_of_node(source) not in aten.FUSION_DEPENDENT_DRAWS]
    is_same = len(others) == len(node.all_input_nodes) or not is_built_in(call.op)
    return call if is_same else dataclasses.replace(call, inputs=tensors(others))


def _decides(call: OpCall, facts: OpFacts, kinds: tuple[ResultKind, ...], is_users_mask: bool) -> bool:
    """Whether all of a node's results are routes. So is the order in which an opaque transport delivers its rows."""
    if facts.transport not in (None, TransportKind.COLLECTIVE):
        return True
    return all(kind is ResultKind.ROUTE for kind in kinds) and (is_users_mask or not is_inner_mask(call))


def _pin_inside(node: fx.Node) -> Pin | None:
    """A higher-order op runs whole, so anything pinned in its bodies pins it. So does a collective there."""
    for inner in inner_nodes(node):
        facts = facts_of((call := call_of(inner)).op)
        if facts.transport:
            return Pin.EFFECT
        if pin := pin_of(inner, call, facts, is_users_mask=False):
            return pin
        if ResultKind.ROUTE in results_of(call, facts) and not is_built_in(call.op):
            return Pin.ROUTE
    return None
