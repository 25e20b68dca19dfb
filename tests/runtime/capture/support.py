"""What the tests of capture share."""

import copy

import torch

import recut
from tests.runtime.paths import assert_same


def rows(count=16, seed=0):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def step(model):
    model.zero_grad()
    model(rows()).backward()


def notes_of(model):
    """Why blocks have wrappers, as the plans say."""
    return " ".join(note for plan in recut.plans(model) for note in plan.notes)


def assert_matches(model, train=step, tolerance=1e-5, **options):
    """Trains a copy with no recompute, and then the model. Returns the copy, and what `train` gave for each."""
    reference, results, states = copy.deepcopy(model), [], []
    for module in (reference, recut.apply(model, **(options or {"policy": "per_block"}))):
        torch.manual_seed(7)
        results.append(train(module))
        states.append(torch.get_rng_state())
    assert_same(model, reference, tolerance)
    assert torch.equal(*states)
    return reference, results


def assert_captured(model):
    assert recut.plans(model)
    assert not notes_of(model)


def traces():
    """How many graphs Dynamo has made."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
