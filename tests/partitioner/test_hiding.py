"""Overlap and offload in the planner, on hand-built graphs. Expected times come from arithmetic."""

import dataclasses
import json

import pytest

from benchmarks.graphs import UNIT, Builder, residual_stack
from recut.dumps.dump import make_dump
from recut.dumps.load import DumpError, load
from recut.dumps.write import save
from recut.errors import BudgetError
from recut.ir.graph import Work
from recut.ir.hardware import PROFILES, encode_hardware, load_hardware
from recut.ir.plan import Schedule
from recut.offline.timeline import timeline_of
from recut.options import Options
from recut.partitioner.check import PlanError, check
from recut.partitioner.overlap import overlap_replays
from recut.partitioner.planner import make_plan
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.timed import TimedSchedule

H100 = PROFILES["h100"]


def on_gpu(blocks=8, transport=False):
    return with_collectives(residual_stack(blocks, transport=transport))


def with_collectives(graph):
    sending = {f"{op.name}{suffix}" for op in graph.ops if op.work is Work.TRANSPORT for suffix in ("", "_grad")}
    collective = {"target": "_c10d_functional::all_to_all_single", "work": Work.TRANSPORT, "group": "0"}
    ops = (dataclasses.replace(op, **collective) if op.name in sending else op for op in graph.ops)
    values = (dataclasses.replace(it, is_dense=True, shape=(it.bytes,)) for it in graph.values)
    return dataclasses.replace(graph, ops=tuple(ops), values=tuple(values), device="cuda")


def plan_at(graph, share, **options):
    budget = int(share * make_plan(graph, Options(hardware=H100)).peak_bytes)
    return make_plan(graph, Options(**{"budget": budget, "hardware": H100, **options}))


def collectives(graph, plan):
    return [op for op in plan.schedule.steps if graph.ops[op].work is Work.TRANSPORT]


def test_replays_run_under_collectives_within_the_budget_and_in_the_same_order():
    graph = on_gpu(transport=True)
    plan, serial = (plan_at(graph, 0.6, hardware=dataclasses.replace(H100, overlap_share=it)) for it in (0.9, 0.0))
    assert plan.peak_bytes <= plan.budget_bytes and collectives(graph, plan) == collectives(graph, serial)
    assert plan.hidden_ns > 0 == serial.hidden_ns and plan.replay_ns < serial.replay_ns


def exchanges_before_a_replay(*sizes):
    """Backward runs exchanges of these sizes, in turn, and only then needs a product that a checkpoint dropped."""
    builder = Builder()
    product = builder.op([0], checkpoint=0, flops=10**11)
    rows = builder.op([product], sizes[-1], checkpoint=0)
    for size in [*sizes[-2::-1], UNIT]:
        rows = builder.op([rows], size, needs=(), work=Work.TRANSPORT, group="0")
    graph = builder.finish()
    return with_collectives(dataclasses.replace(graph, gradients=()))


@pytest.mark.parametrize(("sizes", "chosen"), [((64, 1), 0), ((1, 64), 1), ((64, 1, 1), 0), ((1, 1, 64), 2)])
def test_a_replay_passes_short_exchanges_to_run_under_the_long_one(sizes, chosen):
    graph = exchanges_before_a_replay(*(size * UNIT for size in sizes))
    prepared = PreparedGraph(graph, Options(hardware=H100))
    timed = overlap_replays(TimedSchedule(prepared, make_plan(graph, prepared.options).schedule), 1 << 40)
    steps = timed.schedule.steps
    assert steps[steps.index(0) - 1] == collectives(graph, timed)[chosen] and len(timed.schedule.waits) == 1


def test_no_replay_writes_a_value_again_while_it_is_being_sent():
    builder = Builder()
    sent = builder.op([0], needs=())
    builder.op([builder.op([sent], needs=(), work=Work.TRANSPORT, group="0"), builder.op([sent], needs=[-1])])
    graph = with_collectives(builder.finish())
    backward = [at for at, op in enumerate(graph.ops) if op.backward]
    timed = TimedSchedule(PreparedGraph(graph, Options(hardware=H100)), Schedule((), (0, 1, 0, 2, *backward)))
    schedule = overlap_replays(timed, 1 << 40).schedule
    assert schedule.steps[:4] == (0, 1, 0, 2) and all(position > 4 for position, _ in schedule.waits)


def test_a_policy_is_left_as_it_is():
    assert not make_plan(on_gpu(transport=True), Options(hardware=H100)).schedule.waits


