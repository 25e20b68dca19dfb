"""An uncompiled loss runs in tiles, with the plain gradients and within its budget."""

import copy
import warnings

import pytest
import torch

import recut
from tests.passes.rewrites.heads import LOSSES, Language, batch
from tests.runtime.deferred.support import assert_matches, set_up


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_right_and_the_usual_ones_are_tiled(name):
    loops = assert_matches(Language(LOSSES[name][0], "biased"))
    # Uncompiled, nothing shows what a Function computes, or that an index counts the rows.
    assert loops > 0 or LOSSES[name][1] is None or name in ("clipped gradient", "offset gradient", "indexed")


@pytest.mark.parametrize("name", ["plain", "preference"])
def test_second_derivatives_and_retained_graphs(name):
    def train(model):
        loss = model(*batch())
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        loss.backward(retain_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()

    assert assert_matches(Language(LOSSES[name][0], "tied"), train, policy="none", rewrites="tile_loss")


def test_under_autocast():
    def train(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch())
        loss.backward()

    assert assert_matches(Language(head="biased"), train, tolerance=0.01) == 1


def test_a_budget_with_room_for_the_logits_stops_tiling():
    model = Language(LOSSES["preference"][0])
    assert assert_matches(model, budget="1GiB") == 0 and recut.plans(model)[-1].rewrites == ()


@pytest.mark.parametrize("name", ["plain", "z-loss", "entropy", "preference", "ratio of sums"])
@pytest.mark.parametrize("head", ["biased", "frozen"])
def test_the_minimum_that_is_given_before_any_backward_holds(name, head):
    model = Language(LOSSES[name][0], head)
    with pytest.raises(recut.BudgetError) as refusal:
        set_up(copy.deepcopy(model), budget=1)(*batch())
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        assert assert_matches(model, budget=refusal.value.minimum_bytes) > 0
    assert recut.plans(model)[-1].peak_bytes > 0.8 * refusal.value.minimum_bytes


@pytest.mark.parametrize(("length", "tiles"), [(8, 2), (2048, 64)])
def test_a_first_tile_takes_as_much_as_the_input_unless_that_is_tiny(length, tiles):
    # Three tensors of 300 columns, for an input of 16: at least 57 tiles, and then a power of two.
    assert tiles_of_step(set_up(Language(), budget="min", rewrites="tile_loss"), batch(length)) == tiles


def test_later_tiles_take_the_room_that_the_plan_leaves():
    model, inputs = set_up(Language(), budget="16MiB", rewrites="tile_loss"), batch(2048)
    assert [tiles_of_step(model, inputs) for _ in range(2)] == [64, 32]  # of 256 rows, which are enough for a CPU
    assert recut.plans(model)[-1].rewrites[0][2].endswith("in 32 tiles")


def tiles_of_step(model, inputs):
    with torch.profiler.profile(record_shapes=True) as profile:
        model(*inputs).backward()
    return [event.concrete_inputs[2] for event in profile.events() if event.name == "recut::tiled"][-1]
