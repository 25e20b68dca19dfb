"""Replaces what an uncompiled block has saved with stand-ins, once the block returns. A graph's plan has its own."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import (
    is_compiled_node,
    named_saved_tensors,
    next_sequence_number,
    nodes_since,
    sequence_number,
)
from recut.compat.tensors import storage_key
from recut.ir.graph import Value
from recut.ops import tensors_in
from recut.ops.call import dtype_name
from recut.runtime.saved_tensors import RemadeView, replace_save
from recut.save_methods.base import Layout, SaveMethod
from recut.save_methods.exactness import EXTREMA, MASK_ARGUMENTS, operator_of_node, reads_logits

_WEIGHT_STEPS = 4  # a weight reaches its matmul through a cast, a transpose and a view at most


class BlockSaves:
    """The saved tensors of one call of a block, and the save methods that may keep them."""

    def __init__(self, methods: Sequence[SaveMethod]) -> None:
        self._methods = methods
        self._spans: list[tuple[range, bool]] = []  # autograd nodes by number, and whether their saves stay exact

    @contextlib.contextmanager
    def within(self, exact: bool) -> Iterator[None]:
        """Around a submodule whose saves stay exact, or else one that is opted in to lossy methods."""
        began = next_sequence_number()
        yield
        self._spans.append((range(began, next_sequence_number()), exact))

    def run(self, call: Callable[[], Any], inputs: Any) -> Any:
        """Calls the block. A storage is replaced only if every save of it can be, since one would hold it all."""
        began = next_sequence_number()
        with scope.entered(block_saves=self):
            result = call()
        outputs = tensors_in(tree_leaves(result))
        held_outside = set(map(storage_key, (*outputs, *tensors_in(tree_leaves(inputs)))))
        saves, methods = defaultdict(list), dict[int, list[SaveMethod]]()
        for node in nodes_since(outputs, began):
            for name, tensor, handle in named_saved_tensors(node):
                key = storage_key(tensor)
                saves[key].append((tensor, handle))
                allowed = methods.get(key, self._methods)
                methods[key] = [method for method in allowed if self._may_keep(method, node, name, tensor)]
        for key, sharing in saves.items():
            if methods[key] and key not in held_outside and len({tensor.dtype for tensor, _ in sharing}) == 1:
                method, rows = methods[key][0], _as_rows(sharing[0][0])
                parts, layout = method.store(rows, False), Layout(rows.dtype, rows.device, (0, 1))
                for tensor, handle in sharing:
                    replace_save(handle, RemadeView(functools.partial(method.load, parts, layout), tensor))
        return result

    def _may_keep(self, method: SaveMethod, node: Any, name: str, tensor: Tensor) -> bool:
        if not _is_activation(tensor) or tensor.untyped_storage().nbytes() % (_row_length(tensor) * tensor.itemsize):
            return False
        dtype = dtype_name(tensor.dtype)
        if not method.suits(Value(name, 0, dtype, tuple(tensor.shape), is_dense=True, is_mask=name in MASK_ARGUMENTS)):
            return False
        is_exact = next((exact for span, exact in self._spans if sequence_number(node) in span), None)
        is_exact = _is_sensitive(node, name, tensor) if is_exact is None else is_exact
        return not method.is_lossy or not (is_exact or operator_of_node(node.name()) in EXTREMA)


def _row_length(tensor: Tensor) -> int:
    return max(1, tensor.shape[-1])


def _as_rows(tensor: Tensor) -> Tensor:
    """A tensor's whole storage, as a matrix."""
    width = _row_length(tensor)
    rows = tensor.untyped_storage().nbytes() // tensor.itemsize // width
    return tensor.detach().as_strided((rows, width), (width, 1), 0)


def _is_activation(tensor: Tensor) -> bool:
    """Whether a tensor has dense rows and a gradient, unlike a statistic or a mask, and is no weight's cast."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.dim() or tensor.stride(-1) != 1:
        return False
    node: Any = tensor.grad_fn
    for _ in range(_WEIGHT_STEPS):
        if node is not None and len(node.next_functions) == 1:
            node = node.next_functions[0][0]
    return node is not None and not isinstance(getattr(node, "variable", None), torch.nn.Parameter)


def _is_sensitive(node: Any, name: str, tensor: Tensor) -> bool:
    """Whether a save is a compiled graph's, logits, or a router's scores outside its module."""
    operator = operator_of_node(node.name())
    are_attention_weights = operator in ("aten::softmax", "aten::safe_softmax") and tensor.dim() >= 4
    return is_compiled_node(node) or (reads_logits(operator) and not are_attention_weights)
