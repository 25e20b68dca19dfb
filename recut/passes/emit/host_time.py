"""Cuts the host time of an emitted graph that runs operator by operator. It runs the same kernels afterwards.

Half of such a graph's calls are views, and a call through `torch.ops` takes longer than a small kernel does.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import op_name, tensor_signature

_aten = torch.ops.aten
# Views that begin where their argument does, so that two with the same sizes and strides are the same tensor.
_RESHAPES = {_aten.view.default, _aten._unsafe_view.default, _aten.t.default, _aten.transpose.int}
_RESHAPES |= {_aten.permute.default, _aten.expand.default, _aten.detach.default, _aten.alias.default}
# Operators whose method of the same name takes the same arguments.
_METHODS = {*_RESHAPES, _aten.unsqueeze.default, _aten.mm.default, _aten.bmm.default, _aten.addmm.default}
_METHODS |= {_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.mul.Scalar, _aten.div.Tensor, _aten.div.Scalar}
_METHODS |= {_aten.neg.default, _aten.rsqrt.default, _aten.pow.Tensor_Scalar, _aten.sum.dim_IntList, _aten.mean.dim}
_METHODS -= {_aten._unsafe_view.default, _aten.alias.default}


def cut_host_time(graph: fx.Graph) -> None:
    """Edits the graph in place."""
    for node in graph.nodes:
        if node.target in _RESHAPES and (same := _same_tensor(node)) is not None:
            node.replace_all_uses_with(same, delete_user_cb=lambda user: user.op != "output")
    for node in reversed(graph.nodes):
        if node.target in _RESHAPES and not node.users:
            graph.erase_node(node)
        elif node.target in _METHODS and isinstance(_value(node.args[0]), Tensor):
            # A real kernel may lay its result out otherwise than its fake one did, so that a view needs a copy.
            name = "reshape" if node.target is _aten.view.default else op_name(node.target).partition("::")[2]
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method(name, node.args, node.kwargs))
            graph.erase_node(node)


def _same_tensor(view: fx.Node) -> fx.Node | None:
    """The earliest node in a chain of views that the last of them equals."""
    found, source, own = None, view, _value(view)
    while isinstance(own, Tensor) and source.target in _RESHAPES:
        source = source.all_input_nodes[0]
        if isinstance(other := _value(source), Tensor) and tensor_signature(other) == tensor_signature(own):
            found = source
    return found


def _value(argument: object) -> object:
    return argument.meta.get(FAKE_VALUE) if isinstance(argument, fx.Node) else None
