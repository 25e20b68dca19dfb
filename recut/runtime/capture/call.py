"""One call of a captured block, from its forward to its backward.

AOTAutograd's Function is the call's autograd node, but holds none of its saved tensors. Which those are depends on the
schedule, so the call holds them, and does for them what autograd would: hooks, version checks and freeing.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import (
    after_backward,
    current_saved_tensors_hooks,
    gradient_hooks,
    is_compiled_node,
    next_sequence_number,
    nodes_since,
    retains_graph,
    running_node,
)
from recut.compat.compilers import BoxedFn, CompiledFn
from recut.compat.frames import never_compiled
from recut.compat.joint import saved_order
from recut.compat.tensors import is_tensor, running_backward, storage_key, version_of
from recut.errors import ReplayError
from recut.ops import SMALL_BYTES
from recut.runtime.capture.refusals import is_own_function
from recut.runtime.capture.second_order import ForwardSettings, differentiate_again
from recut.runtime.offloads import OffloadedTensor, is_offloadable
from recut.runtime.rereads import NO_REREADS, Rereads
from recut.runtime.saved_tensors import HookedTensor, modified_in_place

VALUE = "recut_value"  # on a saved node: its position among the planner's values
_OBJECT, _NUMBER = 2, 3  # in `saved_order`
_forward = threading.local()


class TracedBlock(NamedTuple):
    """Dynamo's graph of a block, and what every call needs to know of it."""

    module: fx.GraphModule
    written_inputs: Sequence[int]
    inner_results: Sequence[int]
    has_custom_functions: bool


class Halves(NamedTuple):
    """The forward and backward of one schedule. Forward gives its results, then tensors to save, then other saves."""

    result_count: int
    values: Sequence[int | None]  # of the saved tensors, in the planner's graph
    first_number: int  # among the saves
    returned: Sequence[int]  # the saved tensors that are results too
    forward: BoxedFn = list
    backward: Callable[[frozenset[int]], BoxedFn] = lambda _: list  # given the results that get no gradient
    rereads: Rereads = NO_REREADS
    accepts: Callable[[Mapping[str, int]], bool] | None = None  # whether generated code holds for some sizes

    @staticmethod
    def of(forward: fx.GraphModule, result_count: int) -> Halves:
        """The layout of an emitted forward graph."""
        made = tree_leaves(forward.graph.output_node().args)
        results, saves = made[:result_count], made[result_count:]
        values = [node.meta.get(VALUE) for node in saves if saved_order(node) < _OBJECT]
        returned = [at for at, node in enumerate(saves[: len(values)]) if node in results]
        return Halves(result_count, values, sum(saved_order(node) < _NUMBER for node in saves), returned)


class Offloaded(NamedTuple):
    """What a call sends to the host, if its model offloads."""

    inputs: Collection[int] | None = None  # by position among the arguments; with None, all that the host has room for
    values: Collection[int] = ()


def run_forward(inputs: list[Any]) -> Sequence[Any]:
    """What AOTAutograd calls as the forward of every captured block."""
    return _forward.call.forward(inputs)  # type: ignore[no-any-return]


def run_backward(tangents: list[Any]) -> Sequence[Any]:
    """And as the backward."""
    return running_node().recut_call.backward(tangents)  # type: ignore[no-any-return]


