"""Checks a plan against its graph. It shares no code with the search, so that one fault cannot hide in both."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from recut.ir.graph import Graph, Kernel, Owner
from recut.ir.plan import Footprint, Plan, Schedule
from recut.ir.sizes import evaluate
from recut.partitioner.stand_ins import AWAIT, ExpandedSchedule, expand_schedule


class PlanError(RuntimeError):
    """A plan breaks a rule. From the planner, that is a fault in recut."""


def check(graph: Graph, plan: Plan, exact: Collection[int] = ()) -> None:
    """Raises PlanError unless each pass has all that it reads, nothing pinned repeats, and the peak is the plan's.

    No value in `exact` may be read once it derives from a lossy stand-in.
    """
    spans = [position for index in plan.schedule.alternatives for position in graph.alternatives[index].span]
    if len(set(spans)) < len(spans):
        raise PlanError("the plan takes two alternatives for the same op")
    whole, forward, steps, saves, stand_ins = expanded = expand_schedule(graph, plan.schedule)
    backward = [index for index, op in enumerate(whole.ops) if op.backward]
    if sorted(index for index in steps if whole.ops[index].backward) != backward:
        raise PlanError("the plan does not run each backward op exactly once")
    _check_forward(whole, forward, saves)
    _check_waits(whole, steps, {way.load for way in stand_ins if way.method.is_asynchronous})
    present = {index for index, value in enumerate(whole.values) if value.owner not in (Owner.STEP, Owner.STATE)}
    present.update(saves)
    lossy = {way.stand_in for way in stand_ins if way.method.is_lossy}
    for index in steps:
        op = whole.ops[index]
        if op.pin and not op.backward:
            raise PlanError(f"the plan replays {op.name}, but {op.pin.reason}")
        if missing := [whole.values[value].name for value in op.inputs if value not in present]:
            raise PlanError(f"{op.name} reads {missing[0]}, which the plan neither saves nor replays before it")
        if spoiled := [whole.values[value].name for value in op.inputs if value in lossy and value in exact]:
            raise PlanError(f"{op.name} reads {spoiled[0]}, which must be exact but derives from a lossy save")
        present.update(op.outputs)
        (lossy.difference_update if lossy.isdisjoint(op.inputs) else lossy.update)(op.outputs)
    if missing := [whole.values[value].name for value in whole.gradients if value not in present]:
        raise PlanError(f"the plan never computes the gradient {missing[0]}")
    if (peak_bytes := max(_peaks(expanded, plan, dict(plan.sizes)))) != plan.peak_bytes:
        raise PlanError(f"the plan states a peak of {plan.peak_bytes} bytes, but its schedule holds {peak_bytes}")


def _check_forward(graph: Graph, forward: Sequence[int], saves: Iterable[int]) -> None:
    """An alternative must still write every value of its span that is read, saved or returned."""
    written = {value: position for position, index in enumerate(forward) for value in graph.ops[index].outputs}
    reads = [(value, position) for position, index in enumerate(forward) for value in graph.ops[index].inputs]
    for value, position in [*reads, *((value, len(forward)) for value in (*saves, *graph.outputs))]:
        if graph.values[value].owner is Owner.STEP and written.get(value, position) >= position:
            raise PlanError(f"the plan needs {graph.values[value].name} in forward before any op has written it")


def _check_waits(graph: Graph, steps: Sequence[int], reloads: Collection[int]) -> None:
    """Nothing reads a value between the start of its transfer and its wait, and each reload has a wait."""
    awaited: set[int] = set()  # going from the end: the values whose wait has come, and whose write has not
    for index in reversed(steps):
        op = graph.ops[index]
        if op.target == AWAIT:
            awaited.add(op.inputs[0])
        elif early := awaited.intersection(op.inputs):
            raise PlanError(f"{op.name} reads {graph.values[min(early)].name} before the plan waits for it")
        if index in reloads and op.outputs[0] not in awaited:
            raise PlanError(f"the plan never waits for the reload of {graph.values[op.outputs[0]].name}")
        awaited.difference_update(op.outputs)
    if awaited:
        raise PlanError(f"the plan waits for {graph.values[min(awaited)].name}, which nothing has started")


def measure(graph: Graph, plan: Plan, sizes: Iterable[tuple[str, int]] = ()) -> int:
    """The peak of a plan's schedule, at its own sizes or with some replaced."""
    return max(measure_passes(graph, plan, sizes))


