import dataclasses
import itertools
import pickle
import subprocess
import sys

import pytest

from benchmarks.graphs import UNIT, Builder, random_graph, residual_stack
from benchmarks.optimality import compare, unfused
from recut import BudgetError
from recut.ir.graph import Work
from recut.ir.plan import Agreement
from recut.options import parse_options
from recut.partitioner.planner import make_plan
from tests.support import ROOT


def plan(graph, transport=None, **options):
    return make_plan(graph, parse_options(options), agreed=Agreement(replayed=transport))


def sweep(graph, points=5, **options):
    floor, ceiling = plan(graph, budget="min", **options).peak_bytes, plan(graph, **options).peak_bytes
    budgets = [floor + (ceiling - floor) * index // (points - 1) for index in range(points)]
    return [(budget, plan(graph, budget=budget, **options)) for budget in budgets]


def test_the_peak_of_a_chain_by_arithmetic():
    builder = Builder()
    builder.op([builder.op([builder.op([0], 2 * UNIT)], 3 * UNIT)], UNIT)
    # The last matmul's backward holds both saves, the gradient that it reads and the one that it writes.
    assert plan(builder.finish()).peak_bytes == (2 + 3 + 1 + 3) * UNIT + 8


GRAPHS = {
    "blocks": residual_stack(16),
    "no blocks": residual_stack(16, named=False),
    "long skips": residual_stack(16, skips=True),
    "random": random_graph(0, 120),
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_each_budget_is_met_and_a_looser_one_is_never_slower(graph):
    plans = sweep(graph)
    assert all(made.peak_bytes <= budget for budget, made in plans)
    assert all(tight.replay_ns >= loose.replay_ns for (_, tight), (_, loose) in itertools.pairwise(plans))
    assert plans[0][0] < 0.5 * plans[-1][0]
    assert plans[-1][1].replay_flops == 0


def test_the_floor_is_exact():
    graph = GRAPHS["blocks"]
    with pytest.raises(BudgetError, match=r"no plan fits in 1 MiB; the lowest peak is .* of blocks") as refusal:
        plan(graph, budget=UNIT)
    assert plan(graph, budget=refusal.value.minimum_bytes).peak_bytes == refusal.value.minimum_bytes
    with pytest.raises(BudgetError):
        plan(graph, budget=refusal.value.minimum_bytes - 1)
    assert pickle.loads(pickle.dumps(refusal.value)).minimum_bytes == refusal.value.minimum_bytes


def test_a_budget_beats_per_block_at_its_peak_and_goes_lower():
    graph = GRAPHS["blocks"]
    per_block = plan(graph, policy="per_block")
    assert plan(graph, budget=per_block.peak_bytes).replay_flops < per_block.replay_flops
    lowest = plan(graph, budget="min")
    assert lowest.peak_bytes < per_block.peak_bytes
    assert len({tensor.name for tensor in lowest.replayed}) < len(lowest.replayed)


def test_a_budget_adds_to_a_policy():
    graph = GRAPHS["blocks"]
    options = {"policy": "selected_blocks", "blocks": [15]}
    alone = plan(graph, **options)
    both = plan(graph, budget=alone.peak_bytes // 2, **options)
    assert {tensor.name for tensor in alone.replayed} < {tensor.name for tensor in both.replayed}


def test_transport_is_replayed_only_as_allowed():
    graph = residual_stack(8, transport=True)
    never = plan(graph, budget="min", replay_transport="never")
    assert never.replayed_transport == 0
    assert plan(graph, budget=never.peak_bytes).replayed_transport == 0
    assert plan(graph, budget=never.peak_bytes - 1).replayed_transport > 0
    assert plan(graph, budget=never.peak_bytes, replay_transport="if_cheaper").replay_ns <= never.replay_ns
    with pytest.raises(BudgetError, match='kept because replay_transport="never"'):
        plan(graph, budget=never.peak_bytes - 1, replay_transport="never")


def test_an_agreed_set_of_collectives_is_replayed_in_one_order_at_any_budget():
    graph = residual_stack(6, transport=True)
    collectives = [index for index, op in enumerate(graph.ops) if op.work is Work.TRANSPORT]
    for budget in (None, "min", 60 * UNIT):
        steps = plan(graph, frozenset({0, 3, 4}), budget=budget).schedule.steps
        assert [collectives.index(index) for index in steps if index in collectives] == [4, 3, 0]


def test_microbatches_in_flight_hold_their_saves():
    graph = GRAPHS["blocks"]
    one, three = plan(graph), plan(graph, in_flight=3)
    assert three.peak_bytes == one.peak_bytes + 2 * (one.saved_bytes + 4) + len(graph.gradients) * UNIT
    assert plan(graph, budget=one.peak_bytes, in_flight=3).saved_bytes < one.saved_bytes / 2


def test_an_op_of_unknown_cost_is_replayed_by_a_region_and_not_by_a_budget():
    graph = GRAPHS["blocks"]
    graph = dataclasses.replace(graph, ops=(dataclasses.replace(graph.ops[0], work=Work.UNKNOWN), *graph.ops[1:]))
    assert "v1" in {tensor.name for tensor in plan(graph, policy="per_block").replayed}
    assert "cost is unknown" in next(tensor.reason for tensor in plan(graph, budget="min").saved if tensor.name == "v1")


def test_planned_time_is_near_the_exact_optimum():
    rows = [row for seed in range(6) for row in compare(unfused(random_graph(seed, 8))) if row[0] is not None]
    assert len(rows) > 10
    assert all(ours >= best for ours, best in rows)
    assert sum(ours for ours, _ in rows) <= 1.03 * sum(best for _, best in rows)


def test_a_plan_is_the_same_in_every_process_and_needs_no_torch():
    program = (
        "import sys; from benchmarks.graphs import *; from recut.options import Options;"
        "from recut.partitioner.planner import make_plan;"
        "print(make_plan(residual_stack(12, transport=True), Options(budget=40 * UNIT)).schedule);"
        "assert 'torch' not in sys.modules"
    )
    printed = {
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env={"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    }
    assert len(printed) == 1


@pytest.mark.parametrize(("device", "units"), [("cpu", 5 + 5 + 4), ("cuda", 5 + 5)])
def test_gloo_holds_a_payload_through_the_next_kernel(device, units):
    builder = Builder()
    sent = builder.op([builder.op([0], 5 * UNIT)], 5 * UNIT, needs=(), work=Work.TRANSPORT, group="0")
    builder.op([sent], 4 * UNIT, needs=())
    graph = dataclasses.replace(builder.finish(), device=device)
    assert plan(graph).peak_bytes // UNIT == units
