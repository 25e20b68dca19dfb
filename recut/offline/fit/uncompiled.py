"""Turns a traced graph into the one that `recut.apply` would record from uncompiled code, for the same planner.

There a plan can only put a wrapper around a block, and choose the results that it keeps. FSDP's memory is added as
`runtime/recording/backward.py` adds it.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from recut.ir.graph import PRODUCTS, Alternative, Graph, Op, Owner, RecordedBlock, Value, Work
from recut.ir.sizes import evaluate
from recut.offline.fit.job import Job, Precision
from recut.offline.fit.memory import Weight
from recut.options import parse_options
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.runtime.deferred.heads import least_widening
from recut.runtime.deferred.tiled import choose_tiles, tile_limit_bytes
from recut.runtime.recording.backward import SHARDED_COPIES


def with_tiled_head(graph: Graph, job: Job) -> tuple[Graph, int]:
    """The graph with its loss in the tiles that uncompiled code takes, and the head's bytes with no tiles."""
    widening, sizes = least_widening(parse_options({**job.options, "budget": "min"})), graph.bind(1.0)
    if not graph.alternatives or widening is None:
        return graph, 0
    span = [graph.ops[at] for at in graph.alternatives[0].span]
    head = next(op for op in span if op.work is Work.MATMUL)
    rows, columns = (evaluate(size, sizes) for size in graph.values[head.outputs[0]].shape[-2:])
    width = evaluate(head.flops, sizes) // (2 * rows * columns)
    if columns < widening * width:
        return graph, 0
    element_bytes = 4 if job.precision in (Precision.FP32, Precision.MIXED) else 2
    tile_bytes = tile_limit_bytes(element_bytes * width * rows, element_bytes * width * columns)
    tiled = _as_one_node(graph.alternatives[choose_tiles(graph, tile_bytes, sizes)])
    whole_bytes = sum(evaluate(graph.values[value].bytes, sizes) for op in span for value in op.outputs)
    return dataclasses.replace(graph, alternatives=(tiled,)).with_alternatives([0]), whole_bytes


def _as_one_node(tiled: Alternative) -> Alternative:
    """In uncompiled code the tiled loss is one autograd node, which holds its saves until its backward ends."""
    ops = [op for _, some in tiled.replacements for op in some]
    made = {value for op in ops if not op.backward for value in op.outputs}
    saves = made.intersection(value for op in ops if op.backward for value in op.inputs)
    last = max((at for at, some in tiled.replacements if some and some[-1].backward), default=None)
    leave = Op("leave", "leave", tuple(sorted(saves)), (), backward=True)
    replacements = tuple((at, (*some, leave) if at == last else some) for at, some in tiled.replacements)
    return dataclasses.replace(tiled, replacements=replacements)


def as_recorded(graph: Graph, globs: Sequence[str], weights: Sequence[Weight], job: Job) -> Graph:
    """`globs` name the blocks, if the user did. Under FSDP, each block and the root are its units."""
    calls, sizes = find_blocks(graph.calls, globs), graph.bind(1.0)
    owner = enclosing(graph.calls, calls)
    is_tiled = bool(graph.applied)  # a whole head's largest kernels take no scratch
    ops = (_with_scratch(graph, op, sizes) if is_tiled or owner[op.call] >= 0 else op for op in graph.ops)
    graph = dataclasses.replace(graph, ops=tuple(ops), alternatives=())
    spans: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for at, op in enumerate(graph.ops):
        spans[owner[op.call], op.backward].append(at)
    calls = [call for call in calls if spans[call, False] and spans[call, True]]
    recorder = _BlockMarker(graph, job)
    block_bytes = {call: _bytes_under(graph.calls[call].path, weights) for call in calls}
    for call, following in zip(calls, [*calls[1:], None], strict=False):
        # Backward runs the blocks in reverse. An op on the border of two may be credited to either.
        start = spans[call, True][0] if following is None else max(spans[call, True][0], spans[following, True][-1] + 1)
        forward = range(spans[call, False][0], spans[call, False][-1] + 1)
        recorder.mark(call, forward, range(start, max(start, spans[call, True][-1]) + 1), block_bytes[call])
    if job.shards > 1:
        in_blocks = sum({graph.calls[call].path: size for call, size in block_bytes.items()}.values())
        root_bytes = sum(weight.bytes for weight in weights) - in_blocks
        recorder.hold(SHARDED_COPIES * max(block_bytes.values(), default=0) + root_bytes)
    return recorder.graph()


