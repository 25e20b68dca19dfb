"""Packs what an uncompiled block has saved, once the block returns. A graph's saves are its plan's to pack."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import compat
from recut.partitioner.packing import BLOCK
from recut.passes import mxfp8
from recut.runtime import scope
from recut.runtime.kinds import tensors_in
from recut.runtime.saves import replace_save

_WEIGHT_STEPS = 4  # a weight reaches its matmul through a cast, a transpose and a view at most
# The derivative of a maximum looks for it among the inputs, with `==`.
_SEARCHING = re.compile("Amax|Amin|(Max|Min)Backward|Median|Nanmedian|LinalgVectorNorm|(Scatter|Index|Segment)Reduce")


class Packing:
    """One block's call. It notes which autograd nodes were made by modules that stay exact, and by those opted in."""

    def __init__(self) -> None:
        self._spans: list[tuple[range, bool]] = []

    @contextlib.contextmanager
    def within(self, exact: bool) -> Iterator[None]:
        began = compat.next_sequence()
        yield
        self._spans.append((range(began, compat.next_sequence()), exact))

    def run(self, call: Callable[[], Any], inputs: Any) -> Any:
        """A storage is packed only if every save of it can be, since one exact save would hold it all."""
        began = compat.next_sequence()
        with scope.entered(packing=self):
            result = call()
        outputs = list(tensors_in(compat.tree_leaves(result)))
        exact = {compat.storage_key(tensor) for tensor in (*outputs, *tensors_in(compat.tree_leaves(inputs)))}
        saves = collections.defaultdict(list)
        for node in compat.nodes_since(outputs, began):
            told = next((is_exact for span, is_exact in self._spans if compat.sequence(node) in span), None)
            for name, tensor, handle in compat.named_saves(node):
                saves[compat.storage_key(tensor)].append((tensor, handle))
                sensitive = _SEARCHING.match(node.name()) or (told is None and _is_sensitive(node, name, tensor))
                if told or sensitive or not _is_activation(tensor):
                    exact.add(compat.storage_key(tensor))
        for key, sharing in saves.items():
            if key not in exact and len({tensor.dtype for tensor, _ in sharing}) == 1:
                parts = mxfp8.pack(_whole(sharing[0][0]), compiled=False)
                for tensor, handle in sharing:
                    packed = _Packed(parts, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset()))
                    replace_save(handle, packed)
        return result


@dataclass(frozen=True)
class _Packed:
    parts: tuple[Tensor, Tensor]
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def unpack(self) -> Tensor:
        return mxfp8.unpack(*self.parts, self.dtype, (0, 1)).as_strided(*self.layout)


def _whole(tensor: Tensor) -> Tensor:
    """A tensor's storage, one block to a row."""
    blocks = tensor.untyped_storage().nbytes() // tensor.itemsize // BLOCK
    return tensor.detach().as_strided((blocks, BLOCK), (BLOCK, 1), 0)


def _is_activation(tensor: Tensor) -> bool:
    """A float matrix of whole blocks that has a gradient, unlike a statistic or a mask, and is no weight's cast."""
    if type(tensor) is not Tensor or tensor.dtype not in mxfp8.FLOATS or tensor.layout != torch.strided:
        return False
    node: Any = tensor.grad_fn
    for _ in range(_WEIGHT_STEPS):
        if node is not None and len(node.next_functions) == 1:
            node = node.next_functions[0][0]
    blocks = tensor.dim() > 1 and tensor.shape[-1] % BLOCK == 0 and tensor.stride(-1) == 1
    whole = tensor.untyped_storage().nbytes() % (BLOCK * tensor.itemsize) == 0
    return blocks and whole and node is not None and not isinstance(getattr(node, "variable", None), torch.nn.Parameter)


def _is_sensitive(node: Any, name: str, tensor: Tensor) -> bool:
    """A compiled graph's save, an attention bias, logits, or a router's scores outside its module."""
    kind = node.name()
    scores = tensor.dim() < 4 and kind.startswith("Softmax")
    return scores or kind.startswith(("CompiledFunction", "LogSoftmax", "Logsumexp")) or name.startswith("attn_")
