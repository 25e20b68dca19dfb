"""Logits that a model returns stay unmade until they are read, and then have forward's values."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import recut
from tests.passes.rewrites.heads import batch
from tests.runtime.deferred.support import Ending, assert_matches, set_up
from tests.runtime.paths import held_bytes


def returning(model, hidden, labels):
    logits = model.head(hidden)
    return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def pair():
    model = Ending(returning)
    return copy.deepcopy(model), set_up(model)


def test_unread_logits_are_never_made_even_if_a_trainer_converts_them():
    reference, model = pair()
    inputs = batch(128)

    def call():
        return {name: value.double() for name, value in model(*inputs).items()}

    size, result = held_bytes(call)
    expected = reference(*inputs)["logits"]
    assert size < expected.nbytes / 2 and result["logits"].shape == expected.shape
    assert torch.equal(result["logits"], expected.double())


def step_by_data(model):
    for weight in model.parameters():
        weight.data.add_(1)


def step_by_numpy(model):
    model.head.weight.detach().numpy()[:] = 0


def step_by_optimizer(model):
    torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize("step", [step_by_data, step_by_numpy, step_by_optimizer, lambda model: model.double()])
@pytest.mark.parametrize("has_backward", [True, False])
def test_they_have_forwards_values_after_the_weights_have_changed(step, has_backward):
    (reference, model), inputs = pair(), batch()
    result = model(*inputs)
    if has_backward:
        result["loss"].backward()
    step(model)
    assert torch.equal(result["logits"], reference(*inputs)["logits"])


@pytest.mark.parametrize("with_own_loss", [True, False])
def test_a_loss_of_the_callers_own_reaches_the_weights(with_own_loss):
    def train(model):
        result = model(*batch())
        (result["logits"].float().square().mean() + (result["loss"] if with_own_loss else 0)).backward()

    assert_matches(Ending(returning), train)


def test_their_copies_go_when_they_go():
    model = pair()[1]
    gc.disable()
    try:
        result = model(*batch())
        loss, copied = result["loss"], weakref.ref(result["logits"].call.operands[1].held)
        del result
        assert copied() is None
    finally:
        gc.enable()
    loss.backward()


def test_detached_logits_are_real_and_hold_no_graph():
    model, hidden = pair()[1], []
    model.blocks[0].register_forward_hook(lambda module, args, result: hidden.append(weakref.ref(result)))
    kept = model(*batch())["logits"].detach()
    gc.collect()
    assert type(kept) is torch.Tensor and hidden[0]() is None


def test_a_read_before_backward_is_warned_of_once_and_then_counted():
    inputs, lowest = batch(128), pair()[1]
    (result := lowest(*inputs))["loss"].backward()
    model = set_up(Ending(returning), budget=recut.plans(lowest)[-1].peak_bytes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (result := model(*inputs))["loss"].backward()
        result["logits"].sum()
    with pytest.warns(recut.BudgetWarning, match="read before backward"):
        model(*inputs)["logits"].sum()
    with pytest.raises(recut.BudgetError, match="600 KiB of logits"):
        model(*inputs)
