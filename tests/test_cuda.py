"""Gradients, random replay and the budget on a GPU."""

import pytest
import torch

from tests.runtime import paths
from tests.support import TINY, Residual, Stack, assert_matches, one_step, routed
from tests.test_budget import MODELS, assert_holds, sweep
from tests.test_faults import Random, batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_option = pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=str)


@every_option
def test_gradients_and_metrics_of_the_routed_model(options):
    model, inputs = routed(TINY)
    step = one_step(*(tensor.cuda() for tensor in inputs))
    assert_matches(model.to("cuda", torch.bfloat16), step, options, "inductor", 3e-2, reference_compiler="inductor")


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


@pytest.mark.parametrize("path", ["eager", "reentrant", "budget"])
def test_random_replay_in_a_wrapper(path):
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


def test_cuda_graphs():
    model = Stack(Residual).cuda()

    def train(call, module):
        for seed in range(4):  # warm-up, recording, and two replays
            module.zero_grad()
            call(batch(seed=seed).cuda()).backward()

    assert_matches(model, train, {"policy": "per_block", "mode": "reduce-overhead"}, "inductor")
