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
    inputs, outputs, extern, fused = costs.inputs, costs.outputs, costs.extern, costs.fused
    size, op_ns, scratch = costs.bytes, costs.time_ns, costs.scratch_bytes
    live, starts = set(live_out), _kernel_starts(costs, steps)
    peak = held = sum([size[value] for value in live])
    peak_at = position = len(steps)
    time_ns = moved = 0
    overwrites: list[tuple[int, int]] = []
    while position:
        reads: set[int] = set()
        made, freed, end = [], [], position
        written = temporary = working = 0
        while True:
            position -= 1
            op = steps[position]
            for value in outputs[op]:
                reads.discard(value)
                if value in live:
                    live.remove(value)
                    made.append(value)
                    written += size[value]
                elif not fused[op]:
                    temporary += size[value]
            reads.update(inputs[op])
            time_ns += op_ns[op]
            working += scratch[op]
            if starts[position]:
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
                freed.append(value)
                dying += size[value]
        if not extern[op]:
            moved += read + written + temporary
        during = held + dying + temporary + lingering + working
        if during > peak and intact is not None and costs.splits_runs and not extern[op]:
            candidates = [value for value in freed if value not in intact]
            for at, value in find_overwrites(costs, steps[position:end], candidates, made).items():
                overwrites.append((position + at, value))
                during -= size[value]
        if during >= peak:
            peak, peak_at = during, position
        if timeline is not None:
            timeline.append((position, during))
        held += dying - written
    return Simulation(peak, peak_at, time_ns + costs.move_ns(moved), live, tuple(overwrites))


def live_before(costs: Costs, steps: Sequence[int], live_out: Iterable[int]) -> set[int]:
    """The values that must exist before some ops, given those that must exist after them."""
    live = set(live_out)
    for op in reversed(steps):
        live.difference_update(costs.outputs[op])
        live.update(costs.inputs[op])
    return live


def _kernel_starts(costs: Costs, steps: Sequence[int]) -> list[bool]:
    """For each position, whether its op begins a kernel."""
    extern = [costs.extern[op] for op in steps]
    starts = [own or previous for own, previous in zip(extern, [True, *extern], strict=False)]
    if not costs.splits_runs:
        return starts
    first_touch: dict[int, int] = {}
    begun: list[int] = []  # the starts within the present run, which a later op may yet join to an earlier one
    for position, op in enumerate(steps):
        if starts[position]:
            first_touch.clear()
            begun.clear()
        earliest = min([first_touch.setdefault(value, position) for value in costs.touched[op]], default=position)
        starts[position] = True
        begun.append(position)
        while begun[-1] > earliest:
            starts[begun.pop()] = False
    return starts
