"""Times `recut inspect` as a user runs it, from process start, on the reference model's dump and on a long one."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.model import LanguageModel, Shape
from recut.dumps.dump import make_dump
from recut.dumps.write import save
from recut.ir.graph import Graph, ModuleCall, Op, Value
from recut.offline.trace import Machine, trace
from recut.offline.views.text import note
from recut.options import parse_options

OPTIONS = parse_options({"policy": "per_block"})


def build() -> tuple[nn.Module, tuple[Tensor, ...]]:
    shape = Shape()
    tokens = tuple(torch.randint(shape.vocab, (shape.batch, shape.seq)) for _ in range(2))
    return LanguageModel(shape, dist.group.WORLD), tokens


def repeated(graph: Graph, times: int) -> Graph:
    """That many copies of a step, with the blocks numbered on. Tracing a model this long would take many minutes."""
    blocks = Shape().blocks
    values: list[Value] = []
    calls: list[ModuleCall] = []
    forward: list[Op] = []
    backward: list[Op] = []
    for copy in range(times):
        first_value, first_call = len(values), len(calls)
        values += [dataclasses.replace(value, name=f"{value.name}_{copy}") for value in graph.values]
        for call in graph.calls:
            steps = (str(int(step) + copy * blocks) if step.isdigit() else step for step in call.path.split("."))
            calls.append(ModuleCall(".".join(steps), call.kind, call.parent + first_call * (call.parent >= 0)))
        ops = [
            dataclasses.replace(
                op,
                inputs=tuple(value + first_value for value in op.inputs),
                outputs=tuple(value + first_value for value in op.outputs),
                call=op.call + first_call * (op.call >= 0),
            )
            for op in graph.ops
        ]
        forward += [op for op in ops if not op.backward]
        backward[:0] = [op for op in ops if op.backward]
    starts = range(0, len(values), len(graph.values))
    outputs, gradients = (
        tuple(v + start for start in starts for v in some) for some in (graph.outputs, graph.gradients)
    )
    return Graph(tuple(values), (*forward, *backward), outputs, gradients, tuple(calls), graph.symbols, graph.device)


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    command = [Path(sys.executable).with_name("recut"), "inspect", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=50_000, help="the least size of the long graph")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    reference = trace(build, OPTIONS, Machine("cpu", world_size=2), symbolic=True, progress=note).graph
    cases = [
        ("reference model", reference, 1),
        ("repeated", repeated(reference, -(-args.ops // len(reference.ops))), 5),
    ]
    print("| Dump | Ops | MiB | inspect, s | with a name, s | --json, s | Target, s |\n|---|--:|--:|--:|--:|--:|--:|")
    met = True
    for name, graph, target in cases:
        with tempfile.TemporaryDirectory() as folder:
            size = save(make_dump(graph, OPTIONS), Path(folder)).stat().st_size / 2**20
            forms = ((), ("blocks.3.ffn",), ("--json",))
            times = [statistics.median(seconds(folder, *form) for _ in range(args.rounds)) for form in forms]
        met &= max(times) <= target
        print(f"| {name} | {len(graph.ops):,} | {size:.1f} | {' | '.join(f'{t:.2f}' for t in times)} | {target} |")
    if not met:
        raise SystemExit("inspect missed its target")


if __name__ == "__main__":
    main()