class CapturedCall:
    """The tensors that one call has saved. Its autograd node keeps it alive.

    `on_refusal` is told of a use that only a wrapper supports.
    """

    def __init__(
        self,
        traced: TracedBlock,
        halves: Halves,
        args: Sequence[Any],
        offloaded: Offloaded,
        draws: bool,
        on_refusal: Callable[[str], None],
    ) -> None:
        self._traced, self._halves, self._offloaded, self._on_refusal = traced, halves, offloaded, on_refusal
        self._args: Sequence[Any] | None = args  # for a second derivative, which runs forward again
        self._settings = ForwardSettings.now(args, draws)
        self.saves: list[Any] = []
        self._versions: list[int] | None = None  # of the saved tensors; None once they are freed
        self._is_packed = False
        self._was_partial = False  # the backward that freed the saves had no gradient for some results
        self._result_of: dict[int, int] = {}  # by output of the node: its position among the block's results
        self._missing: frozenset[int] = frozenset()
        self._inner_hooks: list[dict[int, Any]] = []  # of each result that the graph reads too
        self._entered_in = -1  # the latest backward that has run it

    def run(self, compiled: CompiledFn) -> Sequence[Any]:
        """Calls AOTAutograd's function, and attaches this call to the node that it makes."""
        args, began = self._args, next_sequence_number()
        assert args is not None
        _forward.call = self
        try:
            results = compiled(*args)
        finally:
            del _forward.call
        changed = [*filter(is_tensor, results), *(args[at] for at in self._traced.written_inputs)]
        for node in filter(is_compiled_node, nodes_since(changed, began)):
            node.recut_call = self
            node.register_prehook(self._before_backward)
            own = ((at, result) for at, result in enumerate(results) if is_tensor(result) and result.grad_fn is node)
            self._result_of = {result.output_nr: at for at, result in own}
            self._halves.rereads.watch(node, args, results, _saves_of)
        for result in (results[at] for at in self._traced.inner_results if results[at].requires_grad):
            result.register_hook(functools.partial(_on_inner_gradient, weakref.ref(self), weakref.ref(result)))
            self._inner_hooks.append(gradient_hooks(result))
        return results

    def forward(self, inputs: list[Any]) -> Sequence[Any]:
        halves = self._halves
        made = halves.forward(inputs)
        self.saves = saves = list(made[halves.result_count :])
        for at in halves.returned:  # a result is about to refer to the node, which refers to this call
            saves[at] = saves[at].detach()
        count = len(halves.values)
        if halves.rereads.inputs:
            self._copy_small_rereads(count)
        self._versions = list(map(version_of, saves[:count]))
        if (hooks := current_saved_tensors_hooks()) is not None:
            saves[:count] = [HookedTensor(tensor, hooks) for tensor in saves[:count]]
            self._is_packed, self._args = True, None
        elif scope.current.offloads is not None:
            self._offload(scope.current.offloads)
        return made[: halves.result_count]

    def _copy_small_rereads(self, count: int) -> None:
        """With no recompute, other code may write to a tensor that only a replay reads. So a small one is copied."""
        assert self._args is not None
        small = set(map(storage_key, self._halves.rereads.to_copy(self._args)))
        for at, tensor in enumerate(self.saves[:count] if small else ()):
            if storage_key(tensor) in small and tensor.nbytes <= SMALL_BYTES and tensor.is_contiguous():
                self.saves[at] = tensor.clone()

    def _offload(self, offloads: Any) -> None:
        assert self._args is not None
        (wanted, values), saves = self._offloaded, self.saves
        given = (self._args[at] for at in offloadable_inputs(self._args) if wanted is None or at in wanted)
        storages = set(map(storage_key, given))
        for at, value in enumerate(self._halves.values):
            if (storage_key(saves[at]) in storages or value in values) and is_offloadable(saves[at]):
                saves[at], self._is_packed = offloads.keep(saves[at]), True
        if storages:
            self._args = None

    @never_compiled
    def _before_backward(self, gradients: Sequence[Tensor | None]) -> None:
        """The node's pre-hook. Only here is a missing gradient still None."""
        if self._was_partial:
            raise self._refuse("its results get a backward each", "The first of those has freed all its saved tensors")
        self._missing = frozenset([at for output, at in self._result_of.items() if gradients[output] is None])
        self._entered_in = running_backward()
        if torch.is_grad_enabled():
            self._prepare_second_derivative(running_node())

    def refuse_if_watched(self, result: Tensor | None, has_gradient: bool) -> None:
        """For a result that the graph reads too. Autograd sees only the outside part of its gradient."""

        def refuse_unless(is_unwatched: bool) -> None:
            if not is_unwatched:
                reason = "something asks for the gradient of a tensor that it both gives out and reads"
                raise self._refuse(reason, "That gradient would lack the block's own part")

        hooks = (hook for some in self._inner_hooks for hook in some.values())
        refuse_unless(all(map(is_own_function, hooks)) and not (result is not None and result.retains_grad))
        if has_gradient:  # a backward that stops here may have been for this very tensor
            backward = running_backward()
            after_backward(lambda: refuse_unless(self._entered_in == backward))

    def _prepare_second_derivative(self, node: Any) -> None:
        reason = "its backward creates a graph"
        args = self._args
        if args is None or self._traced.has_custom_functions:
            raise self._refuse(reason, "That needs a wrapper if it has an autograd Function, or offloads its saves")
        self._on_refusal(reason)

        def replace(plain: Sequence[Tensor | None], arrived: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
            handle.remove()
            given = {at: arrived[output] for output, at in self._result_of.items() if arrived[output] is not None}
            module, written = self._traced.module, self._traced.written_inputs
            gradients = differentiate_again(module, args, written, self._settings, given, running_node(), plain)
            if gradients is None:
                raise self._refuse(reason, "For that it ran forward again, and got other gradients")
            return gradients

        handle = node.register_hook(replace)

    def _refuse(self, reason: str, consequence: str) -> ReplayError:
        self._on_refusal(reason)
        return ReplayError(
            f"a block was captured as a graph, but {reason}. {consequence}. Run the step again, and the block will "
            "have a wrapper; with capture=False it has one from the first step."
        )

    def backward(self, tangents: list[Any]) -> Sequence[Any]:
        inputs = self._unpacked()
        first = self._halves.first_number
        inputs[:] = [*inputs[first:], *inputs[:first], *tangents]
        tangents.clear()
        if not retains_graph():
            self.saves, self._versions, self._args, self._was_partial = [], None, None, bool(self._missing)
        with torch.no_grad():
            return self._halves.backward(self._missing)(inputs)

    def _unpacked(self) -> list[Any]:
        if self._versions is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have been freed. "
                "Specify retain_graph=True in the first backward."
            )
        saves = list(self.saves)
        for at, version in enumerate(self._versions):
            kept = saves[at]
            if self._is_packed and isinstance(kept, HookedTensor | OffloadedTensor):
                saves[at] = kept.unpack()
            if not isinstance(kept, HookedTensor) and version_of(saves[at]) != version:
                raise modified_in_place(saves[at], version)
        return saves


@never_compiled
def _on_inner_gradient(call: weakref.ref[CapturedCall], result: weakref.ref[Tensor], gradient: Tensor | None) -> None:
    if (alive := call()) is not None:
        alive.refuse_if_watched(result(), has_gradient=gradient is not None)


def offloadable_inputs(args: Sequence[Any]) -> list[int]:
    """The positions of the activations among a graph's arguments that could wait on the host."""
    return [at for at, value in enumerate(args) if is_tensor(value) and not value.is_leaf and is_offloadable(value)]


def _saves_of(node: Any) -> Sequence[Any]:
    return node.recut_call.saves  # type: ignore[no-any-return]
