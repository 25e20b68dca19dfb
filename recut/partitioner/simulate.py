"""Simulates a sequence of ops: the bytes that it holds at each kernel, and the time that it takes.

A run of fused ops allocates all that it writes before it frees anything that it reads, which is how Inductor
launches it on the CPU. On a GPU, the parts of a run that share no value are separate kernels, with frees in between.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from recut.partitioner.overwrites import find_overwrites
from recut.partitioner.problem import Costs


class Simulation(NamedTuple):
    """The memory and time of a sequence of ops."""

    peak_bytes: int
    peak_at: int  # the first position of the kernel that peaks
    time_ns: int
    live_in: set[int]  # the values that must exist before the first op
    overwrites: tuple[tuple[int, int], ...] = ()  # positions whose result takes the storage of a value


def simulate(
    costs: Costs,
    steps: Sequence[int],
    live_out: Iterable[int],
    timeline: list[tuple[int, int]] | None = None,
    intact: Collection[int] | None = None,
) -> Simulation:
    """Walks `steps` from the end, so a value is live from each write to the last read before the next write.

    `timeline`, if given, receives (position, bytes) for every kernel, last first. With `intact`, a kernel that would
    set the peak may overwrite any dying input but those.
    """
    inputs, outputs, extern, lingers, size = costs.inputs, costs.outputs, costs.extern, costs.lingers, costs.bytes
    live, starts, overwrites = set(live_out), list[int](), list[tuple[int, int]]()
    peak = held = costs.bytes_of(live)
    peak_at = position = len(steps)
    moved = 0
    while position:
        end = position
        if is_extern := extern[op := steps[end - 1]]:  # planning spends most of its time here, so this is spelled out
            position -= 1
            during = held + costs.scratch_bytes[op]
            for value in outputs[op]:
                if value in live:
                    live.remove(value)
                    held -= size[value]
                else:
                    during += size[value]
            for value in inputs[op]:
                if value not in live:
                    live.add(value)
                    held += size[value]
                    during += size[value]
        else:
            starts = starts or _kernel_starts(costs, steps, end)
            position = starts.pop()
            made, freed, change, added, traffic = _undo_fused(costs, steps[position:end], live)
            during, held, moved = held + added, held + change, moved + traffic
        if position and lingers[steps[position - 1]]:
            during += costs.bytes_of(set(inputs[steps[position - 1]]) - live)
        if during > peak and not is_extern and intact is not None and costs.splits_runs:
            candidates = [value for value in freed if value not in intact]
            for at, value in find_overwrites(costs, steps[position:end], candidates, made).items():
                overwrites.append((position + at, value))
                during -= size[value]
        if during >= peak:
            peak, peak_at = during, position
        if timeline is not None:
            timeline.append((position, during))
    time_ns = sum(map(costs.time_ns.__getitem__, steps)) + costs.move_ns(moved)
    return Simulation(peak, peak_at, time_ns, live, tuple(overwrites))


def _undo_fused(costs: Costs, kernel: Sequence[int], live: set[int]) -> tuple[list[int], list[int], int, int, int]:
    """Turns the values that are `live` after a fused kernel into those that are before it.

    Returns the live values that it writes and those that it frees. Then come bytes: how many more are live before it,
    how many more during it, and its memory traffic.
    """
    size, reads, made, freed = costs.bytes, set[int](), [], []
    written = unread = scratch = read = dying = 0
    for op in reversed(kernel):
        for value in costs.outputs[op]:
            reads.discard(value)
            if value in live:
                live.remove(value)
                made.append(value)
                written += size[value]
            elif not costs.fused[op]:
                unread += size[value]
        reads.update(costs.inputs[op])
        scratch += costs.scratch_bytes[op]
    for value in reads:
        read += size[value]
        if value not in live:
            live.add(value)
            freed.append(value)
            dying += size[value]
    return made, freed, dying - written, dying + unread + scratch, read + written + unread


def live_before(costs: Costs, steps: Sequence[int], live_out: Iterable[int]) -> set[int]:
    """The values that must exist before some ops, given those that must exist after them."""
    live = set(live_out)
    for op in reversed(steps):
        live.difference_update(costs.outputs[op])
        live.update(costs.inputs[op])
    return live


def _kernel_starts(costs: Costs, steps: Sequence[int], end: int) -> list[int]:
    """The positions at which the kernels begin, in the run of fused ops that stops before `end`."""
    start = end - 1
    while start and not costs.extern[steps[start - 1]]:
        start -= 1
    if not costs.splits_runs or start == end - 1:
        return [start]
    starts, first_touch, touched = [], dict[int, int](), costs.touched
    for position in range(start, end):
        starts.append(position)
        for value in touched[steps[position]]:
            earliest = first_touch.setdefault(value, position)
            while starts[-1] > earliest:  # the op joins the kernel that touched its value, and all those between
                starts.pop()
    return starts
