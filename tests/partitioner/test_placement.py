"""Fused ops move to the runs where they cost least, and GPU kernels overwrite what they may."""

import dataclasses
import itertools
import random

import pytest

from benchmarks.graphs import random_graph
from recut.ir.allocator import allocated_bytes
from recut.ir.graph import Graph, Kernel, Op, Owner, Value, Work
from recut.ir.hardware import FALLBACK
from recut.options import Options
from recut.partitioner.check import PlanError, check, measure
from recut.partitioner.placement import gather_fused
from recut.partitioner.planner import make_plan
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import simulate

MIB = 1 << 20


def parse(*lines, sizes=None):
    """A graph from lines such as "y = mul a b". Products are extern, other ops pointwise, and values take 2 MiB."""
    names, ops = {}, []
    for line in lines:
        result, _, target, *reads = line.split()
        inputs = tuple(names.setdefault(name, len(names)) for name in reads)
        kind = {"work": Work.MATMUL} if target == "mm" else {"kernel": Kernel.FUSED, "aligned_inputs": inputs}
        ops.append(Op(result, f"aten::{target}", inputs, (names.setdefault(result, len(names)),), **kind))
    made = {op.name for op in ops}
    values = (
        Value(it, (sizes or {}).get(it, 2) * MIB, owner=Owner.STEP if it in made else Owner.INPUT) for it in names
    )
    return Graph(tuple(values), tuple(ops), ops[-1].outputs, (), splits_runs=True)


def placed(graph, zone=None, may_hoist=True, may_hold_more=False):
    ops, costs = range(len(graph.ops)), costs_of(graph, {}, FALLBACK)
    order = gather_fused(costs, ops, zone or dict.fromkeys(ops), graph.outputs, may_hoist, may_hold_more)
    return [graph.ops[index].name for index in order]


SWIGLU = parse("gate = mm x", "e = exp gate", "act = div gate e", "up = mm x", "h = mul act up", "y = mm h")


def test_an_activation_joins_its_reader():
    assert placed(SWIGLU) == ["gate", "up", "e", "act", "h", "y"]


def test_nothing_leaves_its_zone():
    assert placed(SWIGLU, zone={at: at > 2 for at in range(6)}) == [op.name for op in SWIGLU.ops]


def test_a_copy_joins_its_producer_if_that_cannot_move():
    graph = parse("a = mm x", "b = sin a", "c = mm b", "d = clone b", "y = mm c d")
    assert placed(graph, may_hold_more=True) == ["a", "b", "d", "c", "y"]
    assert placed(graph, may_hoist=False, may_hold_more=True) == ["a", "b", "c", "d", "y"]


def test_a_sum_waits_for_its_reader_only_if_more_may_be_held():
    graph = parse("a = mm x", "b = mm x", "s = add a b", "c = mm x", "y = add s c")
    assert placed(graph) == ["a", "b", "s", "c", "y"]
    assert placed(graph, may_hold_more=True) == ["a", "b", "c", "s", "y"]


@pytest.mark.parametrize("seed", range(30))
def test_any_order_is_valid_and_keeps_the_extern_kernels_order(seed):
    graph = random_graph(seed, 40)
    order = placed(graph, may_hold_more=bool(seed % 2))
    at = {op.name: order.index(op.name) for op in graph.ops}
    written = {value: at[op.name] for op in graph.ops for value in op.outputs}
    assert all(written.get(value, -1) < at[op.name] for op in graph.ops for value in op.inputs)
    externs = [at[op.name] for op in graph.ops if op.kernel is Kernel.EXTERN]
    assert externs == sorted(externs)


def peak(graph, **keywords):
    return simulate(costs_of(graph, {}, FALLBACK), range(len(graph.ops)), graph.outputs, **keywords).peak_bytes / MIB


def test_parts_of_a_run_that_share_nothing_free_in_between():
    graph = parse("a = mm x", "b = mm x", "c = sin a", "d = sin b", "y = mm c d", sizes={"y": 0})
    assert (peak(graph), peak(dataclasses.replace(graph, splits_runs=False))) == (6, 8)


@pytest.mark.parametrize(
    ("lines", "intact", "expected"),
    [
        (["b = exp a", "c = neg b"], (), 2),
        (["b = exp a", "c = neg b"], (1,), 4),  # a save that must stay whole
        (["b = exp a", "c = mul a b"], (), 2),
        (["b = exp a", "d = neg a", "c = mm b d"], (), 6),  # two results
    ],
)
def test_a_result_overwrites_an_input_that_it_alone_reads(lines, intact, expected):
    assert peak(parse("a = mm x", *lines, "y = mm c", sizes={"y": 0}), intact=intact) == expected


def on_a_gpu(graph, seed):
    draw = random.Random(seed)
    ops = tuple(
        dataclasses.replace(op, target="aten::op", aligned_inputs=op.inputs)
        if op.kernel is Kernel.FUSED and len(op.outputs) == 1
        else dataclasses.replace(op, target="aten::op", scratch_bytes=draw.choice([0, 0, 700]))
        for op in graph.ops
    )
    values = tuple(dataclasses.replace(value, bytes=1000 * draw.choice([1, 1, 3])) for value in graph.values)
    return dataclasses.replace(
        graph, values=values, ops=ops, caching_allocator=True, splits_runs=True, donates_saves=True
    )


def test_the_checker_agrees_on_gpu_graphs_and_refuses_an_overwrite_of_a_live_value():
    graphs = [on_a_gpu(random_graph(seed, 30), seed) for seed in range(20)]
    plans = [(graph, make_plan(graph, Options(budget=budget))) for graph in graphs for budget in (None, "min")]
    assert all(measure(graph, plan) == plan.peak_bytes > plan.overhead_bytes >= 0 for graph, plan in plans)
    graph, plan = next(pair for pair in plans if pair[1].schedule.overwrites)
    (position, _), *_ = plan.schedule.overwrites
    wrong = dataclasses.replace(plan.schedule, overwrites=((position, graph.outputs[0]),))
    with pytest.raises(PlanError, match="overwrites"):
        check(graph, dataclasses.replace(plan, schedule=wrong))


def test_a_larger_request_never_takes_fewer_bytes():
    requests = range(0, 25 * MIB, 4099)
    taken = [allocated_bytes(request) for request in requests]
    assert all(request <= block <= request + MIB + 512 for request, block in zip(requests, taken, strict=True))
    assert all(earlier <= later + 512 for earlier, later in itertools.pairwise(taken))
