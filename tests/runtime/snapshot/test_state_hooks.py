"""State inside a global object, which a replay restores once it is registered."""

import copy
import types

import pytest
import torch

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, assert_same, every_path, set_up
from tests.runtime.threads import backward_elsewhere

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])


# A global object, which a replay does not enter by itself.
Settings = types.SimpleNamespace(scale=torch.ones(()), counts=None, fails=False)


def registered(name, get=lambda value: value):
    return recut.register_replay_state(
        lambda: get(getattr(Settings, name)), lambda value: setattr(Settings, name, value)
    )


def scaling(block, hidden, x):
    if Settings.fails:
        raise KeyError("in the replay")
    return hidden * Settings.scale


def forward_at(module, scale):
    Settings.scale = torch.tensor(scale)
    loss, Settings.scale = module(batch()), torch.ones(())
    return loss


@every_path
def test_each_replay_sees_its_own_forwards_state(path):
    def train(module):
        losses = [forward_at(module, 2.0), forward_at(module, 3.0)]
        present = Settings.scale
        backward_elsewhere(sum(losses))
        assert Settings.scale is present

    with registered("scale"):
        assert_matches(around(scaling), train, path)


@paths
@pytest.mark.parametrize("get", [dict, lambda counts: counts], ids=["copy", "alias"])
def test_state_that_a_region_advances_ends_as_with_no_recompute(path, get):
    def counting(block, hidden, x):
        Settings.counts["calls"] += 1
        noise = torch.rand(hidden.shape, generator=Settings.counts["generator"])
        return hidden * noise * torch.tensor(Settings.counts["calls"])

    def train(module):
        Settings.counts = {"calls": 0, "generator": torch.Generator().manual_seed(1)}
        loss = module(batch())
        state = Settings.counts["generator"].get_state()
        loss.backward(retain_graph=True)
        loss.backward()
        assert Settings.counts["calls"] == 2 and torch.equal(Settings.counts["generator"].get_state(), state)

    with registered("counts", get):
        assert_matches(around(counting), train, path)


@paths
def test_a_replay_gets_what_an_effect_set(path):
    @recut.effect
    def raise_scale():
        Settings.scale = Settings.scale + 1

    def function(block, hidden, x):
        raise_scale()
        return scaling(block, hidden, x)

    with registered("scale"):
        assert_matches(around(function), lambda module: forward_at(module, 2.0).backward(), path)


@paths
def test_state_is_put_back_after_an_exception(monkeypatch, path):
    with registered("scale"):
        loss = forward_at(set_up(around(scaling), path), 2.0)
    monkeypatch.setattr(Settings, "fails", True)
    with pytest.raises(KeyError, match="in the replay"):
        loss.backward()
    assert Settings.scale == 1


def test_removal_leaves_a_pending_replay_right_and_later_calls_alone():
    reads, model = [], around(scaling)
    forward_at(reference := copy.deepcopy(model), 2.0).backward()
    handle = registered("scale", lambda value: reads.append(value) or value)
    loss = forward_at(set_up(model, "eager"), 2.0)
    handle.remove()
    loss.backward()
    assert_same(model, reference)
    reads.clear()
    model(batch()).backward()
    assert not reads


def test_it_takes_functions():
    with pytest.raises(TypeError, match="takes a function as set_state"):
        recut.register_replay_state(dict, None)
