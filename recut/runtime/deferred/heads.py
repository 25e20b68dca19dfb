"""Finds the head in a model's uncompiled forward, and makes its result a deferred tensor."""

from __future__ import annotations

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recut import scope
from recut.compat.aliases import tree_leaves, tree_map_only
from recut.compat.autograd import current_saved_tensors_hooks, next_sequence_number, nodes_since
from recut.compat.deferring import (
    hooks_after_forward,
    is_in_function_forward,
    modules_running_in,
    without_torch_function,
)
from recut.compat.frames import never_compiled
from recut.compat.fsdp import is_fsdp2_unit
from recut.compat.inference import can_compile_for
from recut.compat.modules import PATH_DETOURS
from recut.compat.tensors import is_tensor
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.ops.call import dtype_name
from recut.ops.cost import device_name
from recut.options import TILE_LOSS, Compiler, Options
from recut.passes.loops.program import ROW_MULTIPLE
from recut.passes.rewrites import skip_rows
from recut.runtime.deferred.logits import Logits
from recut.runtime.deferred.operands import CopyOnWrite
from recut.runtime.deferred.record import HeadRecord
from recut.runtime.deferred.returned import ReturnedLogits
from recut.runtime.deferred.tensor import OFFLOADING, DeferredTensor, may_defer, new_deferred
from recut.runtime.deferred.tiled import TileSettings

# With "auto", a head is tiled if it makes rows this many times wider. Narrower logits take no more than a block does.
_WIDER = 8
_LOSS_BYTES = 12  # for each logit, with no gradients: its FP32 copy, one that is shifted or capped, and its softmax
_PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm"))
# What Dynamo and the storage say of a deferred tensor that they cannot use.
# In an error. Dynamo names the class or, if it has traced into a method, the file.
_NEEDS_MEMORY = (DeferredTensor.__name__, inspect.getfile(DeferredTensor), "Cannot access data pointer")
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


def _has_strange_hooks(module: nn.Module) -> bool:
    """Whether something may see a module's result, or free its weight, in a way that recut does not know."""
    owners = (str(getattr(hook, "__module__", "")) for hook in hooks_after_forward(module))
    if not all(owner.startswith("torch.distributed.fsdp.") or OFFLOADING.search(owner) for owner in owners):
        return True
    return type(module).__module__.startswith("torch.distributed") and not is_fsdp2_unit(module)


