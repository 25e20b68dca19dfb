"""Splits a step into a chain of segments that can be planned one at a time.

A segment is a stretch of forward ops, with the *window* of backward ops that reads what the stretch computed.
Blocks give the segments where there are blocks; elsewhere forward is cut where few bytes cross.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from recut.ir.graph import RecordedBlock
from recut.partitioner.problem import BackwardKernel, Costs, Problem, StandIn, Wrapper, number_kinds

_REACH = 8  # a cut is the narrowest within this many ops on either side
_WHOLE_KERNELS = 4  # a stretch outside blocks with more extern kernels than this is cut
_WHOLE_BLOCK_OPS = 400  # and so is a block with more ops than this


@dataclass(frozen=True)
class Boundary:
    """A value that is read outside the segment that computes it."""

    value: int
    last: int  # the last segment that reads it
    lowest: int  # the first segment whose backward needs it, which is the last to run


@dataclass(frozen=True)
class Segment:
    """A segment as a problem of its own, and its place in the whole step."""

    problem: Problem  # equal segments have equal problems, and are searched once
    values: tuple[int, ...]  # for each of its values, the step's
    first_kernel: int  # the position of its first backward kernel among the step's
    boundaries: tuple[Boundary, ...]
    forward_offset_bytes: int  # what the rest of the step holds during its forward, besides other segments' own saves
    backward_offset_bytes: int  # and during its backward

    def keeping(self, kept: Collection[int]) -> Segment:
        """The same segment of a step that never replays these values either."""
        local = self.problem
        own = (value for op in local.forward for value in local.costs.outputs[op])
        more = [value for value in own if self.values[value] in kept]
        return replace(self, problem=replace(local, kept=local.kept.union(more)))


def number_segments(costs: Costs, block: Sequence[int]) -> list[int]:
    """The segment of each forward op, given each one's block or -1."""
    crossing = _crossing_bytes(costs, len(block))
    segments: list[int] = []
    for key, members in itertools.groupby(range(len(block)), key=block.__getitem__):
        ops = list(members)
        whole = len(ops) <= _WHOLE_BLOCK_OPS if key >= 0 else sum(costs.extern[op] for op in ops) <= _WHOLE_KERNELS
        segment, kernels = segments[-1] + 1 if segments else 0, 0
        for op in ops:
            if not whole and kernels and crossing[op] <= min(crossing[max(1, op - _REACH) : op + _REACH + 1]):
                segment, kernels = segment + 1, 0
            if costs.extern[op]:
                kernels += 1
            segments.append(segment)
    return segments


def number_recorded_segments(blocks: Sequence[RecordedBlock], count: int) -> list[int]:
    """The segment of each of a recorded step's forward ops. Each block is one, and so is each stretch between two."""
    starts = sorted({0, *(at for block in blocks for at in (block.start, block.stop))})
    return [bisect.bisect_right(starts, op) - 1 for op in range(count)]


def _crossing_bytes(costs: Costs, count: int) -> list[int]:
    """The bytes that forward holds just before each op, if it saves nothing."""
    last = {value: op for op in range(count) for value in costs.inputs[op] if costs.producer[value] >= 0}
    change = [0] * (count + 1)
    for value, op in last.items():
        change[costs.producer[value] + 1] += costs.bytes[value]
        change[op + 1] -= costs.bytes[value]
    return list(itertools.accumulate(change))[:count]


def group_backward(
    costs: Costs,
    segment: Sequence[int],
    backward: Sequence[int],
    results: Collection[int],
    state: Collection[int],
    markers: Collection[int] | None = None,
) -> tuple[tuple[BackwardKernel, ...], tuple[int, ...]]:
    """Groups backward's ops into kernels, and gives each value its home segment.

    A segment's backward begins at the first read of one of its values. A recorded step says which, in `markers`.
    """
    count = len(segment)
    home = [segment[op] if 0 <= op < count else -1 for op in costs.producer]
    for value in results:
        home[value] = -1
    for op in range(count):
        for value in costs.inputs[op]:
            if home[value] != segment[op]:
                home[value] = -1

    groups: list[tuple[list[int], int]] = []
    window = segment[-1] if segment else 0
    for op in backward:
        leading = (value for value in costs.inputs[op] if markers is None or value in markers)
        window = min([window, *(home[value] for value in leading if home[value] >= 0)])
        for value in costs.inputs[op]:
            if home[value] != window:
                home[value] = -1
        if not groups or costs.extern[op] or costs.extern[groups[-1][0][-1]] or groups[-1][1] != window:
            groups.append(([], window))
        groups[-1][0].append(op)

    def needs(ops: list[int]) -> tuple[int, ...]:
        read = dict.fromkeys(value for op in ops for value in costs.inputs[op])
        return tuple(value for value in read if 0 <= costs.producer[value] < count or value in state)

    return tuple(BackwardKernel(tuple(ops), needs(ops), window) for ops, window in groups), tuple(home)


