"""Turns the search's result into what a person reads: a plan, or the error for a budget that none fits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from recut.errors import BudgetError, show_bytes, show_peak
from recut.ir.graph import PRODUCTS, Graph, Op, Owner, Work
from recut.ir.plan import Plan, PlannedTensor, Schedule
from recut.ir.sizes import evaluate
from recut.options import Compiler, Options
from recut.partitioner.check import measure, without_overheads
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.schedule import Candidate
from recut.partitioner.simulate import simulate
from recut.partitioner.stand_ins import with_stores

_NO_OP = Op("", "input", (), ())


def describe(prepared: PreparedGraph, candidate: Candidate, rewrite_ns: int = 0, rewrite_flops: int = 0) -> Plan:
    """The plan for a candidate, given what the rewrites in its graph add."""
    plan = _describe(prepared, candidate)
    plan = dataclasses.replace(
        plan,
        replay_ns=max(0, plan.replay_ns + rewrite_ns),
        replay_flops=max(0, plan.replay_flops + rewrite_flops),
        rewrites=prepared.graph.applied,
    )
    if (bare := without_overheads(prepared.graph)) == prepared.graph:
        return plan
    return dataclasses.replace(plan, overhead_bytes=plan.peak_bytes - measure(bare, plan))


def _describe(prepared: PreparedGraph, candidate: Candidate) -> Plan:
    graph, costs = prepared.graph, prepared.costs
    steps, loads = _without_loads(prepared, candidate.steps)
    replays = [index for index in steps if not graph.ops[index].backward]
    stored = prepared.problem.stored_values(sorted(candidate.choice.stored))
    copies = [value for value in prepared.problem.copy_bytes if value in candidate.backward.live_in]
    saves = sorted([*candidate.choice.saved, *copies])
    plain = simulate(costs, [index for index in steps if graph.ops[index].backward], graph.gradients)
    storing_ns = sum(costs.time_ns[it.store] + costs.move_ns(costs.bytes[value]) for value, it in stored.items())
    methods = tuple((value, it.method.name) for value, it in stored.items())
    budget, is_fused = prepared.options.budget, prepared.options.compiler is Compiler.INDUCTOR
    place, held = _at_peak(prepared, candidate)
    choice, blocks = candidate.choice, graph.blocks or ()
    wrapped = tuple(at for at, it in enumerate(prepared.problem.wrappers or ()) if it.marker in choice.wrapped)
    kind = "chunk" if choice.chained else "wrapper"

    def tensor(value: int, reason: str) -> PlannedTensor:
        op = graph.ops[costs.producer[value]] if costs.producer[value] >= 0 else _NO_OP
        size = prepared.problem.copy_bytes.get(value, costs.bytes[value])
        return PlannedTensor(graph.values[value].name, op.target, size, graph.path(op), op.source, reason)

    def saved(value: int) -> PlannedTensor:
        whole = tensor(value, _why_saved(prepared, value))
        if value not in stored:
            return whole
        method, size = stored[value].method, costs.bytes[stored[value].stand_in]
        reason = f"{whole.reason}; {method.description}"
        return dataclasses.replace(whole, bytes=size, reason=reason, packed=method.is_lossy, save_method=method.name)

    cheaper = "replaying it is the cheapest way to fit" if budget else "it costs next to nothing to replay"
    return Plan(
        peak_bytes=prepared.peak_bytes(candidate),
        saved_bytes=candidate.saved_bytes,
        replay_ns=max(0, candidate.backward.time_ns - plain.time_ns) + storing_ns,
        replay_flops=sum(
            evaluate(graph.ops[i].flops, prepared.symbols) for i in replays if graph.ops[i].work in PRODUCTS
        ),
        replayed_transport=sum(graph.ops[index].work is Work.TRANSPORT for index in replays),
        budget_bytes=budget if isinstance(budget, int) else None,
        regions=(
            *((region.kind, region.path) for region in prepared.regions),
            *((kind, blocks[at].path) for at in wrapped),
        ),
        sizes=tuple(prepared.symbols.items()),
        peak_place=place,
        saved=tuple(saved(value) for value in saves if graph.values[value].bytes),
        replayed=tuple(
            tensor(value, prepared.rules.dropped.get(value, cheaper))
            for index in replays
            for value in costs.outputs[index]
            if graph.blocks is None or graph.values[value].bytes
        ),
        held_at_peak=held,
        in_flight=prepared.options.in_flight,
        schedule=Schedule(
            tuple(saves), steps, methods, loads, is_fused, candidate.backward.overwrites, (), wrapped, choice.chained
        ),
    )


def _without_loads(prepared: PreparedGraph, steps: list[int]) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """The graph's own ops, and the position among them and the value of each load."""
    own: list[int] = []
    loads = []
    for index in steps:
        if index < len(prepared.graph.ops):
            own.append(index)
        else:
            loads.append((len(own), prepared.costs.outputs[index][0]))
    return tuple(own), tuple(loads)