class Heads(TorchFunctionMode):
    """The heads of one call of a model. As a mode it is in force in wide linear layers, or `is_anywhere` but in blocks.

    A call with no gradients gives `free_bytes`, and defers only the logits that would not fit in those.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        block_paths: Collection[str],
        returned: ReturnedLogits,
        free_bytes: Callable[[], float] | None,
        is_anywhere: bool,
    ) -> None:
        super().__init__()
        self.logits: list[Logits] = []
        self.declined: list[tuple[str, str, str]] = []  # the rewrite, a head's path, and why it was not deferred
        self._model, self._options, self._returned, self._free_bytes = model, options, returned, free_bytes
        self._widening = least_widening(options) or math.inf
        self._block_paths, self._has_run_block = block_paths, False
        self.is_anywhere, self._is_training = is_anywhere, free_bytes is None
        self._outer_hooks = current_saved_tensors_hooks()
        self._first_node = next_sequence_number()
        self._copies = CopyOnWrite()  # in force while a deferred call has yet to run, in either pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or getattr(func, "__name__", "") not in _PRODUCTS or kwargs:
            return func(*args, **(kwargs or {}))
        return self._product(func, args)

    @never_compiled
    def _product(self, function: Any, args: Any) -> Any:
        if not (elements := self._elements_of_head(function, args)):
            return function(*args)
        around, budget = modules_running_in(self._model), scope.current.budget if self._is_training else None
        path = _path_in(self._model, around[0]) if around else ""
        if budget is not None and budget.claim_whole_head(path, elements):
            return function(*args)
        if (reason := self._refusal(path, around, args)) is not None:
            self.declined.append((TILE_LOSS, path, reason))
            return function(*args)
        hidden, weight = args[:2]
        kind = hidden.device.type
        dtype = dtype_name(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype)
        no_skipping = skip_rows.refusal(self._options, 2 * elements * hidden.shape[-1], dtype, device_name([hidden]))
        fuses = self._options.compiler is Compiler.INDUCTOR and hidden.is_cuda and can_compile_for(hidden.device)
        room_bytes = None if budget is None else budget.tile_room_bytes
        settings = TileSettings(
            weakref.ref(self._model), hidden.device, no_skipping is None, fuses, room_bytes, self._outer_hooks
        )
        record = HeadRecord(path, elements, isinstance(weight, nn.Parameter), no_skipping)
        self.logits.append(logits := Logits(record, settings, self._copies, new_deferred, self._is_training))
        with without_torch_function():
            if (deferred := logits.call(function, args, {})) is NotImplemented:
                return function(*args)
        if any(map(is_fsdp2_unit, around)):
            logits.on_read = lambda count_bytes: None if record.runs else self._returned.sharded_in_vain.add(path)
        return deferred

    def _elements_of_head(self, function: Any, args: Any) -> int:
        """The elements of a product's result, or 0 unless it may be a head that gains from tiles."""
        if len(args) < 2 or not all(map(is_tensor, args[:2])) or scope.current.region is not None:
            return 0
        hidden, weight = args[:2]
        if hidden.is_nested or weight.is_nested or hidden.is_meta or hidden.dim() < 2 or weight.dim() != 2:
            return 0
        rows, width = math.prod(hidden.shape[:-1]), weight.shape[0 if function.__name__ == "linear" else 1]
        if width < self._widening * hidden.shape[-1] or rows < 2 * ROW_MULTIPLE:
            return 0
        if self._free_bytes is not None:
            gains = self._has_run_block and rows * width * (hidden.itemsize + _LOSS_BYTES) > self._free_bytes()
            gains &= not torch.is_grad_enabled()
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
            gains = not self._precedes_blocks(hidden)
        else:  # a teacher's, which may meet a head that trains
            gains = self._has_run_block and not is_in_function_forward()
        return rows * width if gains else 0

    def _refusal(self, path: str, around: Iterable[nn.Module], args: Any) -> str | None:
        if any(map(_has_strange_hooks, around)):
            return "it has hooks, which may free its weight before the loss"
        if path in self._returned.sharded_in_vain:
            return "it is an FSDP unit, and its logits had to be made whole in an earlier call"
        if not may_defer(args, self._outer_hooks):
            return "it runs under a checkpoint or unknown saved-tensor hooks, or on a sparse tensor or a subclass"
        return None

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
        """Calls the model. Its result has real tensors, but for logits whose loss has run in tiles or may yet."""
        try:
            with scope.entered(heads=self), self if self.is_anywhere else contextlib.nullcontext():
                result = forward()
            if self._free_bytes is not None or not self._returned.are_read:
                for logits in self.logits:
                    logits.outlive_call(self._returned.note_read)
            return self._made_real(result, "the model returns them, for its caller to read", lambda one: one.is_lasting)
        except RuntimeError as error:
            if not self.logits or not any(words in str(error) for words in _NEEDS_MEMORY):
                raise
            raise ReplayError(
                "the logits were given to a C++ extension, or to a function that is compiled with fullgraph=True, "
                'before recut had computed them. Give it logits.view_as(logits), or set rewrites="none".'
            ) from error
        finally:
            self._copies.stop()
            for logits in self.logits:
                logits.end_call()

    def before_block(self, inputs: Any) -> Any:
        """A block's inputs with real tensors. Only a teacher's logits stay deferred while a block runs."""
        self._has_run_block, inputs = True, self._made_real(inputs, "a block runs after them", Logits.outlast_blocks)
        if not any(logits.is_in_graph for logits in self.logits):
            self._copies.stop()
        return inputs

    def _made_real(self, values: Any, reason: str, stays: Callable[[Logits], bool]) -> Any:
        """Any other deferred tensor that is still held is made too, while the weights last, unless it `stays`."""
        leaves = tree_leaves(values) if self.logits else ()
        if any(isinstance(leaf, DeferredTensor) and not leaf.is_lasting for leaf in leaves):
            values = tree_map_only(DeferredTensor, lambda one: one if one.is_lasting else one.computed(reason), values)
        with without_torch_function():
            for logits in self.logits:
                if not stays(logits):
                    logits.make_real(reason)
        return values
