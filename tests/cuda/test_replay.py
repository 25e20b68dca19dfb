"""Random replay, state, the budget and `verify`, on CUDA tensors."""

import pytest
import torch
from torch import nn

import recut
from tests import rig
from tests.backend.test_budget import MODELS, assert_holds, sweep
from tests.backend.test_faults import Random, batch
from tests.runtime import paths
from tests.support import Residual, Stack, assert_matches, compiled

every_option = pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=str)


@every_option
@pytest.mark.parametrize(("compiler", "stock"), [("eager", "aot_eager"), ("inductor", "inductor")])
def test_random_replay_in_a_graph(options, compiler, stock):
    states = []

    def train(call, module):
        with torch.device("cuda"):
            call(x).backward()
        states.append(torch.cuda.get_rng_state())

    x = batch().cuda()
    assert_matches(Stack(Random).cuda(), train, options, compiler, reference_compiler=stock)
    assert torch.equal(*states)


@pytest.mark.parametrize("path", ["eager", "reentrant", "budget", *paths.CAPTURED])
def test_random_replay_in_a_block(path):
    states = []

    def train(module):
        with torch.device("cuda"):
            loss = module(x)
        loss.backward()
        states.append(torch.cuda.get_rng_state())

    x = batch().cuda()
    paths.assert_matches(Stack(Random).cuda(), train, path)
    assert torch.equal(*states)


@pytest.mark.parametrize("name", list(MODELS)[:3])
def test_the_budget_against_max_memory_allocated(name):
    assert_holds(sweep(name, "inductor", "cuda"), "inductor")


@pytest.mark.parametrize("way", ["backend", "apply"])
def test_verify_passes_with_dropout(way):
    model = Stack(lambda: nn.Sequential(Residual(), nn.Dropout(0.2), nn.LayerNorm(16))).cuda()
    options = {"policy": "per_block"}
    model = recut.apply(model, **options) if way == "apply" else compiled(model, options, "inductor")
    assert recut.verify(model, batch().cuda()).one_graph == (way == "backend")


@pytest.mark.skipif(not rig.has_gpu(), reason="the rig cannot capture a CUDA graph")
def test_cuda_graphs():
    model = Stack(Residual).cuda()

    def train(call, module):
        for seed in range(4):  # warm-up, recording, and two replays
            module.zero_grad()
            call(batch(seed=seed).cuda()).backward()

    assert_matches(model, train, {"policy": "per_block", "mode": "reduce-overhead"}, "inductor")
