import dataclasses

import pytest

from benchmarks.graphs import random_graph, residual_stack
from recut.ir.graph import Pin
from recut.options import Options
from recut.partitioner.check import PlanError, check
from recut.partitioner.planner import make_plan

GRAPH = residual_stack(4)
PLAN = make_plan(GRAPH, Options(budget="min"))


def rescheduled(**changes):
    return dataclasses.replace(PLAN, schedule=dataclasses.replace(PLAN.schedule, **changes))


def test_a_missing_save():
    with pytest.raises(PlanError, match="neither saves nor replays"):
        check(GRAPH, rescheduled(saves=()))


@pytest.mark.parametrize("steps", [PLAN.schedule.steps[:-1], PLAN.schedule.steps + PLAN.schedule.steps[-1:]])
def test_a_backward_op_lost_or_repeated(steps):
    with pytest.raises(PlanError, match="exactly once"):
        check(GRAPH, rescheduled(steps=steps))


@pytest.mark.parametrize("pin", Pin)
def test_a_pinned_op_replayed(pin):
    pinned = dataclasses.replace(GRAPH, ops=(dataclasses.replace(GRAPH.ops[0], pin=pin), *GRAPH.ops[1:]))
    with pytest.raises(PlanError, match=pin.reason):
        check(pinned, PLAN)


def test_a_wrong_peak():
    with pytest.raises(PlanError, match="states a peak"):
        check(GRAPH, dataclasses.replace(PLAN, peak_bytes=PLAN.peak_bytes - 1))


@pytest.mark.parametrize("seed", range(8))
def test_the_lowest_plan_of_a_random_graph_replays_nothing_pinned(seed):
    graph = random_graph(seed, 30 + 15 * seed)
    plan = make_plan(graph, Options(budget="min", in_flight=1 + seed % 3))
    replays = [graph.ops[index] for index in plan.schedule.steps if not graph.ops[index].backward]
    assert replays
    assert not any(op.pin for op in replays)