def _why_saved(prepared: PreparedGraph, value: int) -> str:
    is_suited = any(it.is_lossy and it.suits(prepared.graph.values[value]) for it in prepared.options.save_methods)
    exact = is_suited and prepared.exact.get(value)
    return _why_not_replayed(prepared, value) + (f"; exact, as {exact}" if exact else "")


def _why_not_replayed(prepared: PreparedGraph, value: int) -> str:
    if prepared.graph.values[value].owner is Owner.STATE:
        return "a copy of state that may be written before backward"
    if value in prepared.rules.kept:
        return prepared.rules.kept[value]
    if value in prepared.payloads:
        return "transport output, which only a collective could bring back"
    return prepared.rules.boundary.get(value, "saving it is cheaper than replaying it")


def _at_peak(prepared: PreparedGraph, candidate: Candidate) -> tuple[str, tuple[tuple[str, int], ...]]:
    """Where the peak falls, and its bytes by what holds them."""
    problem, size = prepared.problem, prepared.costs.bytes
    stored = problem.stored_values(candidate.choice.stored)
    saved = candidate.choice.saved.difference(stored) | candidate.choice.stored
    if in_forward := candidate.forward.peak_bytes > candidate.backward.peak_bytes:
        steps, at = with_stores(problem.forward, stored.values()), candidate.forward.peak_at
        results = saved | problem.forward_results
    else:
        steps, at, results = candidate.steps, candidate.backward.peak_at, problem.backward_results
    live = simulate(prepared.costs, steps[at:], results).live_in
    replayed = set() if in_forward else {value for op in steps[:at] for value in prepared.costs.outputs[op]}
    saves = (live & saved) - replayed - problem.forward_results
    held = {
        "saved tensors": candidate.copy_bytes + sum(size[value] for value in saves),
        "gradients": sum(size[value] for value in live.intersection(prepared.graph.gradients)),
        "outputs and their gradients": sum(
            size[v] for v in live & (problem.backward_results - {*prepared.graph.gradients})
        ),
        "other microbatches": prepared.peak_bytes(candidate) - candidate.peak_bytes,
    }
    held["working tensors"] = prepared.peak_bytes(candidate) - sum(held.values())
    paths = (prepared.graph.path(prepared.with_stand_ins.ops[op]) for op in steps[at : at + 8])
    module = next(filter(None, paths), "the model")
    return f"the {'forward' if in_forward else 'backward'} of {module}", tuple(held.items())


def budget_error(lowest: Plan, budget: int, notes: Sequence[str] = (), remedies: Sequence[str] = ()) -> BudgetError:
    """The error for a budget that even the plan with the lowest peak exceeds. `notes` are whole sentences."""
    holders = ", ".join(f"{show_bytes(size)} of {what}" for what, size in lowest.held_at_peak if size)
    lines = [
        f"no plan fits in {show_bytes(budget)}; the lowest peak is {show_peak(lowest.peak_bytes)} "
        f"({lowest.peak_bytes} bytes), in {lowest.peak_place}.",
        " ".join([f"It holds {holders}.", *notes] if holders else notes),
        ", or ".join(["Raise the budget", "use a smaller microbatch", *remedies]) + ".",
    ]
    return BudgetError("\n".join(filter(None, lines)), lowest.peak_bytes)


def advice_on_outputs(graph: Graph, options: Options, lowest: Plan) -> tuple[list[str], list[str]]:
    """A note and a remedy for `budget_error`, if outputs that a step may never read matter to its peak."""
    outputs = [graph.values[value] for value in set(graph.outputs)]
    has_loss = any(value.is_float and not value.shape for value in outputs)
    count = sum(evaluate(value.bytes, dict(lowest.sizes)) for value in outputs if value.owner is Owner.STEP)
    if not has_loss or options.outputs is not None or 20 * count < lowest.peak_bytes:
        return [], []
    note = f"The model returns {show_bytes(count)} beside its loss."
    return [note], ['name what a training step reads, as in outputs=["loss"]']