def split_into_segments(problem: Problem, segment: Sequence[int], relaxed: frozenset[int]) -> list[Segment]:
    """The chain of segments. Inside them, `relaxed` values count as not dropped."""
    costs, count = problem.costs, segment[-1] + 1
    forward: list[list[int]] = [[] for _ in range(count)]
    windows: list[list[int]] = [[] for _ in range(count)]
    for op in problem.forward:
        forward[segment[op]].append(op)
    for index, kernel in enumerate(problem.backward):
        windows[kernel.segment].append(index)
    boundaries = _boundaries(problem, segment, count)
    from_window = [0] * (count + 1)
    for boundary in itertools.chain.from_iterable(boundaries):
        from_window[boundary.lowest] += costs.bytes[boundary.value]
    boundary_bytes = list(itertools.accumulate(from_window))

    live = {value for value in problem.backward_results if not 0 <= costs.producer[value] < len(segment)}
    live_bytes = sum(costs.bytes[value] for value in live)
    segments, forward_bytes = [], 0
    for index in range(count):  # the first segment's window runs last
        ops = [op for kernel in windows[index] for op in problem.backward[kernel].ops]
        read = [value for op in ops for value in costs.inputs[op] if not 0 <= costs.producer[value] < len(segment)]
        written = [value for op in ops for value in costs.outputs[op]]
        outlasting = {value for value in (*read, *written) if value in live}
        outlasting.update(boundary.value for boundary in boundaries[index] if boundary.lowest <= index)
        offset = live_bytes + boundary_bytes[index] - sum(costs.bytes[value] for value in outlasting)
        kernels = [problem.backward[kernel] for kernel in windows[index]]
        local, values = _extract(problem, forward[index], kernels, outlasting, relaxed)
        first_kernel = windows[index][0] if kernels else 0
        segments.append(Segment(local, values, first_kernel, tuple(boundaries[index]), forward_bytes, offset))
        forward_bytes += sum(costs.bytes[boundary.value] for boundary in boundaries[index])
        born, new = live.intersection(written), set(read).difference(live, written)
        live_bytes += sum(costs.bytes[value] for value in new) - sum(costs.bytes[value] for value in born)
        live -= born
        live |= new
    return segments


def _boundaries(problem: Problem, segment: Sequence[int], count: int) -> list[list[Boundary]]:
    costs = problem.costs
    uses: dict[int, list[int]] = {
        value: [0, count] if value in problem.forward_results else []
        for op in problem.forward
        for value in costs.outputs[op]
        if problem.home[value] < 0
    }
    readers = [(costs.inputs[op], segment[op]) for op in problem.forward]
    for values, at in readers + [(kernel.needs, kernel.segment) for kernel in problem.backward]:
        for value in values:
            if value in uses:
                uses[value].append(at)
    boundaries: list[list[Boundary]] = [[] for _ in range(count)]
    for value, at_all in uses.items():
        boundaries[segment[costs.producer[value]]].append(Boundary(value, max(at_all), min(at_all)))
    return boundaries