def measure_passes(graph: Graph, plan: Plan, sizes: Iterable[tuple[str, int]] = ()) -> tuple[int, int]:
    """The peaks of forward and of backward."""
    return _peaks(expand_schedule(graph, plan.schedule), plan, {**dict(plan.sizes), **dict(sizes)})


def measure_schedule(graph: Graph, schedule: Schedule, symbols: Mapping[str, int]) -> Footprint:
    """The memory that one run of a schedule takes."""
    return _footprint(expand_schedule(graph, schedule), schedule, symbols)


def _peaks(expanded: ExpandedSchedule, plan: Plan, symbols: Mapping[str, int]) -> tuple[int, int]:
    own = _footprint(expanded, plan.schedule, symbols)
    others = (plan.in_flight - 1) * own.saved_bytes + own.gradient_bytes if plan.in_flight > 1 else 0
    return own.forward_bytes + others, own.backward_bytes + others


def _footprint(expanded: ExpandedSchedule, schedule: Schedule, symbols: Mapping[str, int]) -> Footprint:
    graph, forward, steps, saves, _ = expanded
    known = {size: graph.block_bytes(evaluate(size, symbols)) for size in {value.bytes for value in graph.values}}
    size = [known[value.bytes] if value.owner in (Owner.STEP, Owner.TANGENT) else 0 for value in graph.values]
    copies = sum(known[graph.values[v].bytes] for v in saves if graph.values[v].owner is Owner.STATE)
    after_forward = {*saves, *graph.outputs}
    return Footprint(
        saved_bytes=copies + sum(size[value] for value in after_forward),
        forward_bytes=copies + _peak(graph, forward, after_forward, size, symbols, {}),
        backward_bytes=copies + _peak(graph, steps, graph.backward_results(), size, symbols, dict(schedule.overwrites)),
        gradient_bytes=sum(size[value] for value in set(graph.gradients)),
    )


def without_overheads(graph: Graph) -> Graph:
    """The graph with no kernel scratch and no allocator rounding."""
    ops = tuple(dataclasses.replace(op, scratch_bytes=0) if op.scratch_bytes else op for op in graph.ops)
    return dataclasses.replace(graph, ops=ops, caching_allocator=False)


def _peak(
    graph: Graph,
    steps: Sequence[int],
    results: set[int],
    size: list[int],
    symbols: Mapping[str, int],
    overwrites: dict[int, int],
) -> int:
    """Gives every write a span of kernels, and adds the spans up."""
    spans: list[list[int]] = []  # first kernel, last kernel, bytes, and whether it takes memory in its first
    current: dict[int, list[int]] = {}
    overwritten: list[tuple[list[int], int]] = []  # spans, each with the kernel that overwrites its value
    kernel = -1
    for position, kernel in enumerate(_number_kernels(graph, steps)):
        op = graph.ops[steps[position]]
        if op.scratch_bytes:
            spans.append([kernel, kernel, graph.block_bytes(evaluate(op.scratch_bytes, symbols)), True])
        read_until = kernel + 1 if graph.lingers(op) else kernel
        for value in op.inputs:
            if value not in current:
                spans.append(current.setdefault(value, [0, 0, size[value], True]))
            current[value][1] = read_until
        if position in overwrites:
            overwritten.append((current.get(overwrites[position], [0, -1]), kernel))
        for value in op.outputs:
            current[value] = [kernel, kernel, size[value], op.kernel is not Kernel.FUSED]
            spans.append(current[value])
    for value in results:
        if value not in current:
            spans.append(current.setdefault(value, [0, 0, size[value], True]))
        current[value][1] = kernel + 1
    for span, at in overwritten:
        if span[1] != at:
            raise PlanError("the plan overwrites a value outside the last kernel that reads it")
        span[1] -= 1
    change = [0] * (kernel + 3)
    for first, last, count, stored in spans:
        if stored or last > first:
            change[first] += count
            change[last + 1] -= count
    return max(itertools.accumulate(change))


def _number_kernels(graph: Graph, steps: Sequence[int]) -> Iterator[int]:
    """The number of each step's kernel."""
    kernel = -1
    for is_extern, members in itertools.groupby((graph.ops[at] for at in steps), lambda op: op.kernel is Kernel.EXTERN):
        touched = [op.inputs + op.outputs for op in members]
        last = {value: at for at, values in enumerate(touched) for value in values}
        joined_until = -1
        for at, values in enumerate(touched):
            if is_extern or at > joined_until:
                kernel += 1
            joined_until = max([joined_until, *map(last.__getitem__, values)]) if graph.splits_runs else len(touched)
            yield kernel
