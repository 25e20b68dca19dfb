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


@pytest.mark.parametrize(("length", "tiles"), [(8, 2), (2048, 32)])
def test_a_tile_takes_three_times_the_input_unless_that_is_tiny(length, tiles):
    model = set_up(Language())
    model(*batch(length)).backward()
    # Three tensors of 300 columns, for an input of 16: at least 19 tiles, and then a power of two.
    assert recut.plans(model)[-1].rewrites[0][2].endswith(f"in {tiles} tiles")
