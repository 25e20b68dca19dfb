"""The planner, the checker, the dump and the ranks, on a graph that offers alternative ops for some spans."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from recut.distributed.agreement import agree, propose
from recut.dumps.dump import make_dump
from recut.dumps.load import DumpError, load, survey
from recut.dumps.write import save
from recut.ir.graph import Alternative, Work
from recut.ir.plan import Agreement
from recut.options import Options
from recut.partitioner.check import PlanError, check
from recut.partitioner.planner import make_plan
from tests.distributed.ranks import assert_passes
from tests.offline.support import answer
from tests.offline.support import recut as command
from tests.partitioner.alternatives import with_narrow_alternatives
from tests.support import compiled

GRAPH = with_narrow_alternatives()
PLAIN = dataclasses.replace(GRAPH, alternatives=())


def tight(graph):
    return Options(budget=make_plan(graph, Options()).peak_bytes * 4 // 5)


def test_a_budget_takes_alternatives_only_where_they_beat_replay():
    assert make_plan(GRAPH, Options()).schedule.alternatives == ()
    assert make_plan(GRAPH, Options(budget=1 << 40)).schedule.alternatives == ()
    plan = make_plan(GRAPH, tight(GRAPH))
    assert (plan.schedule.alternatives, plan.replay_flops) == ((0, 1, 2), 3 * 10**6)  # their own, and no replay
    assert make_plan(PLAIN, tight(GRAPH)).replay_flops > plan.replay_flops
    assert make_plan(with_narrow_alternatives(flops=10**11), tight(GRAPH)).schedule.alternatives == ()


def test_of_two_rewrites_of_one_span_the_faster_is_taken():
    slower = with_narrow_alternatives(flops=2 * 10**7, rewrite="slower").alternatives
    both = dataclasses.replace(GRAPH, alternatives=slower + GRAPH.alternatives)
    assert make_plan(both, tight(GRAPH)).schedule.alternatives == (3, 4, 5)


def test_the_checker_refuses_overlaps_and_an_alternative_that_loses_a_value():
    plan = make_plan(GRAPH, tight(GRAPH))
    with pytest.raises(PlanError, match="two alternatives for the same op"):
        check(GRAPH, dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, alternatives=(0, 0))))
    (at, (first, second)), *rest = GRAPH.alternatives[0].replacements
    idle = (at, (first, dataclasses.replace(second, outputs=())))
    broken = dataclasses.replace(GRAPH.alternatives[0], replacements=(idle, *rest))
    with pytest.raises(PlanError, match="before any op has written it"):
        check(dataclasses.replace(GRAPH, alternatives=(broken, *GRAPH.alternatives[1:])), plan)


def test_a_dump_holds_the_alternatives_and_every_command_reads_it(tmp_path):
    dump = make_dump(GRAPH, tight(GRAPH))
    path = save(dump, tmp_path)
    assert load(path) == dump
    assert answer("inspect", path, "small1")["tensors"][0]["decision"] == "saved"
    assert answer("plan", path, "--compare")["peak_bytes"] == dump.plan.peak_bytes
    command("report", path, "-o", tmp_path / "plan.html")
    command("diff", path, save(make_dump(GRAPH, Options()), tmp_path), status=1)


@pytest.mark.parametrize(
    "alternative",
    [
        Alternative("outside", ((len(GRAPH.ops), ()),)),
        Alternative("loses a value", ((0, ()),)),
        Alternative("other pass", ((0, GRAPH.ops[-1:]),)),
        Alternative("no such value", ((0, (GRAPH.ops[0].renumbered({0: 10**6}),)),)),
        Alternative("bad size", ((0, (dataclasses.replace(GRAPH.ops[0], flops="unknown"),)),)),
    ],
    ids=lambda it: it.rewrite,
)
def test_a_dump_with_an_unsound_alternative_is_refused(tmp_path, alternative):
    dump = dataclasses.replace(
        make_dump(PLAIN, Options()), graph=dataclasses.replace(GRAPH, alternatives=(alternative,))
    )
    with pytest.raises(DumpError, match="not a valid dump"):
        load(save(dump, tmp_path))


def test_a_dump_keeps_the_arguments_that_are_no_tensors(tmp_path):
    def step(x):
        return torch.add(x, x.masked_fill(x < 0, -torch.inf).exp(), alpha=0.5).double().sum((0, 1))

    compiled(step, {"dump": tmp_path})(torch.randn(4, 4, requires_grad=True))
    arguments = {op.target: dict(op.arguments) for op in load(survey(tmp_path)[0].path).graph.ops if not op.backward}
    assert arguments["aten::add"] == {"alpha": 0.5}
    assert arguments["aten::masked_fill"] == {"value": "-inf"}
    assert arguments["aten::_to_copy"] == {"dtype": "float64"}
    assert arguments["aten::sum"] == {"dim": (0, 1)}


def collectives_after_agreeing(graph, options):
    plans = [make_plan(graph, options)]

    def replan(agreed):
        plans.append(make_plan(graph, options, agreed=agreed))
        return propose(graph, plans[-1].schedule)

    agree([dist.group.WORLD.group_name], propose(graph, plans[0].schedule), replan)
    ops = graph.with_alternatives(plans[-1].schedule.alternatives).ops
    order = [*(op for op in ops if not op.backward), *(ops[index] for index in plans[-1].schedule.steps)]
    return plans, [op.name for op in order if op.work is Work.TRANSPORT]


def ranks_take_the_same_alternatives(transport):
    graph = with_narrow_alternatives(transport=transport)
    plans, collectives = collectives_after_agreeing(graph, tight(graph) if dist.get_rank() else Options(budget=1 << 40))
    dist.all_gather_object(
        ranks := [None, None], (plans[0].schedule.alternatives, plans[-1].schedule.alternatives, collectives)
    )
    (first_own, first_final, first_order), (second_own, second_final, second_order) = ranks
    assert (first_own, second_own, second_final, first_order) == ((), (0, 1, 2), (0, 1, 2), second_order)
    assert first_final == (second_final if transport else ())  # a choice that changes no collective is each rank's own


def ranks_with_different_offers_take_none():
    graph = with_narrow_alternatives(transport=True)
    own = graph if dist.get_rank() else dataclasses.replace(graph, alternatives=())
    plans, collectives = collectives_after_agreeing(own, Options(budget="min"))
    dist.all_gather_object(ranks := [None, None], collectives)
    assert bool(plans[0].schedule.alternatives) == bool(dist.get_rank())
    assert not plans[-1].schedule.alternatives and ranks[0] == ranks[1]
    plans, _ = collectives_after_agreeing(GRAPH if dist.get_rank() else PLAIN, Options())
    assert len(plans) == 1  # offers that change no collective may differ


CASES = [
    ("ranks_take_the_same_alternatives", True),
    ("ranks_take_the_same_alternatives", False),
    ("ranks_with_different_offers_take_none",),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


def test_an_agreement_binds_only_the_alternatives_that_change_a_collective():
    assert make_plan(GRAPH, tight(GRAPH), agreed=Agreement(alternatives=())).schedule.alternatives == (0, 1, 2)
    graph = with_narrow_alternatives(transport=True)
    assert make_plan(graph, tight(graph), agreed=Agreement(alternatives=(1,))).schedule.alternatives == (1,)
