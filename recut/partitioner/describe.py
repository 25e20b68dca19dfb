"""Turns the search's outcome into a plan that a person can read."""

from __future__ import annotations

import dataclasses

from recut.options import Compiler
from recut.partitioner.check import measure, without_overheads
from recut.partitioner.graph import PRODUCTS, Op, Owner, Work
from recut.partitioner.liveness import simulate
from recut.partitioner.packing import with_packs
from recut.partitioner.plan import Plan, Schedule, Tensor
from recut.partitioner.schedule import Outcome
from recut.partitioner.sizes import evaluate
from recut.partitioner.step import Step

_PACKED = "packed as MXFP8, which keeps a value to within 1 part in 16"
_NO_OP = Op("", "input", (), ())


def describe(step: Step, outcome: Outcome) -> Plan:
    """The plan for an outcome."""
    plan = _describe(step, outcome)
    if (bare := without_overheads(step.graph)) == step.graph:
        return plan
    return dataclasses.replace(plan, overhead_bytes=plan.peak_bytes - measure(bare, plan))


def _describe(step: Step, outcome: Outcome) -> Plan:
    graph, costs = step.graph, step.costs
    steps, unpacks = _without_unpacks(step, outcome.steps)
    replays = [index for index in steps if not graph.ops[index].backward]
    packed = tuple(sorted(outcome.choice.packed))
    copies = [value for value in step.problem.copy_bytes if value in outcome.backward.live_in]
    saves = sorted([*outcome.choice.saved, *copies])
    plain = simulate(costs, [index for index in steps if graph.ops[index].backward], graph.gradients)
    packing_ns = sum(costs.time_ns[step.problem.pack_of[v].pack] + costs.move_ns(costs.bytes[v]) for v in packed)
    budget, is_fused = step.options.budget, step.options.compiler is Compiler.INDUCTOR
    place, held = _at_peak(step, outcome)

    def tensor(value: int, reason: str) -> Tensor:
        op = graph.ops[costs.producer[value]] if costs.producer[value] >= 0 else _NO_OP
        size = step.problem.copy_bytes.get(value, costs.bytes[value])
        return Tensor(graph.values[value].name, op.target, size, graph.path(op), op.source, reason)

    def saved(value: int) -> Tensor:
        whole = tensor(value, _why_saved(step, value))
        if value not in outcome.choice.packed:
            return whole
        size = costs.bytes[step.problem.pack_of[value].packed]
        return dataclasses.replace(whole, bytes=size, reason=f"{whole.reason}; {_PACKED}", packed=True)

    cheaper = "replaying it is the cheapest way to fit" if budget else "it costs next to nothing to replay"
    return Plan(
        peak_bytes=step.peak_bytes(outcome),
        saved_bytes=outcome.saved_bytes,
        replay_ns=max(0, outcome.backward.time_ns - plain.time_ns) + packing_ns,
        replay_flops=sum(evaluate(graph.ops[i].flops, step.symbols) for i in replays if graph.ops[i].work in PRODUCTS),
        replayed_transport=sum(graph.ops[index].work is Work.TRANSPORT for index in replays),
        budget_bytes=budget if isinstance(budget, int) else None,
        regions=tuple((region.kind, region.path) for region in step.regions),
        sizes=tuple(step.symbols.items()),
        peak_place=place,
        saved=tuple(saved(value) for value in saves if graph.values[value].bytes),
        replayed=tuple(
            tensor(value, step.rules.dropped.get(value, cheaper)) for index in replays for value in costs.outputs[index]
        ),
        held_at_peak=held,
        in_flight=step.options.in_flight,
        schedule=Schedule(tuple(saves), steps, packed, unpacks, is_fused, outcome.backward.overwrites),
    )


def _without_unpacks(step: Step, steps: list[int]) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """The graph's own ops, and the position among them and the value of each unpack."""
    own: list[int] = []
    unpacks = []
    for index in steps:
        if index < len(step.graph.ops):
            own.append(index)
        else:
            unpacks.append((len(own), step.costs.outputs[index][0]))
    return tuple(own), tuple(unpacks)


def _why_saved(step: Step, value: int) -> str:
    exact = step.graph.values[value].packable and step.exact.get(value)
    return _why_not_replayed(step, value) + (f"; exact, as {exact}" if exact else "")


def _why_not_replayed(step: Step, value: int) -> str:
    if step.graph.values[value].owner is Owner.STATE:
        return "a copy of state that may be written before backward"
    if value in step.rules.kept:
        return step.rules.kept[value]
    if value in step.payloads:
        return "transport output, which only a collective could bring back"
    return step.rules.boundary.get(value, "saving it is cheaper than replaying it")


def _at_peak(step: Step, outcome: Outcome) -> tuple[str, tuple[tuple[str, int], ...]]:
    """Where the peak falls, and its bytes by what holds them."""
    problem, size = step.problem, step.costs.bytes
    packs = [problem.pack_of[value] for value in outcome.choice.packed]
    saved = (outcome.choice.saved - outcome.choice.packed).union(pack.packed for pack in packs)
    if in_forward := outcome.forward.peak_bytes > outcome.backward.peak_bytes:
        steps, at = with_packs(problem.forward, packs), outcome.forward.peak_at
        results = saved | problem.forward_results
    else:
        steps, at, results = outcome.steps, outcome.backward.peak_at, problem.backward_results
    live = simulate(step.costs, steps[at:], results).live_in
    replayed = set() if in_forward else {value for op in steps[:at] for value in step.costs.outputs[op]}
    saves = (live & saved) - replayed - problem.forward_results
    held = {
        "saved tensors": outcome.copy_bytes + sum(size[value] for value in saves),
        "gradients": sum(size[value] for value in live.intersection(step.graph.gradients)),
        "outputs and their gradients": sum(
            size[v] for v in live & (problem.backward_results - {*step.graph.gradients})
        ),
        "other microbatches": step.peak_bytes(outcome) - outcome.peak_bytes,
    }
    held["working tensors"] = step.peak_bytes(outcome) - sum(held.values())
    paths = (step.graph.path(step.with_packs.ops[op]) for op in steps[at : at + 8])
    module = next(filter(None, paths), "the model")
    return f"the {'forward' if in_forward else 'backward'} of {module}", tuple(held.items())
