"""Finds the head in a model's uncompiled forward, and makes its result a deferred tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.deferring import has_forward_hooks, without_torch_function
from recut.compat.frames import calling_modules, never_compiled
from recut.ops import tensors_in
from recut.options import TILE_LOSS, Options
from recut.passes.tiling.kernels import ROW_MULTIPLE
from recut.runtime.deferred.tensor import DeferredTensor, Logits, may_defer

# With "auto", a head is tiled if it makes rows this many times wider. Narrower logits take no more than a block does.
_WIDER = 8
_PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm"))


def least_widening(options: Options) -> int | None:
    """How many times wider a product must make its rows to be tiled, or None if none is."""
    return None if TILE_LOSS not in options.allowed_rewrites else _WIDER if options.rewrites == "auto" else 2


def head_modules(model: nn.Module, blocks: Iterable[nn.Module], options: Options) -> list[nn.Module]:
    """The linear layers outside the blocks that may be heads."""
    widening, inside = least_widening(options), {module for block in blocks for module in block.modules()}
    linear = (it for it in model.modules() if isinstance(it, nn.Linear) and it not in inside and it is not model)
    return [it for it in linear if widening and it.out_features >= widening * it.in_features]


class Heads(TorchFunctionMode):
    """The heads of one call of a model. As a mode, it is in force only where a head may run."""

    def __init__(self, model: nn.Module, widening: int) -> None:
        super().__init__()
        self.logits: list[Logits] = []
        self.declined: list[tuple[str, str]] = []  # a head's path, and why it was not deferred
        self._model, self._widening = model, widening

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or getattr(func, "__name__", "") not in _PRODUCTS or kwargs:
            return func(*args, **(kwargs or {}))
        return self._product(func, args)

    @never_compiled
    def _product(self, function: Any, args: Any) -> Any:
        if len(args) < 2 or not may_defer(args) or not torch.is_grad_enabled() or args[1].dim() != 2:
            return function(*args)
        hidden, weight = args[:2]
        width = weight.shape[0 if function.__name__ == "linear" else 1]
        rows = math.prod(hidden.shape[:-1])
        is_head = hidden.dim() > 1 and width >= self._widening * hidden.shape[-1] and rows >= 2 * ROW_MULTIPLE
        if not is_head or hidden.is_meta or not any(it.requires_grad for it in tensors_in(args)):
            return function(*args)
        callers = [module for _, module in calling_modules(None)]
        callers = callers[callers.index(self._model) + 1 :] if self._model in callers else callers[-1:]
        path = next((path for path, module in self._model.named_modules() if [module] == callers[-1:]), "")
        if any(has_forward_hooks(it) or type(it).__module__.startswith("torch.distributed") for it in callers):
            self.declined.append((path, "it has hooks, such as FSDP's, which may free its weight before the loss"))
            return function(*args)
        logits = Logits(path, rows * width)
        self.logits.append(logits)
        with without_torch_function():
            return logits.defer(*logits.record(function, args, {}, hidden.device))

    def finish(self, result: Any) -> Any:
        """The model's result with real tensors. Any other that is still held is made too, while the weights last."""
        if not self.logits:
            return result
        reason = 'the model returns the logits; if a training step does not read them, set outputs=["loss"]'
        if any(isinstance(it, DeferredTensor) for it in tree_leaves(result)):
            result = tree_map_only(DeferredTensor, lambda it: it.computed(reason), result)
        with without_torch_function():
            for logits in self.logits:
                logits.make_real(reason)
        return result

    @property
    def applied(self) -> tuple[tuple[str, str, str], ...]:
        return tuple((TILE_LOSS, it.path, tiled.description) for it in self.logits for tiled in it.tiled)

    @property
    def not_applied(self) -> tuple[tuple[str, str, str], ...]:
        made = ((it.path, f"the logits were made whole: {it.reason}") for it in self.logits if it.reason)
        return tuple((TILE_LOSS, *pair) for pair in (*self.declined, *made))

    @property
    def whole_bytes(self) -> int:
        """The most that the heads could take with no tiles."""
        return sum(tiled.whole_bytes for it in self.logits for tiled in it.tiled)
