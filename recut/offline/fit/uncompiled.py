"""Turns a traced graph into the one that `recut.apply` would record from uncompiled code, for the same planner.

There a plan can only put a wrapper around a block, and choose the results that it keeps. FSDP's memory is added as
`runtime/recording/backward.py` adds it.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from recut.ir.graph import PRODUCTS, Graph, Op, Owner, RecordedBlock, Value
from recut.ir.sizes import evaluate
from recut.offline.fit.memory import Weight
from recut.partitioner.analysis.blocks import enclosing, find_blocks

_GATHERED_BLOCKS = 3  # FSDP holds a block's weights, the next block's gather, and the last block's reduction


def as_recorded(graph: Graph, globs: Sequence[str], weights: Sequence[Weight], shards: int) -> Graph:
    """`globs` name the blocks, if the user did. With several `shards`, each block and the root are units of FSDP."""
    calls = find_blocks(graph.calls, globs)
    owner = enclosing(graph.calls, calls)
    spans: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for at, op in enumerate(graph.ops):
        spans[owner[op.call], op.backward].append(at)
    calls = [call for call in calls if spans[call, False] and spans[call, True]]
    recorder = _BlockMarker(graph, shards)
    block_bytes = {call: _bytes_under(graph.calls[call].path, weights) for call in calls}
    for call, following in zip(calls, [*calls[1:], None], strict=False):
        # Backward runs the blocks in reverse. An op on the border of two may be credited to either.
        start = spans[call, True][0] if following is None else max(spans[call, True][0], spans[following, True][-1] + 1)
        forward = range(spans[call, False][0], spans[call, False][-1] + 1)
        recorder.mark(call, forward, range(start, max(start, spans[call, True][-1]) + 1), block_bytes[call])
    if shards > 1:
        in_blocks = sum({graph.calls[call].path: size for call, size in block_bytes.items()}.values())
        root_bytes = sum(weight.bytes for weight in weights) - in_blocks
        recorder.hold(_GATHERED_BLOCKS * max(block_bytes.values(), default=0) + root_bytes)
    return recorder.graph()


def _bytes_under(path: str, weights: Sequence[Weight]) -> int:
    return sum(weight.bytes for weight in weights if weight.path.startswith(f"{path}."))


class _BlockMarker:
    """Collects the ops that a recording has around each block, and then inserts them."""

    def __init__(self, graph: Graph, shards: int) -> None:
        self._graph, self._shards, self._sizes = graph, shards, graph.bind(1.0)
        self._values, self._gradients = list(graph.values), dict.fromkeys(graph.gradients)
        self._producers = graph.producers()
        self._before: dict[int, list[Op]] = defaultdict(list)  # by position in the traced graph
        self._after: dict[int, list[Op]] = defaultdict(list)
        self._blocks: list[RecordedBlock] = []  # by those positions too
        self._inside: set[int] = set()

    def _add_value(self, name: str, size: int, owner: Owner = Owner.STEP) -> int:
        self._values.append(Value(f"{name}_{len(self._values)}", size, "uint8", (size,), owner))
        self._producers.append(-1)
        return len(self._values) - 1

    def mark(self, call: int, forward: range, backward: range, weight_bytes: int) -> None:
        """Adds a block, given its ops in each pass."""
        ops, producers = self._graph.ops, self._producers
        marker = self._add_value("enter", 0)
        inputs = {value for at in forward for value in ops[at].inputs if 0 <= producers[value] < forward.start}
        saves = {value for at in backward for value in ops[at].inputs if producers[value] in forward}
        self._before[forward.start].append(Op("enter", "enter", (), (marker,), call=call))
        self._before[backward.start].append(Op("enter", "enter", (marker,), (), backward=True, call=call))
        self._after[backward[-1]].append(Op("leave", "leave", tuple(sorted(inputs)), (), backward=True, call=call))
        if self._shards > 1:
            self._reduce(call, backward, weight_bytes)
        keepable = tuple(value for at in forward if ops[at].work in PRODUCTS for value in ops[at].outputs)
        replay_stop = max((producers[value] + 1 for value in saves), default=forward.start)
        path = self._graph.calls[call].path
        self._blocks.append(
            RecordedBlock(path, forward.start, forward.stop, replay_stop, tuple(sorted(saves)), keepable)
        )
        self._inside.update(forward)

    def _reduce(self, call: int, backward: range, weight_bytes: int) -> None:
        """FSDP replaces a block's gradients with this rank's shards of them."""
        whole = tuple(value for value in self._gradients if self._producers[value] in backward)
        size = sum(evaluate(self._values[value].bytes, self._sizes) for value in whole)
        shard = self._add_value("gradient_shards", math.ceil(size / self._shards))
        reduce = Op("reduce", "reduce", whole, (shard,), backward=True, scratch_bytes=weight_bytes, call=call)
        self._after[backward[-1]].append(reduce)
        self._gradients = dict.fromkeys([*(value for value in self._gradients if value not in whole), shard])

    def hold(self, size: int) -> None:
        """Adds bytes that are held throughout the step."""
        self._add_value("gathered_weights", size, Owner.TANGENT)

    def graph(self) -> Graph:
        traced, added = self._graph, len(self._values) - len(self._graph.values)
        ops, starts, positions = list[Op](), [], []
        for at, op in enumerate(traced.ops):
            starts.append(len(ops))
            positions.append(len(ops) + len(self._before[at]))
            ops += [*self._before[at], op, *self._after[at]]
        blocks = tuple(
            dataclasses.replace(
                it,
                start=starts[it.start],
                stop=starts[it.stop],
                replay_stop=max(starts[it.start] + 1, starts[it.replay_stop]),
            )
            for it in self._blocks
        )

        def shifted(op: Op) -> Op:
            return op.renumbered({it: it + added for it in (*op.inputs, *op.outputs) if it >= len(traced.values)})

        # Uncompiled code can be rewritten only after its blocks, at the head.
        last = max(self._inside, default=-1)
        alternatives = tuple(
            dataclasses.replace(
                it, replacements=tuple((positions[at], tuple(map(shifted, new))) for at, new in it.replacements)
            )
            for it in traced.alternatives
            if last < min(it.span) and not traced.ops[min(it.span)].backward
        )
        return dataclasses.replace(
            traced,
            values=tuple(self._values),
            ops=tuple(ops),
            gradients=tuple(self._gradients),
            alternatives=alternatives,
            blocks=blocks,
        )
