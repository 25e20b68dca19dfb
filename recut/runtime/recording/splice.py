"""Puts the ops of a compiled block into a recorded step, and takes that block's share of the plan out again.

The step's planner can then save or replay each of the block's tensors, as it would in one graph.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from recut.ir.graph import Graph, ModuleCall, Op, Owner, Pin
from recut.ir.plan import Plan, Schedule
from recut.ir.sizes import evaluate
from recut.partitioner.check import measure_passes
from recut.runtime.recording.tables import GraphTables


class CompiledPiece(Protocol):
    """A training graph of our backend."""

    def planned(self, args: Sequence[Any]) -> tuple[Graph, Plan, dict[str, int]] | None:
        """For a call: the graph, the plan that it runs by itself, and the values of its input sizes."""

    def run_schedule(self, schedule: Schedule, args: Sequence[Any]) -> Sequence[Any] | None:
        """Runs a variant with another schedule. None if that was compiled for other sizes."""


class GraphRun(NamedTuple):
    """One call of such a graph."""

    entry: object  # what Dynamo called, which is the same in every scope
    piece: CompiledPiece
    graph: Graph
    plan: Plan
    sizes: dict[str, int]
    imbalance: float
    start: int  # the recorder's ops that it ran
    stop: int = 0

    @property
    def forward_bytes(self) -> int:
        return self._peaks()[0]

    @property
    def backward_bytes(self) -> int:
        return self._peaks()[1]

    def _peaks(self) -> tuple[int, int]:
        sizes = self.graph.bind(self.imbalance, self.sizes).items()
        return measure_passes(self.graph, dataclasses.replace(self.plan, in_flight=1), sizes)


@dataclass(frozen=True)
class Spliced:
    """Where a graph's values and forward ops lie among the step's. Each keeps its order there."""

    run: GraphRun
    first_value: int
    first_op: int
    saves: tuple[int, ...]  # what its own plan saves
    backward: tuple[tuple[int, Op], ...]  # its backward ops in that plan's order, by position in the graph

    def moved(self, values: Iterable[int]) -> list[int]:
        return [self.first_value + value for value in values]

    @property
    def tangents(self) -> list[int]:
        return self.moved(at for at, value in enumerate(self.run.graph.values) if value.owner is Owner.TANGENT)

    def schedule_within(self, step: Schedule, first_backward_op: int) -> Schedule:
        """The graph's share of the step's schedule."""
        graph, count = self.run.graph, len(self.run.graph.ops) - len(self.backward)
        ops = {self.first_op + index: index for index in range(count)}
        ops |= {first_backward_op + at: index for at, (index, _) in enumerate(self.backward)}
        values = {self.first_value + index: index for index in range(len(graph.values))}
        loaded, overwritten = defaultdict(list), dict(step.overwrites)
        for position, value in step.loads:
            loaded[position].append(value)
        steps, loads, overwrites, counted = list[int](), list[tuple[int, int]](), [], 0
        for position, index in enumerate(step.steps):
            loads += [(len(steps), values[value]) for value in loaded[position] if value in values]
            counted += len(loaded[position])
            if index in ops:
                if (old := overwritten.get(position + counted)) in values:
                    overwrites.append((len(steps) + len(loads), values[old]))
                steps.append(ops[index])
        saves = tuple(values[value] for value in step.saves if value in values)
        stored = tuple((values[value], name) for value, name in step.stored if value in values)
        return Schedule(saves, tuple(steps), stored, tuple(loads), self.run.plan.schedule.fused, tuple(overwrites))


def splice_forward(tables: GraphTables, run: GraphRun, real_imbalance: float, call: int) -> Spliced:
    """Adds a graph's values and forward ops, at the sizes of this call, beneath the module call `call`."""
    graph, first_value, first_op, first_call = run.graph, len(tables.values), len(tables.ops), len(tables.calls)
    size = functools.partial(evaluate, symbols=graph.bind(max(run.imbalance, real_imbalance), run.sizes))
    path = tables.calls[call].path if call >= 0 else ""
    # Like blocks share a graph, whose paths are those of the first.
    traced_path = min((it.path.rpartition(".")[0] for it in graph.calls if it.parent < 0), key=len, default="")
    for it in graph.calls:
        own_path = f"{path}.{it.path.removeprefix(traced_path).lstrip('.')}"
        tables.calls.append(ModuleCall(own_path, it.kind, first_call + it.parent if it.parent >= 0 else call))
    for value in graph.values:
        owner = Owner.STEP if value.owner is Owner.TANGENT else value.owner
        shape = tuple(map(size, value.shape))
        tables.values.append(
            dataclasses.replace(value, name=f"{path}.{value.name}", bytes=size(value.bytes), shape=shape, owner=owner)
        )
    positions = {value: first_value + value for value in range(len(graph.values))}

    def moved(op: Op) -> Op:
        return dataclasses.replace(
            op.renumbered(positions),
            flops=size(op.flops),
            scratch_bytes=size(op.scratch_bytes),
            call=first_call + op.call if op.call >= 0 else call,
            checkpoint=op.checkpoint + first_op if op.checkpoint >= 0 else -1,
        )

    tables.ops += [moved(op) for op in graph.ops if not op.backward]
    tables.add_op("return", map(positions.__getitem__, graph.outputs), pin=Pin.EFFECT, call=call)
    saves = (positions[value] for value in run.plan.schedule.saves if graph.values[value].owner is Owner.STEP)
    backward = [(index, moved(graph.ops[index])) for index in run.plan.schedule.steps if graph.ops[index].backward]
    return Spliced(run, first_value, first_op, tuple(saves), tuple(backward))