def _with_scratch(graph: Graph, op: Op, sizes: Mapping[str, int]) -> Op:
    """A recording leaves a kernel room for a copy of its result, and a CPU's 16-bit product for one in FP32."""
    results = [graph.values[value] for value in op.outputs]
    result_bytes = max((evaluate(it.bytes, sizes) for it in results), default=0)
    if op.work in PRODUCTS and results:
        is_widened = graph.device == "cpu" and op.work is Work.MATMUL and "16" in results[0].dtype
        result_bytes = 2 * result_bytes if is_widened else 0
    return dataclasses.replace(op, scratch_bytes=max(result_bytes, evaluate(op.scratch_bytes, sizes)))


def _bytes_under(path: str, weights: Sequence[Weight]) -> int:
    return sum(weight.bytes for weight in weights if weight.path.startswith(f"{path}."))


class _BlockMarker:
    """Collects the ops that a recording has around each block, and then inserts them."""

    def __init__(self, graph: Graph, job: Job) -> None:
        self._graph, self._sizes, self._shards, self._accumulates = graph, graph.bind(1.0), job.shards, job.accumulates
        self._values, self._gradients = list(graph.values), dict.fromkeys(graph.gradients)
        self._producers = graph.producers()
        self._before: dict[int, list[Op]] = defaultdict(list)  # by position in the traced graph
        self._after: dict[int, list[Op]] = defaultdict(list)
        self._blocks: list[RecordedBlock] = []  # by those positions too

    def _add_value(self, name: str, size: int, owner: Owner = Owner.STEP) -> int:
        self._values.append(Value(f"{name}_{len(self._values)}", size, "uint8", (size,), owner))
        self._producers.append(-1)
        return len(self._values) - 1

    def _largest_bytes(self, values: Iterable[int]) -> int:
        return max((evaluate(self._values[value].bytes, self._sizes) for value in values), default=0)

    def mark(self, call: int, forward: range, backward: range, weight_bytes: int) -> None:
        """Adds a block, given its ops in each pass."""
        ops, producers = self._graph.ops, self._producers
        marker = self._add_value("enter", 0)
        inputs = {value for at in forward for value in ops[at].inputs if 0 <= producers[value] < forward.start}
        saves = {value for at in backward for value in ops[at].inputs if producers[value] in forward}
        self._before[forward.start].append(Op("enter", "enter", (), (marker,), call=call))
        self._after[forward[-1]].append(Op("exit", "exit", (), (), call=call))
        # An autograd node frees its gradient and its saves only as it ends, which is later than their last reader.
        late = self._add_value("freed_late", self._largest_bytes(saves) + self._largest_bytes(inputs))
        self._before[backward.start].append(Op("enter", "enter", (marker,), (late,), backward=True, call=call))
        self._after[backward[-1]].append(Op("leave", "leave", (*sorted(inputs), late), (), backward=True, call=call))
        if self._shards > 1:
            self._reduce(call, backward, weight_bytes)
        keepable = tuple(value for at in forward if ops[at].work in PRODUCTS for value in ops[at].outputs)
        replay_stop = max((producers[value] + 1 for value in saves), default=forward.start)
        path = self._graph.calls[call].path
        self._blocks.append(
            RecordedBlock(path, forward.start, forward.stop, replay_stop, tuple(sorted(saves)), keepable)
        )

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
        """If gradients are resident, each fresh one is freed at once, but for those of FSDP's root unit."""
        traced, ops, starts = self._graph, list[Op](), []
        for at, op in enumerate(traced.ops):
            starts.append(len(ops))
            ops += [*self._before[at], op, *self._after[at]]
        blocks = tuple(
            dataclasses.replace(
                it,
                start=starts[it.start],
                stop=starts[it.stop],
                replay_stop=max(starts[it.start] + 1, min(starts[it.replay_stop], starts[it.stop] - 1)),
            )
            for it in self._blocks
        )
        kept = tuple(
            it for it in self._gradients if not self._accumulates or (self._shards > 1 and it in traced.gradients)
        )
        return dataclasses.replace(traced, values=tuple(self._values), ops=tuple(ops), gradients=kept, blocks=blocks)
