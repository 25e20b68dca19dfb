"""Megatron-LM's RNG tracker and metrics, against doubles that keep their state where it does, on the CPU."""

import contextlib
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, every_path
from tests.runtime.threads import backward_elsewhere

RANDOM = "megatron.core.tensor_parallel.random"


class TrackerDouble:
    """Its states are byte tensors, which a fork rebinds, or generators, which it advances in place."""

    def __init__(self, holds_generators):
        generator = torch.Generator().manual_seed(5)
        self.states_, self._current_state_name = {"a": generator if holds_generators else generator.get_state()}, None

    def get_states(self):
        return dict(self.states_)

    def set_states(self, states):
        self.states_ = states

    def state(self):
        return state if torch.is_tensor(state := self.states_["a"]) else state.get_state()

    @contextlib.contextmanager
    def fork(self):
        outer = torch.get_rng_state()
        torch.set_rng_state(self.state())
        self._current_state_name = "a"
        try:
            yield
        finally:
            if torch.is_tensor(self.states_["a"]):
                self.states_["a"] = torch.get_rng_state()
            else:
                self.states_["a"].set_state(torch.get_rng_state())
            torch.set_rng_state(outer)
            self._current_state_name = None


def module_double(monkeypatch, name, **members):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    vars(module).update(members)
    return module


@torch.compiler.disable
def forked_dropout(block, hidden, x):
    with sys.modules[RANDOM]._CUDA_RNG_STATE_TRACKER.fork():
        # As fused attention does, this reads the generator with no operator that draws.
        seed = int(torch.get_rng_state().numpy().sum())
        return F.dropout(hidden, 0.3) * torch.tensor(1 + seed % 7)


@every_path
@pytest.mark.parametrize("holds_generators", [False, True])
def test_its_rng_tracker(monkeypatch, path, holds_generators):
    states = []

    def train(module):
        module_double(monkeypatch, RANDOM, _CUDA_RNG_STATE_TRACKER=(tracker := TrackerDouble(holds_generators)))
        for _ in range(2):
            backward_elsewhere(module(batch()) + module(batch()))
        states.append(tracker.state())

    assert_matches(around(forked_dropout), train, path)
    assert torch.equal(*states)


def test_no_tracker_is_made(monkeypatch):
    module_double(monkeypatch, RANDOM, _CUDA_RNG_STATE_TRACKER=None, get_cuda_rng_tracker=pytest.fail)
    assert_matches(around(lambda block, hidden, x: hidden), lambda module: module(batch()).backward(), "eager")


def made_on_first_use(module):
    if module._MOE_METRICS_TRACKER is None:
        module._MOE_METRICS_TRACKER = types.SimpleNamespace(_metrics={})
    return module._MOE_METRICS_TRACKER._metrics


def helper_double():
    return type("HelperDouble", (), {"tracker": {}})


# Each one's module under megatron.core.transformer, its global, how that starts, and the way to its dict.
METRICS = [
    ("moe.moe_logging", "_MOE_METRICS_TRACKER", lambda: None, made_on_first_use),
    ("moe.moe_utils", "_MOE_LAYER_WISE_LOGGING_TRACKER", dict, lambda it: it._MOE_LAYER_WISE_LOGGING_TRACKER),
    ("multi_token_prediction", "MTPLossLoggingHelper", helper_double, lambda it: it.MTPLossLoggingHelper.tracker),
    (
        "experimental_attention_variant.dsa",
        "DSAIndexerLossLoggingHelper",
        helper_double,
        lambda it: it.DSAIndexerLossLoggingHelper.tracker,
    ),
]


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
@pytest.mark.parametrize(("where", "name", "start", "metrics"), METRICS, ids=[it[0] for it in METRICS])
def test_its_metrics_count_once_from_the_first_step(monkeypatch, path, where, name, start, metrics):
    where, totals = f"megatron.core.transformer.{where}", []

    def logging(block, hidden, x):
        if "loss" not in (tracker := metrics(sys.modules[where])):
            tracker["loss"] = torch.zeros(2)
        tracker["loss"][1] += hidden.detach().square().mean()
        return hidden

    def train(module):
        double = module_double(monkeypatch, where, **{name: start()})
        for _ in range(2):
            module(batch()).backward()
            totals.append(metrics(double)["loss"].tolist())

    assert_matches(around(logging), train, path)
    assert totals[:2] == totals[2:]
