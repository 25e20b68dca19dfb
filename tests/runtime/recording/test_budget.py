"""A budget that wrappers hold. test_ranks.py measures the peaks; these are its decisions."""

import pytest
import torch
from torch import nn

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import held_bytes
from tests.support import Residual, Stack, compiled


def test_larger_inputs_are_learned_again_and_smaller_ones_are_not():
    model, kept = recut.apply(Stack(Residual), budget="1GiB"), []
    for rows in (256, 256, 128, 512, 512):
        x = batch(rows)
        held, loss = held_bytes(lambda x=x: model(x))
        loss.backward()
        kept.append(held > 10 * x.nbytes)
    assert kept == [False, True, True, False, True]
    assert len(recut.plans(model)) == 2


def test_growth_that_the_inputs_do_not_show_is_reported():
    class Repeats(Stack):
        def forward(self, x, times):
            return super().forward(x.repeat(times, 1))

    model = recut.apply(Repeats(Residual), budget="1GiB")
    model(batch(), 1).backward()
    with pytest.warns(recut.BudgetWarning, match=r"blocks\.0 was given more"):
        model(batch(), 2).backward()
    model(batch(), 2).backward()
    assert recut.plans(model)[-1].saved_bytes > 2 * 15 * batch().nbytes


def test_the_plan_counts_the_replayed_work():
    model = recut.apply(Stack(Residual), budget="min")
    model(batch()).backward()
    assert recut.plans(model)[-1].replay_flops == 3 * 2 * (2 * 256 * 16 * 64)


def test_a_model_with_no_blocks_is_still_held_to_its_budget():
    with pytest.raises(recut.BudgetError, match="lowest peak"):
        recut.apply(nn.Linear(16, 16), budget=1000)(batch())


def test_in_one_graph_the_planner_holds_the_budget():
    model = recut.apply(Stack(Residual), budget="min")
    step = compiled(model, fullgraph=False)
    for _ in range(2):
        step(batch()).backward()
    (plan,) = recut.plans(model)
    assert not plan.regions
    assert any("mm" in tensor.op for tensor in plan.replayed)


def test_another_backend_in_one_graph_cannot_hold_a_budget():
    model = recut.apply(Stack(Residual), budget="min")
    with pytest.raises(Exception, match="Compile without fullgraph"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(batch())
