"""Logits that a model returns or stores have their values and their whole gradient, and hold no memory."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from recut.compat.modes import dispatch_mode_count
from tests.passes.rewrites.heads import LOSSES, Clip, Language, batch, cross_entropy, forms
from tests.runtime.deferred.support import assert_matches, returning_scaled, set_up
from tests.runtime.paths import held_bytes
from tests.support import worst_error


def test_returned_and_stored_logits_are_those_of_the_forward():
    def loss(logits, labels):
        kept.append(logits)
        return cross_entropy(logits, labels), logits

    kept, model = [], Language(loss)
    expected = model(*batch())[1]
    _, logits = set_up(model)(*batch())
    model.head.weight.data.zero_()
    assert isinstance(logits, torch.Tensor) and logits.grad_fn is not None
    assert torch.equal(logits, expected) and torch.equal(kept[-1], expected)


def test_a_caller_that_watches_the_returned_logits_gets_their_gradient():
    def train(model):
        loss, logits = model(*batch())
        logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        logits.retain_grad()
        loss.backward()
        kept.append(logits.grad)

    kept = []
    assert assert_matches(Language(lambda x, y: (cross_entropy(x, y), x)), train) == 1
    torch.testing.assert_close(kept[-1], kept[-2])


def returning_views(logits, labels):
    flat = logits.flatten(0, 1)
    return cross_entropy(logits, labels) + F.cross_entropy(flat, labels.flatten().clamp(min=0)), logits, flat


# Each gives a loss, and then tensors that it was computed from.
RETURNING = {
    "one loss": lambda x, y: (cross_entropy(x, y), x),
    "two in tiles": lambda x, y: (LOSSES["z-loss"][0](x, y), x),
    "one in tiles and one whole": lambda x, y: (cross_entropy(x, y) + 0.01 * x.std(), x),
    "one in a Function": lambda x, y: (cross_entropy(x, y) + Clip.apply(x).square().mean(), x),
    "for each token": lambda x, y: (LOSSES["preference"][0](x, y), x),
    "views": returning_views,
    "scaled": returning_scaled,
}


@pytest.mark.parametrize("name", RETURNING)
def test_returned_logits_get_their_whole_gradient_however_it_is_asked_for(name):
    def by_grad(loss, returned):
        return torch.autograd.grad(loss, returned)

    def by_inputs(loss, returned):
        loss.backward(inputs=returned)
        return [logits.grad for logits in returned]

    def by_hooks(loss, returned):
        for logits in returned:
            logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
            logits.retain_grad()
        (loss + returned[0].square().mean()).backward()
        return [logits.grad for logits in returned]

    reference = copy.deepcopy(model := Language(RETURNING[name]))
    set_up(model)
    for ask in (by_grad, by_inputs, by_hooks):
        got, expected = (ask(loss, returned) for loss, *returned in (model(*batch()), reference(*batch())))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-7)
    assert worst_error(model, reference) <= 1e-5 and forms(model, "tile_loss")


def test_a_write_to_returned_logits_reaches_their_views_and_the_gradient():
    def train(model):
        loss, logits, flat = model(*batch())
        flat[:9] *= 3
        (loss + logits.square().mean()).backward()

    assert assert_matches(Language(returning_views), train) == 2


def test_a_head_that_has_no_tiles_is_not_kept_alive_by_the_reason():
    def loss(logits, labels):
        scores = logits.softmax(1)
        made.append(weakref.ref(scores))
        return cross_entropy(scores, labels)

    made, model = [], set_up(Language(loss))
    gc.disable()
    try:
        model(*batch()).backward()
        assert [reference() for reference in made] == [None]
    finally:
        gc.enable()


KEPT = {
    "a loss": cross_entropy,
    "losses for each token": LOSSES["preference"][0],
    "a loss in a Function": lambda x, y: cross_entropy(Clip.apply(x), y),
    "a loss and the logits": RETURNING["scaled"],
}


@pytest.mark.parametrize("name", KEPT)
def test_kept_results_hold_nothing_after_backward(name):
    def step(model):
        result = model(*batch())
        (result[0] if isinstance(result, tuple) else result).backward()
        model.zero_grad()
        return result

    reference = copy.deepcopy(model := Language(KEPT[name]))
    set_up(model)
    expected, _ = held_bytes(lambda: step(reference))
    for _ in range(2):
        assert held_bytes(lambda: step(model))[0] <= expected


def test_an_error_before_the_loss_leaves_nothing_behind():
    def loss(logits, labels):
        raise KeyError(logits.tanh().shape)

    def step():
        with contextlib.suppress(KeyError):
            model(*batch())

    model = set_up(Language(loss), policy="none", rewrites="tile_loss")
    assert held_bytes(step)[0] == 0 and dispatch_mode_count() == 0
