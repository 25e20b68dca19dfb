"""Tags the nodes that must never run twice: routes, random draws and effects."""

from __future__ import annotations

import operator
import re

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from recut import compat
from recut.partitioner.graph import Pin, Work
from recut.passes.operators import is_built_in, name_of, tensors, work_of

_ORDERINGS = ("aten::sort", "aten::topk", "aten::argsort", "aten::argmax", "aten::argmin", "aten::kthvalue")
_EFFECTS = re.compile("with_effects|auto_functionalized|_assert|sym_constrain|profiler::|streams::|_print")
_SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def pin_of(node: fx.Node, work: Work, results: list[torch.Tensor], is_users_mask: bool) -> Pin | None:
    """Why a node must not be replayed, if it must not. `is_users_mask`: it is part of a comparison the user wrote."""
    if compat.mutates(node.target) or _EFFECTS.search(name_of(node.target)) or node.meta.get("val") is None:
        return Pin.EFFECT
    if _draws(node):
        return Pin.RANDOM
    if compat.binds_sizes(node) or not results or _decides(node, work, results, is_users_mask):
        return Pin.ROUTE
    if isinstance(node.target, compat.HigherOrderOperator) and (pin := _pin_inside(node)):
        return pin
    return Pin.USER if node.meta.get("recompute") in _SAVED else None


def checkpoint_of(node: fx.Node) -> int:
    """The number of the user's checkpoint that holds a node, or -1."""
    return int(node.meta.get("ac_graph_id", -1)) if node.meta.get("recompute") is not None else -1


def _draws(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return name_of(node.target).endswith("rng_state")
    dropout = compat.argument(node, "dropout_p")  # attention kernels carry the tag even when they draw nothing
    return not (isinstance(dropout, int | float) and dropout == 0)


def _decides(node: fx.Node, work: Work, results: list[torch.Tensor], is_users_mask: bool) -> bool:
    """Whether the last bit of a float, or the order of a tie, could change a discrete result.

    The masks inside an op such as relu are no decisions: it is continuous where they flip.
    """
    name = name_of(node.target)
    if all(result.is_floating_point() or result.is_complex() for result in results) or work is Work.ATTENTION:
        return False
    if name in _ORDERINGS:
        return True
    if isinstance(node.meta["val"], tuple | list):
        results = tensors([user for user in node.users if user.target is operator.getitem and user.users])
    discrete = [result for result in results if not result.is_floating_point() and not result.is_complex()]
    if not discrete or "pool" in name:
        return False
    if work is Work.TRANSPORT:  # counts and indices that other ranks decided, unlike a payload packed in bytes
        return all(result.element_size() > 1 for result in discrete)
    if is_built_in(node.target) and not is_users_mask and all(result.dtype is torch.bool for result in discrete):
        return False
    sources = [source for source in node.all_input_nodes if name_of_node(source) != "prims::inductor_random"]
    return any(source.is_floating_point() for source in tensors(sources))


def name_of_node(node: fx.Node) -> str:
    """The name of the operator that a node calls; empty if it is no call."""
    return name_of(node.target) if node.op == "call_function" else ""


def _pin_inside(node: fx.Node) -> Pin | None:
    """A higher-order op runs whole, so anything pinned in its bodies pins it. So does a collective there."""
    for source in node.all_input_nodes:
        body = getattr(node.graph.owning_module, str(source.target), None) if source.op == "get_attr" else None
        for inner in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
            if inner.op == "call_function" and (results := tensors(inner)):
                work = work_of(inner.target, ())
                if pin := Pin.EFFECT if work is Work.TRANSPORT else pin_of(inner, work, results, is_users_mask=False):
                    return pin
    return None
