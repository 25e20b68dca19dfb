"""Holds the planner against an exact solver on small random graphs, and prints the gap in added time.

The solver is a shortest path over (next backward op, forward values in memory). Between backward ops it may replay
any value, any number of times, and free any value. It starts from every set of saves. Every op here is a kernel of
its own, as under compiler="eager", so that the solver needs nothing of the planner's model but the op times.
"""

from __future__ import annotations

import argparse
import dataclasses
import heapq
import statistics

from benchmarks.graphs import UNIT, random_graph
from recut.errors import BudgetError
from recut.ir.graph import Graph, Kernel, Owner
from recut.ir.hardware import PROFILES
from recut.options import Options
from recut.partitioner.planner import make_plan
from recut.partitioner.problem import costs_of


def unfused(graph: Graph) -> Graph:
    return dataclasses.replace(graph, ops=tuple(dataclasses.replace(op, kernel=Kernel.EXTERN) for op in graph.ops))


def least_replay_ns(graph: Graph, order: list[int], budget: int) -> int | None:
    """The optimum for backward ops in this order, or None if nothing fits. Sets of values are bit masks."""
    time_ns = costs_of(graph, {}, PROFILES["cpu"]).time_ns
    size = [value.bytes if value.owner is not Owner.INPUT else 0 for value in graph.values]
    forward = [op for op in graph.ops if not op.backward][:-1]  # the last is the loss, which is always held
    bit = {op.outputs[0]: 1 << index for index, op in enumerate(forward)}
    held = [sum(size[value] for value in bit if mask & bit[value]) for mask in range(1 << len(bit))]
    reads = [sum(bit.get(value, 0) for value in op.inputs) for op in graph.ops]
    always = {*graph.outputs, *(index for index, value in enumerate(graph.values) if value.owner is Owner.TANGENT)}

    def others(stop: int) -> int:
        """The bytes of gradients that are live before a backward op."""
        written = {value for op in order[:stop] for value in graph.ops[op].outputs}
        wanted = {*graph.gradients, *(value for op in order[stop:] for value in graph.ops[op].inputs)}
        return sum(size[value] for value in always | (written & wanted))

    def forward_peak(saves: int) -> int:
        later, peak = saves | reads[len(forward)], size[graph.outputs[0]] + held[saves | reads[len(forward)]]
        for index in reversed(range(len(forward))):
            later |= reads[index]
            peak = max(peak, held[(later | 1 << index) & (2 << index) - 1])
        return peak

    base = [others(stop) for stop in range(len(order))]
    queue = [(0, 0, saves) for saves in range(len(held)) if forward_peak(saves) <= budget]
    seen = set()
    while queue:
        cost, stop, present = heapq.heappop(queue)
        if stop == len(order):
            return cost
        if (stop, present) in seen:
            continue
        seen.add((stop, present))
        room, op = budget - base[stop] - held[present], order[stop]
        if not reads[op] & ~present and sum(size[value] for value in graph.ops[op].outputs) <= room:
            heapq.heappush(queue, (cost, stop + 1, present))
        for index, replay in enumerate(forward):
            if present & 1 << index:
                heapq.heappush(queue, (cost, stop, present & ~(1 << index)))
            elif not replay.pin and not reads[index] & ~present and size[replay.outputs[0]] <= room:
                heapq.heappush(queue, (cost + time_ns[index], stop, present | 1 << index))
    return None


def compare(graph: Graph) -> list[tuple[int | None, int]]:
    """The planner's added time (None if it refuses) and the optimum, at each budget that needs a replay."""
    loose = make_plan(graph, Options())
    order = [index for index in loose.schedule.steps if graph.ops[index].backward]
    rows: list[tuple[int | None, int]] = []
    for budget in range(loose.peak_bytes // UNIT * UNIT - UNIT // 2, 0, -UNIT):
        if (best := least_replay_ns(graph, order, budget)) is None:
            break
        try:
            rows.append((make_plan(graph, Options(budget=budget)).replay_ns, best))
        except BudgetError:
            rows.append((None, best))
    return [row for row in rows if row[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=60)
    parser.add_argument("--ops", type=int, default=10, help="forward ops; the solver's time doubles with each")
    args = parser.parse_args()
    rows = [row for seed in range(args.graphs) for row in compare(unfused(random_graph(seed, args.ops)))]
    solved = [(ours, best) for ours, best in rows if ours is not None]
    gaps = [ours / best - 1 for ours, best in solved]
    total = sum(ours for ours, _ in solved) / sum(best for _, best in solved) - 1
    print(f"{len(rows)} feasible budgets on {args.graphs} graphs; the planner refused {len(rows) - len(solved)}")
    print(f"optimal: {sum(gap <= 0 for gap in gaps)}; within 3%: {sum(gap <= 0.03 for gap in gaps)}")
    print(f"gap in added time: {total:.2%} in total, {statistics.mean(gaps):.2%} on average, {max(gaps):.2%} at worst")


if __name__ == "__main__":
    main()
