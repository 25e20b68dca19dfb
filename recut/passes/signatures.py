"""Tells which nodes are alike, so that lowering reads the operators and tensors of repeated blocks only once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from recut.compat.meta import CHECKPOINT_POLICY, FAKE_VALUE
from recut.compat.nodes import NUMBER_TYPES, binds_sizes, sympy_expression, tensor_signature
from recut.ops import is_built_in
from recut.passes.nodes import elements, result_nodes


class Signatures:
    """The signatures of one graph's nodes. A node's result must not change once it has been asked about."""

    def __init__(self) -> None:
        self._results: dict[fx.Node, str] = {}
        self._labels: dict[Hashable, str] = {}

    def of_result(self, node: fx.Node) -> str:
        """A label that nodes share if one operator gives them results of the same dtype, device, sizes and strides."""
        label = self._results.get(node)
        if label is None:
            key = node.target if node.op == "call_function" else None, _of_value(node.meta.get(FAKE_VALUE))
            label = self._results[node] = self._labels.setdefault(key, f"%{len(self._labels)}")
        return label

    def of_call(self, node: fx.Node) -> Hashable:
        """A key that calls share if they have like arguments and results, and so the same cost and the same pin.

        Only PyTorch's own operators are known to depend on nothing else. A call of any other is its own key.
        """
        if not is_built_in(node.target) or binds_sizes(node):
            return node
        # Constants count by their text, since 1, 1.0 and True are equal.
        arguments = repr(fx.map_arg((node.args, node.kwargs, node.all_input_nodes), self.of_result))
        is_single = isinstance(node.meta.get(FAKE_VALUE), torch.Tensor)
        unread = () if is_single else tuple(result is None for result in result_nodes(node))
        return self.of_result(node), arguments, unread, node.meta.get(CHECKPOINT_POLICY)


def _of_value(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return tensor_signature(value)
    if isinstance(value, NUMBER_TYPES):
        return type(value).__name__, sympy_expression(value)
    parts = elements(value)
    return id(value) if parts is None else tuple((key, _of_value(part)) for key, part in parts)
