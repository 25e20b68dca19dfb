"""Finds the head in a model's uncompiled forward, and makes its result a deferred tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import next_sequence_number, nodes_since
from recut.compat.deferring import has_forward_hooks, set_outermost_dispatch_mode, without_torch_function
from recut.compat.frames import calling_modules, never_compiled
from recut.compat.modules import PATH_DETOURS
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.options import TILE_LOSS, Options
from recut.passes.tiling.kernels import ROW_MULTIPLE
from recut.runtime.deferred.operands import CopyOnWrite
from recut.runtime.deferred.tensor import DeferredTensor, Logits, may_defer

# With "auto", a head is tiled if it makes rows this many times wider. Narrower logits take no more than a block does.
_WIDER = 8
_PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm"))
# What Dynamo and the storage say of a deferred tensor that they cannot use.
_NEEDS_MEMORY = (DeferredTensor.__name__, "Cannot access data pointer")


def least_widening(options: Options) -> int | None:
    """How many times wider a product must make its rows to be tiled, or None if none is."""
    return None if TILE_LOSS not in options.allowed_rewrites else _WIDER if options.rewrites == "auto" else 2


def head_modules(model: nn.Module, blocks: Iterable[nn.Module], options: Options) -> list[nn.Module]:
    """The linear layers outside the blocks that may be heads."""
    widening, inside = least_widening(options), {module for block in blocks for module in block.modules()}
    linear = (it for it in model.modules() if isinstance(it, nn.Linear) and it not in inside and it is not model)
    return [it for it in linear if widening and it.out_features >= widening * it.in_features]


class HeadSize(NamedTuple):
    """What a deferred head would take beyond what was recorded, if it had no tiles."""

    path: str
    elements: int  # of its logits
    peak_bytes: int  # at most
    forward_bytes: int  # all that its forward makes


class Heads(TorchFunctionMode):
    """The heads of one call of a model. As a mode, it is in force only where a head may run."""

    def __init__(self, model: nn.Module, widening: int, block_paths: Collection[str]) -> None:
        super().__init__()
        self.logits: list[Logits] = []
        self.declined: list[tuple[str, str]] = []  # a head's path, and why it was not deferred
        self._model, self._widening = model, widening
        self._block_paths, self._has_run_block = block_paths, False
        self._first_node = next_sequence_number()
        self._copies = CopyOnWrite()  # in force while a deferred call has yet to run, in either pass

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
        if self._precedes_blocks(hidden):
            return function(*args)
        callers = [module for _, module in calling_modules(None)]
        callers = callers[callers.index(self._model) + 1 :] if self._model in callers else callers[-1:]
        path = next((path for path, module in self._model.named_modules() if [module] == callers[-1:]), "")
        if any(has_forward_hooks(it) or type(it).__module__.startswith("torch.distributed") for it in callers):
            self.declined.append((path, "it has hooks, such as FSDP's, which may free its weight before the loss"))
            return function(*args)
        if (budget := scope.current.budget) is not None and budget.claim_whole_head(path, rows * width):
            return function(*args)
        self.logits.append(logits := Logits(path, rows * width, self._copies))
        set_outermost_dispatch_mode(self._copies, is_on=True)
        with without_torch_function():
            return logits.defer(*logits.record(function, args, {}, hidden.device))

    def _precedes_blocks(self, hidden: Tensor) -> bool:
        """Whether no block has run yet. One that ran inside a graph shows only in autograd's history, if it trains."""
        if self._has_run_block:
            return False
        prefixes, weights = tuple(f"{path}." for path in self._block_paths), set()
        for name, weight in self._model.named_parameters():
            path = ".".join(step for step in name.split(".") if step not in PATH_DETOURS)
            if weight.requires_grad and path.startswith(prefixes):
                weights.add(id(weight))
        nodes = nodes_since([hidden], self._first_node)
        leaves = (getattr(following, "variable", None) for node in nodes for following, _ in node.next_functions)
        return bool(weights) and weights.isdisjoint(map(id, leaves))

    def run(self, forward: Callable[[], Any]) -> Any:
        """Calls the model, and returns its result with real tensors."""
        reason = 'the model returns the logits; if a training step does not read them, set outputs=["loss"]'
        try:
            with scope.entered(heads=self):
                result = forward()
            return self._made_real(result, reason)
        except RuntimeError as error:
            if not self.logits or not any(words in str(error) for words in _NEEDS_MEMORY):
                raise
            raise ReplayError(
                "the logits were given to a C++ extension, or to a function that is compiled with fullgraph=True, "
                'before recut had computed them. Give it logits.view_as(logits), or set rewrites="none".'
            ) from error
        finally:
            self._stop_copying()
            for logits in self.logits:
                logits.abandon()

    def before_block(self, inputs: Any) -> Any:
        """A block's inputs with real tensors. No product stays deferred while a block runs, which may be compiled."""
        self._has_run_block, inputs = True, self._made_real(inputs, "a block runs after them")
        if not any(logits.is_in_graph for logits in self.logits):
            self._stop_copying()
        return inputs

    def _stop_copying(self) -> None:
        if self.logits:
            set_outermost_dispatch_mode(self._copies, is_on=False)
            self._copies.release()

    def _made_real(self, values: Any, reason: str) -> Any:
        """Any other deferred tensor that is still held is made too, while the weights last."""
        if self.logits and any(isinstance(leaf, DeferredTensor) for leaf in tree_leaves(values)):
            values = tree_map_only(DeferredTensor, lambda tensor: tensor.computed(reason), values)
        with without_torch_function():
            for logits in self.logits:
                logits.make_real(reason)
        return values

    @property
    def applied(self) -> tuple[tuple[str, str, str], ...]:
        return tuple((TILE_LOSS, it.path, tiled.description) for it in self.logits for tiled in it.tiled)

    @property
    def not_applied(self) -> tuple[tuple[str, str, str], ...]:
        made = ((it.path, f"the logits were made whole: {it.reason}") for it in self.logits if it.reason)
        return tuple((TILE_LOSS, *pair) for pair in (*self.declined, *made))

    @property
    def sizes(self) -> list[HeadSize]:
        return [
            HeadSize(
                logits.path,
                logits.count,
                sum(tiled.whole_bytes for tiled in logits.tiled),
                sum(tiled.whole_forward_bytes for tiled in logits.tiled),
            )
            for logits in self.logits
        ]
