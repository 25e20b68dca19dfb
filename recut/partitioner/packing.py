"""Packed saves in the small graph: which values may be packed, and the ops that pack and unpack them.

Those ops follow the graph's own, so every position in it keeps its meaning. An unpack writes the value again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from recut.partitioner.graph import Graph, Kernel, Op, Value
from recut.partitioner.plan import Schedule
from recut.partitioner.problem import Pack
from recut.partitioner.sizes import product

BLOCK = 32  # values to a scale, by the MX format
_PACK_OPS, _UNPACK_OPS = 12, 6  # additions' worth for each element; most of it is the conversion


class Spelled(NamedTuple):
    """A schedule with its packs and unpacks as ops, and with packed copies among the saves."""

    graph: Graph
    forward: list[int]
    steps: list[int]
    saves: list[int]


def add_packs(graph: Graph, chosen: Sequence[int], fused: bool) -> tuple[Graph, tuple[Pack, ...]]:
    """Gives each value a pack, which follows its last reader in forward, and an unpack. `fused`: on Inductor."""
    values, ops, packs = list(graph.values), list(graph.ops), []
    producers, last, runs, run = graph.producers(), {}, [], 0
    for index, op in enumerate(graph.ops if chosen else ()):
        if not op.backward:
            runs.append(run := run + (op.kernel is Kernel.EXTERN))
            last.update(dict.fromkeys(op.inputs + op.outputs, index))
    kernel = Kernel.STORED if fused else Kernel.EXTERN
    for index in chosen:
        value, maker = graph.values[index], graph.ops[producers[index]]
        *rows, width = value.shape
        assert isinstance(width, int)
        blocks = width // BLOCK
        if fused:  # each block's maximum and factor; and the value itself, if only the pack makes its run write it
            inlined = maker.kernel is Kernel.FUSED and runs[producers[index]] == runs[last[index]]
            working = f"{product(8 * blocks, *rows)}+{value.bytes if inlined else 0}"
        else:  # two FP32 temporaries
            working = f"{product(8 * width, *rows)}"
        packed = len(values)
        values.append(Value(f"{value.name}_packed", product(width + blocks, *rows), "float8_e4m3fn", value.shape))
        values.append(Value(f"{value.name}_scratch", working, "uint8"))
        packs.append(Pack(index, packed, last[index], len(ops), len(ops) + 1))
        for name, inputs, outputs, weight in (
            ("pack", (index,), (packed, packed + 1), _PACK_OPS),
            ("unpack", (packed,), (index,) if fused else (index, packed + 1), _UNPACK_OPS),
        ):
            flops = product(weight, *value.shape)
            ops.append(Op(f"{name}_{value.name}", name, inputs, outputs, kernel=kernel, flops=flops, call=maker.call))
    return dataclasses.replace(graph, values=tuple(values), ops=tuple(ops)), tuple(packs)


def with_packs(forward: Sequence[int], packs: Sequence[Pack]) -> list[int]:
    """Forward's ops, which ascend, with each pack in its place."""
    placed = [(op, op) for op in forward] + [(pack.after, pack.pack) for pack in packs]
    return [op for _, op in sorted(placed)]


def spell_out(graph: Graph, schedule: Schedule) -> Spelled:
    """Everything that a schedule runs."""
    whole, packs = add_packs(graph, schedule.packed, schedule.fused)
    by_value = {pack.value: pack for pack in packs}
    forward = with_packs([index for index, op in enumerate(graph.ops) if not op.backward], packs)
    steps = list(schedule.steps)
    for position, value in reversed(schedule.unpacks):
        steps.insert(position, by_value[value].unpack)
    saves = [by_value[value].packed if value in by_value else value for value in schedule.saves]
    return Spelled(whole, forward, steps, saves)