def _extract(
    problem: Problem, forward: list[int], kernels: list[BackwardKernel], outlasting: set[int], relaxed: frozenset[int]
) -> tuple[Problem, tuple[int, ...]]:
    """Renumbers a segment from zero, leaving out resident values and those of other segments' forwards."""
    costs = problem.costs
    backward = [op for kernel in kernels for op in kernel.ops]
    own = [value for op in forward for value in costs.outputs[op]]
    stand_ins = [way for value in own if problem.home[value] >= 0 for way in problem.stand_ins_of.get(value, ())]
    ops = forward + backward + [op for way in stand_ins for op in (way.store, way.load)]
    touched = (value for op in ops[len(forward) :] for value in costs.inputs[op] + costs.outputs[op])
    others = (value for value in touched if not 0 <= costs.producer[value] < len(problem.forward))
    # Each captured block copies its own state, such as a generator's. In one graph, segments may share a copy.
    read = (value for op in forward for value in costs.inputs[op] if problem.wrappers is not None)
    state = [value for value in read if value in problem.copy_bytes]
    sized = (value for value in others if costs.bytes[value] or value in problem.stand_in_at)
    values = tuple(dict.fromkeys([*own, *sized, *state]))
    value_id = {value: index for index, value in enumerate(values)}
    op_id = {op: index for index, op in enumerate(ops)}

    def local(some: Sequence[int]) -> tuple[int, ...]:
        return tuple([value_id[value] for value in some if value in value_id]) if some else ()

    def among_own(some: Collection[int]) -> frozenset[int]:
        return frozenset([index for index, value in enumerate(own) if value in some])

    def local_wrapper(wrapper: Wrapper) -> Wrapper:
        ops, later_ops = (tuple(map(op_id.__getitem__, some)) for some in (wrapper.ops, wrapper.later_ops))
        saves, keepable, unwrapped = map(among_own, (wrapper.saves, wrapper.keepable, wrapper.unwrapped_saves))
        moved = wrapper._replace(marker=value_id[wrapper.marker], ops=ops, later_ops=later_ops)
        return moved._replace(saves=saves, keepable=keepable, unwrapped_saves=unwrapped)

    inside = (wrapper for wrapper in problem.wrappers or () if costs.producer[wrapper.marker] in op_id)
    leaving = frozenset([index for index, value in enumerate(own) if problem.home[value] < 0])
    return Problem(
        costs=Costs(
            inputs=tuple([local(costs.inputs[op]) for op in ops]),
            outputs=tuple([local(costs.outputs[op]) for op in ops]),
            extern=tuple([costs.extern[op] for op in ops]),
            fused=tuple([costs.fused[op] for op in ops]),
            lingers=tuple([costs.lingers[op] for op in ops]),
            time_ns=tuple([costs.time_ns[op] for op in ops]),
            scratch_bytes=tuple([costs.scratch_bytes[op] for op in ops]),
            bytes=tuple([costs.bytes[value] for value in values]),
            producer=tuple([op_id.get(costs.producer[value], -1) for value in values]),
            hides_ns=tuple([costs.hides_ns[op] for op in ops]) if costs.hides_ns else (),
            bytes_per_us=costs.bytes_per_us,
            splits_runs=costs.splits_runs,
            aligned_inputs=tuple([local(costs.aligned_inputs[op]) for op in ops]),
            storage_kind=number_kinds([costs.storage_kind[value] for value in values]),
        ),
        forward=tuple(range(len(forward))),
        backward=tuple(
            BackwardKernel(tuple([op_id[op] for op in kernel.ops]), local(kernel.needs)) for kernel in kernels
        ),
        kept=among_own(problem.kept) | leaving | frozenset(local(state)),
        dropped=among_own(problem.dropped) - among_own(relaxed) - leaving,
        forward_results=leaving,
        backward_results=frozenset(local(list(outlasting))),
        home=(-1,) * len(values),
        inlined=among_own(problem.inlined),
        once=among_own(problem.once),
        copy_bytes={value_id[value]: problem.copy_bytes[value] for value in state},
        stand_ins=tuple(
            StandIn(
                value_id[way.value],
                value_id[way.stand_in],
                op_id[way.after],
                op_id[way.store],
                op_id[way.load],
                way.method,
            )
            for way in stand_ins
        ),
        exact=among_own(problem.exact),
        pinned=among_own(problem.pinned) if problem.wrappers is not None else frozenset(),
        wrappers=None if problem.wrappers is None else tuple(map(local_wrapper, inside)),
    ), values
