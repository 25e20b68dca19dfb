"""One trace of a head and its loss serves every size that its guards accept, and no other."""

import copy

import pytest
import torch
import torch.nn.functional as F

from recut.runtime.deferred import tiled, traces
from tests.passes.rewrites.heads import LOSSES, VOCAB, Language, batch, cross_entropy
from tests.runtime.deferred.support import set_up
from tests.support import Count, worst_error


@pytest.fixture
def tracers(monkeypatch):
    """The tracer of each trace that a test makes, from an empty cache."""

    def new_trace(arguments, tracer, *more, original=traces._new_trace):
        called.append(getattr(tracer, "func", None))
        return original(arguments, tracer, *more)

    called = []
    traces._traces_of.cache_clear()
    monkeypatch.setattr(traces, "_new_trace", new_trace)
    return called


def assert_tiled_and_right(loss, shapes):
    reference = copy.deepcopy(model := Language(loss, "biased"))
    set_up(model, policy="none", rewrites="tile_loss")
    for shape in shapes:
        losses = []
        for one in (reference, model):
            one.zero_grad()
            with Count() as count:
                losses.append(one(*batch(*shape)))
                losses[-1].backward()
        torch.testing.assert_close(*losses)
        assert worst_error(model, reference) <= 1e-5 and count.ops["tiled"]


VARYING = {
    "shifted": LOSSES["shifted"][0],
    "for each token": LOSSES["preference"][0],
    "sliced from the end": lambda x, y: cross_entropy(x[:, 3 - y.shape[1] : -1], y[:, 4:]),
    "with a temperature": lambda x, y: F.cross_entropy(x.view(y.numel(), VOCAB) / (y.numel() / 99), y.flatten()),
}


@pytest.mark.parametrize("name", VARYING)
def test_new_lengths_batch_sizes_and_numbers_need_no_new_trace(name, tracers):
    assert_tiled_and_right(VARYING[name], [(35, 4), (41, 6)])
    assert tracers.count(tiled._trace_chain) == 2
    tracers.clear()
    assert_tiled_and_right(VARYING[name], [(17, 2), (300, 4), (12, 12)])
    assert not tracers


def test_sizes_that_a_guard_rejects_are_traced_again(tracers):
    """The slice takes the whole of a shorter sequence, and PyTorch makes no symbol of a one."""
    assert_tiled_and_right(LOSSES["last rows"][0], [(35, 4), (41, 4), (12, 4), (40, 1), (30, 4)])
    assert tracers.count(tiled._trace_chain) == 4


def test_a_loss_that_tiles_only_at_fixed_sizes_is_traced_at_each():
    assert_tiled_and_right(lambda x, y: cross_entropy(x[..., : 200 + y.shape[1]], y % 200), [(35, 4), (41, 4)])
