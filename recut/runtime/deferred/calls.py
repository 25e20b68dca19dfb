"""Calls of PyTorch's functions that have been recorded instead of run."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from recut.compat.aliases import tree_leaves
from recut.compat.autograd import is_partial_backward, pending_gradient_hooks
from recut.compat.deferring import unobserved, without_torch_function
from recut.runtime.deferred.operands import Operand, TensorLayout, compared


class RecordedCall:
    """One call. In its arguments, each real tensor is an `Operand`, and each deferred one is the call that makes it.

    `placeholder` takes the place of its result in autograd's graph. It has one element's memory until `fill` gives it
    the result's, so a hook or `autograd.grad` finds the whole gradient on it, whenever each loss was computed.
    """

    placeholder: Tensor
    layout: TensorLayout  # of its result

    def __init__(self, function: Callable[..., Any], arguments: Any, device: torch.device) -> None:
        self.function, self.arguments = function, arguments
        self.autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.has_history = torch.is_grad_enabled()
        given: list[Any] = []
        map_aggregate(arguments, given.append)
        self.sources = list(dict.fromkeys(one for one in given if isinstance(one, RecordedCall)))
        self.own_operands = [one for one in given if isinstance(one, Operand)]
        # The calls that this one needs, in the order in which they can run.
        self._earlier: list[RecordedCall] = list(
            dict.fromkeys(call for source in self.sources for call in source.chain)
        )
        # Those of the whole chain. The first two are a head's input and weight.
        self.operands: list[Operand] = [operand for call in self.chain for operand in call.own_operands]
        self.base: RecordedCall | None = None  # the call whose result this one's is a view of
        self.is_narrow = False  # its result has only a few numbers for each row
        self._hooks: Mapping[int, Any] = {}
        self._filled: Callable[[], Tensor | None] = lambda: None

    @property
    def chain(self) -> list[RecordedCall]:
        """The calls that this one needs, and then itself."""
        return [*self._earlier, self]

    @property
    def kind(self) -> Hashable:
        """All but its arguments."""
        return self.function, self.autocast, self.has_history

    @property
    def views(self) -> list[RecordedCall]:
        """The views that lead from `root` to this call."""
        return [] if self.base is None else [*self.base.views, self]

    @property
    def root(self) -> RecordedCall:
        """The call that makes its result's storage."""
        return self if self.base is None else self.base.root

    def apply(self, value_of: Callable[[Any], Any], arguments: Any = None) -> Any:
        """Runs the call, on what `value_of` gives for each operand and each earlier call among its arguments.

        A trace gives its own `arguments`, which have symbols.
        """
        args, kwargs = map_aggregate(
            arguments or self.arguments, lambda one: value_of(one) if isinstance(one, Operand | RecordedCall) else one
        )
        has_history = self.has_history and torch.is_grad_enabled()
        with torch.autocast(*self.autocast, cache_enabled=False), torch.set_grad_enabled(has_history):
            return self.function(*args, **kwargs)

    def apply_as_recorded(self, results: Mapping[RecordedCall, Tensor]) -> Any:
        """Runs the call on its own operands, as they were, and on the results of earlier calls."""
        with contextlib.ExitStack() as rewound:
            for operand in self.own_operands:
                rewound.enter_context(operand.rewound())
            return self.apply(lambda one: one.value if isinstance(one, Operand) else results[one])

    def _inputs(self, tensors: Sequence[Tensor]) -> dict[Any, Tensor]:
        values: dict[Any, Tensor] = dict(zip(self.operands, tensors, strict=True))
        for call in self._earlier:
            values[call] = call.apply(values.__getitem__)
        return {one: values[one] for one in (*self.own_operands, *self.sources)}

    def add_placeholder(self) -> None:
        """A view's placeholder is a view too, so that autograd follows a later write from one to the other.

        A narrow call is affine, so it is run on its sources' placeholders, and has its true history.
        """
        with unobserved():
            if self.base is not None or self.is_narrow:
                self.placeholder = self.apply(lambda one: one.tensor if isinstance(one, Operand) else one.placeholder)
            else:
                with torch.set_grad_enabled(self.layout.requires_grad):
                    self.placeholder = _Recomputed.apply(self, *self.edges(self.own_operands))

    def fill(self, results: Mapping[RecordedCall, Tensor]) -> Tensor:
        """Makes the placeholder the call's real result, and returns it."""
        if self.base is not None:
            self.base.fill(results)
        with without_torch_function():
            self.placeholder.data = results[self]
        if self.placeholder.requires_grad:
            self._hooks, self._filled = pending_gradient_hooks(self.placeholder), weakref.ref(self.placeholder)
        return self.placeholder

    def drop_placeholder(self) -> None:
        vars(self).pop("placeholder", None)

    def release(self) -> None:
        """Lets go of every tensor, once the call has run or never will."""
        self.drop_placeholder()
        for operand in self.own_operands:
            operand.release()

    @property
    def is_watched(self) -> bool:
        """In backward: whether something may wait for the gradient of this call's result."""
        result = self._filled()
        return bool(self._hooks) or (result is not None and (result.retains_grad or is_partial_backward()))

    def edges(self, operands: Sequence[Operand]) -> list[Tensor]:
        """The inputs of an autograd Function that gives gradients to some operands and to this call's sources."""
        return [*(operand.tensor for operand in operands), *(source.placeholder for source in self.sources)]

    def to_save(self) -> list[Any]:
        """What `check_saved` and `gradients` take."""
        return [one for operand in self.operands for one in (operand.tensor, operand.held, operand.sampled_values)]

    def check_saved(self, saved: Sequence[Tensor]) -> None:
        """In a backward that computes the logits again: has it fail if what they come from has changed."""
        compared(self.operands, saved[1::3], saved[2::3]).conclude()

    def gradients(self, saved: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """In backward: the gradients of this call's own operands and sources, by running the chain whole.

        They have a graph if backward makes one.
        """
        creates_graph = torch.is_grad_enabled()
        self.check_saved(saved)
        with torch.enable_grad():
            tensors = [tensor.view_as(tensor) for tensor in saved[::3]]
            for tensor, held in zip(tensors, saved[1::3], strict=True):
                tensor.data = held
            # One input may come from another, whose gradient must not include its share.
            inputs = {one: value.view_as(value) for one, value in self._inputs(tensors).items()}
            pairs = zip(tree_leaves(self.apply(inputs.__getitem__)), tangents, strict=True)
            results, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        wanted = [value for value in inputs.values() if value.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, given, create_graph=creates_graph, allow_unused=True))
        return [next(found) if value.requires_grad else None for value in inputs.values()]


class _Recomputed(torch.autograd.Function):
    """The history of a placeholder. If any gradient reaches it, backward runs the call."""

    @staticmethod
    def forward(ctx: Any, call: RecordedCall, *edges: Tensor) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call.to_save())
        return call.layout._replace(strides=[0] * len(call.layout.shape), requires_grad=False).empty()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if tangent is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.call.gradients(ctx.saved_tensors, [tangent])
