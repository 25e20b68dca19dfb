"""Makes custom operators safe to save and to replay, by editing the emitted graphs.

An unknown operator may draw random numbers and carry no tag, so its replay starts from the generator states that its
forward found. Its float results may follow from its integer ones, so its replay must give the same integers.
An opaque transport may return a view of a buffer that it writes again, so its results are copied at once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from recut import compat
from recut.ops import Draws, Facts, OpCall, Result, facts_of, name_of, results_of
from recut.ops.generators import device_of
from recut.ops.own import RNG_STATE_BYTES
from recut.partitioner.sizes import Size, product, total
from recut.passes.nodes import add_call, inner_nodes, kernel_op, result_nodes
from recut.passes.symbols import size_of

_RECUT = torch.ops.recut
compat.keep_in_place(_RECUT.rng_state.default, _RECUT.rewind_rng.default, _RECUT.resume_rng.default)


@dataclass(frozen=True)
class Precautions:
    """What the replay of one unknown operator needs from its forward."""

    name: str
    device: str | None  # where it may draw random numbers, if it may
    checked: tuple[int, ...]  # the positions of the integer results that it must repeat
    saved_bytes: Size  # what that takes on the step's device
    scratch_bytes: int  # and what the replay takes while it runs


def precautions_for(node: fx.Node, call: OpCall, facts: Facts) -> Precautions | None:
    """What a replay of a call needs, or None if it needs nothing."""
    if facts.is_known or facts.transport:
        return None
    device = device_of(call)
    may_draw = _may_draw(node)
    checked = tuple(at for at, kind in enumerate(results_of(call, facts)) if kind is Result.ROUTE)
    integers = [product(call.results[at].element_size(), *map(size_of, call.results[at].shape)) for at in checked]
    if not may_draw and not checked:
        return None
    # The states before and after the call are saved, and its replay sets aside those that it finds, all on the host.
    state = RNG_STATE_BYTES if may_draw and device.type == "cpu" else 0
    return Precautions(name_of(call.op), str(device) if may_draw else None, checked, total(2 * state, *integers), state)


def _may_draw(node: fx.Node) -> bool:
    """Whether a node is, or has in its bodies, an operator that may draw with no tag to say so."""
    if inner := inner_nodes(node):
        return any(map(_may_draw, inner))
    return facts_of(kernel_op(node)).draws is Draws.MAYBE


class Safeguards:
    """Adds the precautions to one pair of graphs. `saved` gives the backward graph's input for a forward node."""

    def __init__(self, saved: Callable[[fx.Node], fx.Node]) -> None:
        self._saved = saved
        self._states: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}

    def add(self, precautions: Precautions, forward: fx.Node, replay: fx.Node) -> None:
        """Surrounds one replay of a forward node. The replay is the last node of the backward graph so far."""
        name, device = precautions.name, precautions.device
        if device is not None:
            before, after = map(self._saved, self._states_around(forward, device))
            with replay.graph.inserting_before(replay):
                present = add_call(replay, _RECUT.rewind_rng.default, before, device)
            add_call(replay, _RECUT.resume_rng.default, present, after, device, name)
        for at in precautions.checked:
            recorded = result_nodes(forward)[at]
            assert recorded is not None
            add_call(
                replay, _RECUT.check_repeats.default, _pick_as(recorded, forward, replay), self._saved(recorded), name
            )

    def _states_around(self, forward: fx.Node, device: str) -> tuple[fx.Node, fx.Node]:
        if forward not in self._states:
            with forward.graph.inserting_before(forward):
                before = add_call(forward, _RECUT.rng_state.default, device)
            with forward.graph.inserting_after(forward):
                self._states[forward] = before, add_call(forward, _RECUT.rng_state.default, device)
        return self._states[forward]


def copy_borrowed(graph: fx.Graph, declared: tuple[str, ...]) -> None:
    """Copies each result that may be a view of a transport's buffer. `declared` holds the user's globs."""
    for node in list(graph.nodes):
        if isinstance(node.target, compat.OpOverload) and facts_of(kernel_op(node), declared).borrows:
            for result in filter(None, result_nodes(node)):
                with graph.inserting_after(result):
                    copy = add_call(result, _RECUT.copy.default, result)
                result.replace_all_uses_with(copy, delete_user_cb=functools.partial(operator.is_not, copy))


def _pick_as(result: fx.Node, forward: fx.Node, replay: fx.Node) -> fx.Node:
    """Takes from a replay the element that `result` takes from its forward."""
    if result is forward:
        return replay
    return replay.graph.node_copy(result, lambda source: _pick_as(source, forward, replay))
