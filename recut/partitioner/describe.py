"""Turns the search's outcome into a plan that a person can read."""

from __future__ import annotations

from recut.partitioner.graph import Op, Owner, Work
from recut.partitioner.liveness import simulate
from recut.partitioner.plan import Plan, Schedule, Tensor
from recut.partitioner.schedule import Outcome
from recut.partitioner.sizes import evaluate
from recut.partitioner.step import Step

_COUNTED = (Work.MATMUL, Work.GROUPED_MATMUL, Work.ATTENTION)
_NO_OP = Op("", "input", (), ())


def describe(step: Step, outcome: Outcome) -> Plan:
    """The plan for an outcome."""
    graph, costs = step.graph, step.costs
    replays = [index for index in outcome.steps if not graph.ops[index].backward]
    copies = [value for value in step.problem.copy_bytes if value in outcome.backward.live_in]
    saves = sorted([*outcome.choice.saved, *copies])
    plain = simulate(costs, [index for index in outcome.steps if graph.ops[index].backward], graph.gradients)
    budget = step.options.budget
    place, held = _at_peak(step, outcome)

    def tensor(value: int, reason: str) -> Tensor:
        op = graph.ops[costs.producer[value]] if costs.producer[value] >= 0 else _NO_OP
        size = step.problem.copy_bytes.get(value, costs.bytes[value])
        return Tensor(graph.values[value].name, op.target, size, graph.path(op), op.source, reason)

    cheaper = "replaying it is the cheapest way to fit" if budget else "it costs next to nothing to replay"
    return Plan(
        peak_bytes=step.peak_bytes(outcome),
        saved_bytes=outcome.saved_bytes,
        replay_ns=max(0, outcome.backward.time_ns - plain.time_ns),
        replay_flops=sum(evaluate(graph.ops[i].flops, step.symbols) for i in replays if graph.ops[i].work in _COUNTED),
        replayed_transport=sum(graph.ops[index].work is Work.TRANSPORT for index in replays),
        budget_bytes=budget if isinstance(budget, int) else None,
        regions=tuple((region.kind, region.path) for region in step.regions),
        sizes=tuple(step.symbols.items()),
        peak_place=place,
        saved=tuple(tensor(value, _why_saved(step, value)) for value in saves if graph.values[value].bytes),
        replayed=tuple(
            tensor(value, step.rules.dropped.get(value, cheaper)) for index in replays for value in costs.outputs[index]
        ),
        held_at_peak=held,
        in_flight=step.options.in_flight,
        schedule=Schedule(tuple(saves), tuple(outcome.steps)),
    )


def _why_saved(step: Step, value: int) -> str:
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
    if in_forward := outcome.forward.peak_bytes > outcome.backward.peak_bytes:
        steps, at = list(problem.forward), outcome.forward.peak_at
        results = outcome.choice.saved | problem.forward_results
    else:
        steps, at, results = outcome.steps, outcome.backward.peak_at, problem.backward_results
    live = simulate(step.costs, steps[at:], results).live_in
    replayed = set() if in_forward else {value for op in steps[:at] for value in step.costs.outputs[op]}
    saves = (live & outcome.choice.saved) - replayed - problem.forward_results
    held = {
        "saved tensors": outcome.copy_bytes + sum(size[value] for value in saves),
        "gradients": sum(size[value] for value in live.intersection(step.graph.gradients)),
        "outputs and their gradients": sum(
            size[v] for v in live & (problem.backward_results - {*step.graph.gradients})
        ),
        "other microbatches": step.peak_bytes(outcome) - outcome.peak_bytes,
    }
    held["working tensors"] = step.peak_bytes(outcome) - sum(held.values())
    module = next((path for op in steps[at : at + 8] if (path := step.graph.path(step.graph.ops[op]))), "the model")
    return f"the {'forward' if in_forward else 'backward'} of {module}", tuple(held.items())
