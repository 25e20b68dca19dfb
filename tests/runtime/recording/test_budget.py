"""A budget that wrappers hold. test_ranks.py measures the peaks; these are its decisions."""

import dataclasses
import itertools

import pytest
import torch
from torch import nn

import recut
from recut.options import parse_options
from recut.partitioner.block_planner import BlockLevel, BlockProfile, StepProfile, choose_levels
from tests.backend.test_faults import batch
from tests.runtime.paths import held_bytes
from tests.support import Residual, Stack, compiled

BLOCK = BlockProfile("", 100, 40, 0, 0, 0, 0, is_opaque=False, is_fixed=False, is_chained=False)


def levels(budget, block=BLOCK, **options):
    """Four blocks that each peak at 100 bytes, and save 40."""
    profile = StepProfile(tuple(dataclasses.replace(block, name=name) for name in "abcd"), (10,) * 5, 8, 5)
    chosen = choose_levels(profile, parse_options({"budget": budget, **options}), "abcd")
    return [int(chosen.get(name, BlockLevel.REPLAY)) for name in "abcd"]


def test_the_last_block_saves_for_nothing_and_each_earlier_one_for_its_bytes():
    assert [levels(budget) for budget in (100, 139, 140, 220)] == [[2, 2, 2, 0], [2, 2, 2, 0], [2, 2, 0, 0], [0] * 4]
    with pytest.raises(recut.BudgetError) as failure:
        levels(99)
    assert failure.value.minimum_bytes == 100


def test_other_microbatches_hold_their_saves_too():
    assert levels(100 + 2 * 8 + 5, in_flight=3) == [2] * 4
    assert levels(100 + 2 * (8 + 40) + 5, in_flight=3) == [2, 2, 2, 0]


def test_transport_is_replayed_only_if_needed():
    block = dataclasses.replace(BLOCK, transport_bytes=15, collectives=2)
    assert levels(160, block) == [1, 1, 1, 0]
    assert levels(160, block, replay_transport="if_cheaper") == [2, 2, 0, 0]
    assert levels(1000, dataclasses.replace(block, is_fixed=True)) == [2] * 4


def test_a_looser_budget_never_replays_more_of_any_block():
    block = dataclasses.replace(BLOCK, transport_bytes=15, collectives=2)
    ladder = [levels(budget, block, replay_transport="if_cheaper") for budget in range(100, 260, 5)]
    assert all(after <= before for pair in itertools.pairwise(ladder) for before, after in zip(*pair, strict=True))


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
