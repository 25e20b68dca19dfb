"""Puts the graphs of captured blocks into a recorded step, and takes each block's share of the plan out again.

The step's planner can then save, replay or rewrite each of a block's tensors, as it would in one graph. Until then, a
captured call is one op in each pass, which takes the memory of the schedule that it ran.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from recut.ir.graph import Alternative, Graph, ModuleCall, Op, Owner, Pin, Value, shift_blocks
from recut.ir.plan import Footprint, Schedule
from recut.ir.sizes import Size, evaluate
from recut.options import Compiler, Mark
from recut.partitioner.stand_ins import AWAIT, LOAD, expand_schedule
from recut.passes.marks import FIRST_CHECKPOINT
from recut.passes.rewrites.expose_sizes import Sizes
from recut.runtime.capture.graph import BlockGraph


class CapturedRun(NamedTuple):
    """One recorded call of a captured block."""

    graph: BlockGraph
    schedule: Schedule
    footprint: Footprint
    sizes: Sizes  # of its inputs, and those that depended on data
    assumed: Sizes  # those to plan for. A size that is left out has its estimate, with room for `imbalance`.
    given_bytes: int  # of its arguments, other than weights
    copied_bytes: int  # of those that it holds as copies

    def marks(self, position: int) -> list[Mark]:
        """Its regions, as the block at that position in a step has them."""
        marks, offset = self.graph.options.marks, _checkpoint_offset(position)
        return [dataclasses.replace(one, checkpoints=tuple(at + offset for at in one.checkpoints)) for one in marks]


class Spliced(NamedTuple):
    """Where a block's graph lies in its step's."""

    graph: BlockGraph
    first_value: int
    first_alternative: int


def _checkpoint_offset(position: int) -> int:
    return 2 * FIRST_CHECKPOINT * (position + 1)


def splice(step: Graph, runs: Mapping[int, tuple[BlockGraph, Sizes]], scale: float) -> tuple[Graph, dict[int, Spliced]]:
    """A step with the graphs of some of its blocks, by position, at those sizes and `scale` times the tokens."""
    assert step.blocks is not None
    values, calls, declined, replaced = list(step.values), list(step.calls), list(step.declined), dict[int, list[Op]]()
    value_count = len(values) + sum(len(graph.graph.values) for graph, _ in runs.values())
    copies, sized = {}, functools.cache(functools.partial(_at_sizes, scale))
    for position, run in runs.items():
        block, graph = step.blocks[position], sized(*run)
        forward, backward = block.replay_stop - 1, block.backward[0]
        copy = copies[position] = _BlockCopy(graph, step, position, len(values), value_count, len(calls))
        values += copy.values(graph.values)
        calls += [copy.module_call(call) for call in graph.calls[1:]]
        declined += [(rewrite, copy.path(path), reason) for rewrite, path, reason in graph.declined if path]
        replaced[forward], replaced[backward] = copy.passes(step.ops[forward])
        for value in block.saves:  # it stood for all that the call saved, and no op makes it any more
            values[value] = Value(values[value].name, 0, owner=Owner.INPUT)
    unsaved = (dataclasses.replace(block, saves=()) if at in runs else block for at, block in enumerate(step.blocks))
    blocks, alternatives, spliced = shift_blocks(unsaved, len(step.ops), replaced), list[Alternative](), {}
    for position, copy in copies.items():
        spliced[position] = Spliced(runs[position][0], copy.first_value, len(alternatives))
        places = _places(copy.graph, blocks[position].start, blocks[position].backward[0])
        alternatives += [copy.alternative(alternative, places) for alternative in copy.graph.alternatives]
    whole = dataclasses.replace(
        step,
        values=tuple(values),
        ops=tuple(new for at, op in enumerate(step.ops) for new in replaced.get(at, [op])),
        calls=tuple(calls),
        alternatives=tuple(alternatives),
        declined=tuple(declined),
        blocks=blocks,
    )
    return whole, spliced


def _places(graph: Graph, start: int, first_backward: int) -> list[int]:
    """Where each of a block's ops lies in its step. In each pass, one op of the step's own comes before them."""
    count = sum(not op.backward for op in graph.ops)
    return [start + 1 + at if at < count else first_backward + 1 + at - count for at in range(len(graph.ops))]


def _at_sizes(scale: float, block: BlockGraph, sizes: Sizes) -> Graph:
    """A block's graph with a number for each size. All that depends on a symbol grows with the tokens."""
    graph = block.graph
    symbols, is_static = graph.bind(block.options.imbalance, dict(sizes)), not graph.symbols
    exact: Callable[[Size], int] = functools.cache(lambda size: evaluate(size, symbols))

    def grown(size: Size) -> int:
        return math.ceil(exact(size) * scale) if scale > 1 and (is_static or isinstance(size, str)) else exact(size)

    def value(old: Value) -> Value:
        # Like a mask, a value whose width is a symbol cannot be packed: the block's graph must serve every length.
        is_exact = old.is_mask or any(isinstance(width, str) for width in old.shape[-1:])
        return dataclasses.replace(old, bytes=grown(old.bytes), shape=tuple(map(exact, old.shape)), is_mask=is_exact)

    def op(old: Op) -> Op:
        sizes = ("flops", "scratch_bytes", "inner_bytes", "streamed_bytes", "exchanged_bytes")
        return dataclasses.replace(old, **{name: grown(getattr(old, name)) for name in sizes})  # type: ignore[arg-type]

    def alternative(old: Alternative) -> Alternative:
        replacements = tuple((at, tuple(map(op, ops))) for at, ops in old.replacements)
        return dataclasses.replace(old, replacements=replacements, values=tuple(map(value, old.values)))

    return dataclasses.replace(
        graph,
        values=tuple(map(value, graph.values)),
        ops=tuple(map(op, graph.ops)),
        alternatives=tuple(map(alternative, graph.alternatives)),
    )


