"""Simulates a sequence of ops: the bytes that it holds at each kernel, and the time that it takes.

A run of fused ops allocates all that it writes before it frees anything that it reads, which is how Inductor
launches it on the CPU, and a bound on how it does on a GPU.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recut.partitioner.problem import Costs


class Trace(NamedTuple):
    """`peak_at` is the first position of the kernel that peaks. `live_in` must exist before the first op."""

    peak_bytes: int
    peak_at: int
    time_ns: int
    live_in: set[int]


def simulate(
    costs: Costs, steps: Sequence[int], live_out: Iterable[int], timeline: list[tuple[int, int]] | None = None
) -> Trace:
    """Walks `steps` from the end, so a value is live from each write to the last read before the next write.

    `timeline`, if given, receives (position, bytes) for every kernel, last first.
    """
    inputs, outputs, extern, fused = costs.inputs, costs.outputs, costs.extern, costs.fused
    size, op_ns, scratch = costs.bytes, costs.time_ns, costs.scratch_bytes
    live = set(live_out)
    peak = held = sum([size[value] for value in live])
    peak_at = position = len(steps)
    time_ns = moved = 0
    while position:
        reads: set[int] = set()
        written = temporary = 0
        while True:
            position -= 1
            op = steps[position]
            for value in outputs[op]:
                reads.discard(value)
                if value in live:
                    live.remove(value)
                    written += size[value]
                elif not fused[op]:
                    temporary += size[value]
            reads.update(inputs[op])
            time_ns += op_ns[op]
            if extern[op] or not position or extern[steps[position - 1]]:
                break
        if position and costs.lingers[steps[position - 1]]:
            late = set(inputs[steps[position - 1]]).difference(live, reads)
            lingering = sum([size[value] for value in late])
        else:
            lingering = 0
        read = dying = 0
        for value in reads:
            read += size[value]
            if value not in live:
                live.add(value)
                dying += size[value]
        if not extern[op]:
            moved += read + written + temporary
        during = held + dying + temporary + lingering + scratch[op]
        if during >= peak:
            peak, peak_at = during, position
        if timeline is not None:
            timeline.append((position, during))
        held += dying - written
    return Trace(peak, peak_at, time_ns + costs.move_ns(moved), live)
