"""Makes unknown operators safe to replay, by editing the emitted graphs.

An unknown operator may draw random numbers and carry no tag, so its replay starts from the generator states that its
forward found. Its float results may follow from its integer ones, so its replay must give the same integers or rows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from recut.compat.meta import FAKE_VALUE
from recut.compat.operators import another_fake, keep_in_place
from recut.ir.graph import Work
from recut.ir.sizes import Size, product, total
from recut.ops import OpCall, OpFacts, ResultKind, RngUse, facts_of, is_built_in, name_of, results_of
from recut.ops.custom.rng_state import RNG_STATE_BYTES
from recut.ops.generators import device_of
from recut.passes.nodes import (
    add_call,
    add_call_giving,
    call_of,
    inner_nodes,
    kernel_op,
    picks_of,
    result_nodes,
    tensors,
)
from recut.passes.symbols import size_of

_RECUT = torch.ops.recut
_aten = torch.ops.aten
# Noise of which every element follows from the RNG state alone. The last bit of no input can change it.
_NOISE = {_aten.bernoulli.p, _aten.native_dropout.default, _aten.rand_like.default, _aten.randn_like.default}
_NOISE |= {_aten.rand.default, _aten.randn.default, _aten.uniform.default, _aten.normal_functional.default}
keep_in_place(_RECUT.rng_state.default, _RECUT.rewind_rng.default, _RECUT.resume_rng.default)


@dataclass(frozen=True)
class ReplayNeeds:
    """What the replay of one unknown operator needs from its forward."""

    name: str
    device: str | None  # where it may draw random numbers, if it may
    routes: tuple[fx.Node, ...]  # the joint nodes of its integer results, if it has other results too
    rows: tuple[fx.Node, ...]  # and of those others
    saved_bytes: Size  # what that takes on the step's device
    scratch_bytes: Size  # and what the replay takes while it runs


def replay_needs_of(node: fx.Node, call: OpCall, facts: OpFacts) -> ReplayNeeds | None:
    """What a replay of a call needs, or None if it needs nothing."""
    if facts.is_known or facts.transport:
        return None
    device = device_of(call)
    may_draw = _may_draw(node)
    results = list(zip(result_nodes(node), results_of(call, facts), strict=True))
    routes = tuple(result for result, kind in results if result and kind is ResultKind.ROUTE)
    rows = tuple(result for result, kind in results if result and kind is not ResultKind.ROUTE)
    routes, rows = (routes, rows) if routes and rows else ((), ())
    if not may_draw and not routes:
        return None
    integers = [product(x.element_size(), *map(size_of, x.shape)) for x in tensors(routes)]
    sums = total(*(product(4, *map(size_of, x.shape[:-1])) for x in tensors(rows)))
    states = 2 * RNG_STATE_BYTES if may_draw and device.type == "cpu" else 0  # before and after, on the host
    # The check sums the rows again, joins the sums and compares everything.
    saved, scratch = total(states, sums, *integers), total(product(3, sums), *integers)
    return ReplayNeeds(name_of(call.op), str(device) if may_draw else None, routes, rows, saved, scratch)


def draw_needs_of(node: fx.Node) -> ReplayNeeds | None:
    """What it takes to repeat a draw, as for dropout. None if the draw picks among floats, or has its own generator."""
    call = call_of(node)
    is_attention = is_built_in(call.op) and facts_of(call.op).work is Work.ATTENTION
    if (call.op not in _NOISE and not is_attention) or node.kwargs.get("generator") is not None:
        return None
    device = device_of(call)
    return ReplayNeeds(name_of(call.op), str(device), (), (), 2 * RNG_STATE_BYTES if device.type == "cpu" else 0, 0)


def _may_draw(node: fx.Node) -> bool:
    """Whether a node is, or has in its bodies, an operator that may draw with no tag to say so."""
    if inner := inner_nodes(node):
        return any(map(_may_draw, inner))
    return facts_of(kernel_op(node)).draws is RngUse.MAYBE


class ReplayGuards:
    """Adds the precautions to one pair of graphs. `saved` gives the backward graph's input for a forward node."""

    def __init__(self, saved: Callable[[fx.Node], fx.Node]) -> None:
        self._saved = saved
        self._states: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
        self._first_results: dict[Any, Any] = {}  # by operator
        self._records: dict[fx.Node, tuple[list[fx.Node], fx.Node]] = {}

    def add(self, precautions: ReplayNeeds, forward: fx.Node, replay: fx.Node) -> None:
        """Surrounds one replay of a forward node. The replay is the last node of the backward graph so far."""
        name, device = precautions.name, precautions.device
        if device is not None:
            before, after = map(self._saved, self._states_around(forward, device))
            with replay.graph.inserting_before(replay):
                rewound = self._add_rng_call(replay, _RECUT.rewind_rng.default, before, after, device)
            add_call_giving(None, replay, _RECUT.resume_rng.default, rewound, name)
        if precautions.routes:
            recorded, sums = fx.map_arg(self._record(precautions, forward), self._saved)
            routes, rows = (
                [_pick(result, replay) for result in some] for some in (precautions.routes, precautions.rows)
            )
            add_call(replay, _RECUT.check_repeats.default, routes, list(recorded), rows, sums, name)

    def _record(self, precautions: ReplayNeeds, forward: fx.Node) -> tuple[list[fx.Node], fx.Node]:
        if forward not in self._records:
            with forward.graph.inserting_before(forward.next):
                routes, rows = (
                    [_pick(result, forward) for result in some] for some in (precautions.routes, precautions.rows)
                )
            with forward.graph.inserting_after(max(rows)):
                self._records[forward] = routes, add_call(forward, _RECUT.row_sums.default, rows)
        return self._records[forward]

    def _states_around(self, forward: fx.Node, device: str) -> tuple[fx.Node, fx.Node]:
        if forward not in self._states:
            with forward.graph.inserting_before(forward):
                before = self._add_rng_call(forward, _RECUT.rng_state.default, device)
            with forward.graph.inserting_after(forward):
                self._states[forward] = before, self._add_rng_call(forward, _RECUT.rng_state.default, device)
        return self._states[forward]

    def _add_rng_call(self, beside: fx.Node, op: Any, *args: Any) -> fx.Node:
        """Adds a call of an operator whose result has the same size and device whatever its arguments are."""
        if op in self._first_results:
            return add_call_giving(another_fake(self._first_results[op]), beside, op, *args)
        node = add_call(beside, op, *args)
        self._first_results[op] = node.meta[FAKE_VALUE]
        return node


def _pick(result: fx.Node, call: fx.Node) -> fx.Node:
    """Takes from a copy of a joint node the element that `result` takes from that node."""
    if result.target is not operator.getitem:
        return call
    source = _pick(result.all_input_nodes[0], call)
    return next(iter(picks_of(source, result.args[1])), None) or call.graph.node_copy(result, lambda _: source)