class _BlockCopy:
    """Renumbers and renames a block's graph for one place in a step. Equal blocks have the paths of the first."""

    def __init__(
        self, graph: Graph, step: Graph, position: int, first_value: int, value_count: int, first_call: int
    ) -> None:
        assert step.blocks is not None
        self.graph, self.first_value = graph, first_value
        self._path, self._offset = step.blocks[position].path, _checkpoint_offset(position)
        most_own = max((len(alternative.values) for alternative in graph.alternatives), default=0)
        self._values = [
            *range(first_value, first_value + len(graph.values)),
            *range(value_count, value_count + most_own),
        ]
        own_call = step.ops[step.blocks[position].start].call
        self._calls = [own_call, *range(first_call, first_call + len(graph.calls) - 1), own_call]

    def path(self, traced: str) -> str:
        return self._path + traced.removeprefix(self.graph.calls[0].path)

    def module_call(self, call: ModuleCall) -> ModuleCall:
        return ModuleCall(self.path(call.path), call.kind, self._calls[call.parent])

    def values(self, values: Sequence[Value]) -> list[Value]:
        """The step allocates a block's tangents."""
        owners = {Owner.TANGENT: Owner.STEP}
        return [
            Value(
                f"{self._path}.{v.name}", v.bytes, v.dtype, v.shape, owners.get(v.owner, v.owner), v.is_dense, v.is_mask
            )
            for v in values
        ]

    def _moved(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple([self._values[value] for value in values])

    def op(self, op: Op) -> Op:
        return dataclasses.replace(
            op,
            inputs=self._moved(op.inputs),
            outputs=self._moved(op.outputs),
            aligned_inputs=self._moved(op.aligned_inputs),
            call=self._calls[op.call],
            checkpoint=op.checkpoint + self._offset if op.checkpoint >= 0 else -1,
        )

    def passes(self, summary: Op) -> tuple[list[Op], list[Op]]:
        """The ops that take the place of the call's one op in forward, and in backward."""
        graph, ops = self.graph, list(map(self.op, self.graph.ops))
        own = functools.partial(Op, pin=Pin.EFFECT, call=summary.call)
        tangents = [at for at, value in enumerate(graph.values) if value.owner is Owner.TANGENT]
        results = sorted(graph.backward_results().difference(graph.outputs))
        forward = [op for op in ops if not op.backward]
        returns = own(f"{summary.name}_return", "return", (*summary.inputs, *self._moved(graph.outputs)), ())
        receives = own(f"{summary.name}_tangents", "gradient", (), self._moved(tangents), backward=True)
        gives = own(f"{summary.name}_gradients", "return", self._moved(results), (), backward=True)
        return [*forward, returns], [receives, *ops[len(forward) :], gives]

    def alternative(self, alternative: Alternative, places: Sequence[int]) -> Alternative:
        replacements = tuple((places[at], tuple(map(self.op, ops))) for at, ops in alternative.replacements)
        values, path = tuple(self.values(alternative.values)), self.path(alternative.path)
        return dataclasses.replace(alternative, replacements=replacements, values=values, path=path)


class BlockShare(NamedTuple):
    """A captured block's part of its step's schedule, by positions in its own graph."""

    schedule: Schedule
    offloaded: frozenset[int]  # saves that wait on the host. The graph itself knows nothing of that.


def shares_of(step: Graph, schedule: Schedule, spliced: Mapping[int, Spliced]) -> dict[int, BlockShare]:
    """The share of each block that was spliced."""
    expanded = expand_schedule(step, schedule)
    shares = {position: _Share(where, position, expanded.graph, schedule) for position, where in spliced.items()}
    by_op = {op: share for share in shares.values() for op in share.ops}
    by_value = {value: share for share in shares.values() for value in share.values}
    overwritten, offloaded = dict(schedule.overwrites), {value for value, _, _ in schedule.offloads}
    for position, index in enumerate(expanded.steps):
        op = expanded.graph.ops[index]
        if index in by_op:
            by_op[index].add_step(index, overwritten.get(position))
        elif op.target in (AWAIT, LOAD):
            value = (op.outputs or op.inputs)[0]
            if value in by_value and value not in offloaded:
                by_value[value].add_transfer(value, is_wait=op.target == AWAIT)
    return {position: share.finish(schedule, offloaded) for position, share in shares.items()}


class _Share:
    """Gathers one block's share, as the step's backward is gone through."""

    def __init__(self, where: Spliced, position: int, step: Graph, schedule: Schedule) -> None:
        assert step.blocks is not None
        own, block = where.graph.graph, step.blocks[position]
        chosen = (index - where.first_alternative for index in schedule.alternatives)
        self._alternatives = tuple(index for index in chosen if 0 <= index < len(own.alternatives))
        self._is_fused = where.graph.options.compiler is Compiler.INDUCTOR
        rewritten = own.with_alternatives(self._alternatives)
        self.ops = {place: at for at, place in enumerate(_places(rewritten, block.start, block.backward[0]))}
        self.values = {where.first_value + value: value for value in range(len(own.values))}
        for place, at in self.ops.items():
            self.values.update(zip(step.ops[place].outputs, rewritten.ops[at].outputs, strict=True))
        self._steps: list[int] = []
        self._loads: list[tuple[int, int]] = []
        self._waits: list[tuple[int, int]] = []
        self._overwrites: list[tuple[int, int]] = []

    def add_step(self, op: int, overwritten: int | None) -> None:
        if overwritten in self.values:
            self._overwrites.append((len(self._steps) + len(self._loads) + len(self._waits), self.values[overwritten]))
        self._steps.append(self.ops[op])

    def add_transfer(self, value: int, is_wait: bool) -> None:
        (self._waits if is_wait else self._loads).append((len(self._steps), self.values[value]))

    def finish(self, step: Schedule, offloaded: set[int]) -> BlockShare:
        values = self.values
        own = Schedule(
            saves=tuple(sorted(values[value] for value in step.saves if value in values)),
            steps=tuple(self._steps),
            stored=tuple((values[at], name) for at, name in step.stored if at in values and at not in offloaded),
            loads=tuple(self._loads),
            fused=self._is_fused,
            overwrites=tuple(self._overwrites),
            alternatives=self._alternatives,
            waits=tuple(self._waits),
        )
        return BlockShare(own, frozenset(values[value] for value in offloaded if value in values))
