"""Finds the head in a model's uncompiled forward, and makes its result a deferred tensor."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import next_sequence_number, nodes_since
from recut.compat.deferring import (
    has_forward_hooks,
    running_modules,
    set_outermost_dispatch_mode,
    without_torch_function,
)
from recut.compat.frames import never_compiled
from recut.compat.modules import PATH_DETOURS
from recut.compat.tensors import is_tensor
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.ops.cost import device_name
from recut.options import TILE_LOSS, Options
from recut.passes.rewrites import skip_rows
from recut.passes.tiling.kernels import ROW_MULTIPLE
from recut.passes.tiling.program import dtype_name
from recut.runtime.deferred.operands import CopyOnWrite
from recut.runtime.deferred.record import HeadRecord
from recut.runtime.deferred.returned import ReturnedLogits
from recut.runtime.deferred.tensor import DeferredTensor, Logits, may_defer

# With "auto", a head is tiled if it makes rows this many times wider. Narrower logits take no more than a block does.
_WIDER = 8
_LOSS_BYTES = 12  # for each logit, with no gradients: its FP32 copy, one that is shifted or capped, and its softmax
_PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm"))
# What Dynamo and the storage say of a deferred tensor that they cannot use.
_NEEDS_MEMORY = (DeferredTensor.__name__, "Cannot access data pointer")
_PATHS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def least_widening(options: Options) -> int | None:
    """How many times wider a product must make its rows to be tiled, or None if none is."""
    return None if TILE_LOSS not in options.allowed_rewrites else _WIDER if options.rewrites == "auto" else 2


def head_modules(model: nn.Module, blocks: Iterable[nn.Module], options: Options) -> list[nn.Module]:
    """The linear layers outside the blocks that may be heads."""
    widening, inside = least_widening(options), {module for block in blocks for module in block.modules()}
    outside = (module for module in model.modules() if module not in inside and module is not model)
    linear = (module for module in outside if isinstance(module, nn.Linear))
    return [layer for layer in linear if widening and layer.out_features >= widening * layer.in_features]


def _path_in(model: nn.Module, module: nn.Module) -> str:
    """A module's name in a model. The model is searched only if the module is not where it was last time."""
    with contextlib.suppress(KeyError, AttributeError):
        if model.get_submodule(_PATHS[module]) is module:
            return _PATHS[module]
    _PATHS[module] = next((path for path, known in model.named_modules() if known is module), "")
    return _PATHS[module]


def _has_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) or type(module).__module__.startswith("torch.distributed")


class Heads(TorchFunctionMode):
    """The heads of one call of a model. As a mode, it is in force only where a head may run.

    A call with no gradients gives `free_bytes`, and defers only the logits that would not fit in those.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        block_paths: Collection[str],
        returned: ReturnedLogits,
        free_bytes: Callable[[], float] | None,
    ) -> None:
        super().__init__()
        self.logits: list[Logits] = []
        self.declined: list[tuple[str, str, str]] = []  # the rewrite, a head's path, and why it was not deferred
        self._model, self._options, self._returned, self._free_bytes = model, options, returned, free_bytes
        self._widening = least_widening(options) or math.inf
        self._block_paths, self._has_run_block = block_paths, False
        self._first_node = next_sequence_number()
        self._copies = CopyOnWrite()  # in force while a deferred call has yet to run, in either pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or getattr(func, "__name__", "") not in _PRODUCTS or kwargs:
            return func(*args, **(kwargs or {}))
        return self._product(func, args)

    @never_compiled
    def _product(self, function: Any, args: Any) -> Any:
        is_training = self._free_bytes is None
        if len(args) < 2 or not all(map(is_tensor, args[:2])) or torch.is_grad_enabled() != is_training:
            return function(*args)
        if scope.current.region is not None or any(operand.is_nested for operand in args[:2]) or args[1].dim() != 2:
            return function(*args)
        hidden, weight = args[:2]
        width = weight.shape[0 if function.__name__ == "linear" else 1]
        rows = math.prod(hidden.shape[:-1])
        is_head = hidden.dim() > 1 and width >= self._widening * hidden.shape[-1] and rows >= 2 * ROW_MULTIPLE
        if not is_head or hidden.is_meta or not self._gains_from_tiles(args, rows * width):
            return function(*args)
        callers = running_modules()
        innermost = next(callers, self._model)
        path = _path_in(self._model, innermost)
        if (budget := scope.current.budget) is not None and is_training and budget.claim_whole_head(path, rows * width):
            return function(*args)
        around = [innermost, *callers]
        if any(map(_has_hooks, around[: around.index(self._model)] if self._model in around else around[:1])):
            self.declined.append(
                (TILE_LOSS, path, "it has hooks, such as FSDP's, which may free its weight before the loss")
            )
            return function(*args)
        if not may_defer(args):
            self.declined.append(
                (TILE_LOSS, path, "it runs under saved-tensor hooks, or on a sparse tensor or a tensor subclass")
            )
            return function(*args)
        kind = hidden.device.type
        dtype = dtype_name(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype)
        no_skipping = skip_rows.refusal(self._options, 2 * rows * weight.numel(), dtype, device_name([hidden]))
        self.logits.append(logits := Logits(HeadRecord(path, rows * width, no_skipping), hidden.device, self._copies))
        with without_torch_function():
            deferred = logits.call(function, args, {})
        set_outermost_dispatch_mode(self._copies, is_on=True)
        return function(*args) if deferred is NotImplemented else deferred

    def _gains_from_tiles(self, args: Any, elements: int) -> bool:
        if self._free_bytes is None:
            return any(tensor.requires_grad for tensor in tensors_in(args)) and not self._precedes_blocks(args[0])
        return self._has_run_block and elements * (args[0].itemsize + _LOSS_BYTES) > self._free_bytes()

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
        """Calls the model. Its result has real tensors, but for logits whose loss has run in tiles."""
        try:
            with scope.entered(heads=self):
                result = forward()
            if self._free_bytes is not None or not self._returned.are_read:
                for logits in self.logits:
                    logits.outlive_call(self._returned.note_read)
            return self._made_real(result, "the model returns them, for its caller to read")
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
                logits.end_call()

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
        leaves = tree_leaves(values) if self.logits else ()
        if any(isinstance(leaf, DeferredTensor) and not leaf.is_lasting for leaf in leaves):
            values = tree_map_only(DeferredTensor, lambda one: one if one.is_lasting else one.computed(reason), values)
        with without_torch_function():
            for logits in self.logits:
                if not logits.is_lasting:
                    logits.make_real(reason)
        return values