def test_the_checker_refuses_a_read_before_the_wait():
    graph = on_gpu(transport=True)
    plan = plan_at(graph, 0.6)
    late = tuple((min(position + 4, len(plan.schedule.steps) - 1), value) for position, value in plan.schedule.waits)
    with pytest.raises(PlanError, match="before the plan waits"):
        check(graph, dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, waits=late)))


def with_link(rate, **options):
    return plan_at(
        on_gpu(), 0.6, hardware=dataclasses.replace(H100, host_bytes_per_s=rate, matmul_fp32_flops=1e11), **options
    )


def test_offload_is_taken_as_far_as_the_link_and_the_host_allow():
    plain, fast, slow = with_link(1e15), with_link(1e15, offload=1 << 40), with_link(1e3, offload=1 << 40)
    assert fast.replay_flops < plain.replay_flops / 2 and fast.peak_bytes <= fast.budget_bytes
    assert (slow.host_bytes, slow.replay_flops) == (0, plain.replay_flops)
    for in_flight in (1, 2):
        little = with_link(1e15, offload=16 * UNIT, in_flight=in_flight)
        assert 0 < little.host_bytes <= 16 * UNIT


def test_offload_lowers_the_floor_and_its_stalls_are_priced():
    graph, slow = on_gpu(24), dataclasses.replace(H100, host_bytes_per_s=1e6)
    floor = make_plan(graph, Options(budget="min", hardware=slow)).peak_bytes
    with pytest.raises(BudgetError):
        make_plan(graph, Options(budget=floor - 1, hardware=slow))
    plan = make_plan(graph, Options(budget=floor - 1, hardware=slow, offload=1 << 40))
    assert plan.replay_ns == pytest.approx(2 * plan.host_bytes * 1e9 / 1e6, rel=0.1)


def test_offloading_a_collectives_result_does_not_hide_the_collective():
    graph, links = on_gpu(transport=True), dataclasses.replace(H100, host_bytes_per_s=1e15, link_bytes_per_s=1e9)
    plain, offloading = (make_dump(graph, Options(hardware=links, offload=it)) for it in (None, 1 << 40))
    payloads = {value for op in graph.ops if op.work is Work.TRANSPORT for value in op.outputs}
    assert payloads.intersection(value for value, _, _ in offloading.plan.schedule.offloads)
    assert timeline_of(offloading).step_ns >= timeline_of(plain).step_ns and offloading.plan.hidden_ns == 0


@pytest.mark.parametrize("link", [1e8, 1e10, 1e12])
def test_allowing_offload_never_gives_a_slower_step(link):
    graph = on_gpu(transport=True)
    links = dataclasses.replace(H100, host_bytes_per_s=1e15, link_bytes_per_s=link, matmul_fp32_flops=1e12)
    options = Options(budget=make_plan(graph, Options()).peak_bytes * 3 // 5, hardware=links)
    plain, allowed = (make_dump(graph, dataclasses.replace(options, offload=it)) for it in (None, 1 << 40))
    assert timeline_of(allowed).step_ns <= timeline_of(plain).step_ns


def test_on_a_cpu_it_does_nothing_and_the_plan_says_so():
    graph = dataclasses.replace(on_gpu(), device="cpu")
    plan = plan_at(graph, 0.6, offload=1 << 40)
    assert plan.schedule == plan_at(graph, 0.6).schedule and "offload does nothing on a CPU" in str(plan)


def test_a_dump_holds_the_waits_and_a_damaged_one_is_refused(tmp_path):
    graph = on_gpu(transport=True)
    budget = make_plan(graph, Options(hardware=H100)).peak_bytes // 2
    dump = make_dump(
        graph,
        Options(
            budget=budget,
            offload=1 << 40,
            hardware=dataclasses.replace(H100, host_bytes_per_s=1e15, matmul_fp32_flops=1e11),
        ),
    )
    path = save(dump, tmp_path)
    document = json.loads(path.read_text())
    assert load(path) == dump and dump.plan.schedule.offloads
    for key, damaged in (("waits", [[0, 10**6]]), ("waits", [[0, 0]]), ("offloads", [])):
        schedule = document["plan"]["schedule"] | {key: damaged}
        path.write_text(json.dumps(document | {"plan": document["plan"] | {"schedule": schedule}}))
        with pytest.raises(DumpError):
            load(path)


def test_a_profile_from_before_the_links_opens(tmp_path):
    document = json.loads(encode_hardware(H100))
    del document["overlap_share"], document["host_bytes_per_s"]
    (path := tmp_path / "old.json").write_text(json.dumps(document))
    assert load_hardware(path) == dataclasses.replace(H100, overlap_share=0.0, host_bytes_per_s=25e9)
