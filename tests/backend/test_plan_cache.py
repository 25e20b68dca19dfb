"""A warm start plans nothing, and no change of options or model reuses a plan."""

import copy
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import recut
import recut.backend.compile
from tests.distributed.ranks import in_processes
from tests.distributed.test_agreement import EndsInACollective
from tests.support import Residual, Stack, compiled, worst_error


def start(options, make=Residual, compiler="inductor"):
    """Compiles as a new process would. Returns the plan, and how often the planner ran."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = Stack(make, count=2)
    reference, x = copy.deepcopy(model), torch.randn(256, 16)
    with mock.patch.object(recut.backend.compile, "make_plan", wraps=recut.backend.compile.make_plan) as planner:
        compiled(model, options, compiler)(x).backward()
    reference(x).backward()
    assert worst_error(model, reference) < 1e-5
    return recut.plans(model)[-1], planner.call_count


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_warm_start_has_its_plan_without_planning(compiler):
    plan, _ = start({"budget": "min"}, compiler=compiler)
    assert start({"budget": "min"}, compiler=compiler) == (plan, 0)


def test_the_same_graph_with_other_marks_has_its_own_plan():
    options = {"policy": "attention"}
    plans = [start({**options, "structure": {"attention": glob}})[0] for glob in ("0.up", "1.up", "0.up")]
    assert [plan.regions[0][1] for plan in plans] == ["blocks.0", "blocks.1", "blocks.0"]


def one_warm_rank():
    plan, _ = start({"policy": "per_block"}, EndsInACollective, "eager")
    with torch._inductor.config.patch(force_disable_caches=dist.get_rank() == 1):
        again, planned = start({"policy": "per_block"}, EndsInACollective, "eager")
    return again == plan, planned


def test_pytorchs_cache_without_ours_still_gives_a_plan(tmp_path, monkeypatch):
    monkeypatch.setattr("recut.backend.plan_cache.inductor_cache_folder", lambda: tmp_path)
    plan, _ = start({"budget": "min"})
    shutil.rmtree(tmp_path / "recut")
    assert start({"budget": "min"}) == (plan, 1)


def test_one_warm_rank_and_one_cold():
    assert in_processes(one_warm_rank) == [(True, 0), (True, 1)]
