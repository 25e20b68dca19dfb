"""A replay draws forward's random numbers, and leaves another thread's alone."""

import concurrent.futures
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from recut.compat.modes import without_dispatch_modes
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, one_step

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
JOBS = {}


@pytest.fixture
def other_thread():
    """A live thread. A region lets it draw through a future, which no replay looks inside."""
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()
        JOBS["pending"] = future = concurrent.futures.Future()
        future.set_result(None)
        yield threads
    JOBS.clear()


def seed_all():
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)


def draw_from_all():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


@torch.library.custom_op("rng::ones", mutates_args=())
def ones() -> torch.Tensor:
    return torch.ones(64)


@torch.library.custom_op("rng::python_noise", mutates_args=())
def python_noise() -> torch.Tensor:
    return torch.full((64,), random.random())


DRAWS = {
    "custom operator": lambda hidden: hidden * ones(),
    "nothing": lambda hidden: hidden,
    "dropout": lambda hidden: F.dropout(hidden, 0.5),
    "rand": lambda hidden: hidden * torch.rand(64),
    "like": lambda hidden: hidden * torch.randn_like(hidden),
    "randint": lambda hidden: hidden * torch.randint(1, 5, (64,)),
    "randperm": lambda hidden: hidden[:, torch.randperm(64)],
    "in place": lambda hidden: hidden * torch.empty(64).uniform_(1, 2),
    "positional generator": lambda hidden: hidden * torch.poisson(torch.ones(64)),
}


@paths
@pytest.mark.parametrize("also_in_forward", [False, True])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_another_thread_gets_the_numbers_that_it_would_with_no_recompute(other_thread, path, also_in_forward, draw):
    def function(block, hidden, x):
        JOBS["pending"].result()
        return draw(hidden)

    def train(module):
        seed_all()
        numbers = []
        interrupt = lambda: numbers.append(other_thread.submit(draw_from_all).result())  # noqa: E731
        JOBS["pending"].result = interrupt if also_in_forward else int
        loss, JOBS["pending"].result = module(batch()), interrupt
        loss.backward()
        while len(numbers) < 6:
            interrupt()
        found.append(numbers)

    found = []
    assert_matches(around(function), train, path)
    assert found[0] == found[1]


def forked(hidden):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return F.dropout(hidden, 0.5)


def reseeded(hidden):
    random.seed(3)
    return hidden * torch.tensor(random.random())


def out_of_sight(hidden):
    with without_dispatch_modes():
        noise = torch.rand(64)
    return hidden + noise


NOISES = {"gauss": random.gauss, "uniform": numpy.random.uniform}
STEPS = (random.random() for _ in iter(int, 1))
OTHER_USES = {
    "python": lambda hidden: hidden * torch.tensor(random.random()),
    "numpy": lambda hidden: hidden * torch.tensor(numpy.random.rand()),
    "python, inside a global": lambda hidden: hidden * torch.tensor(NOISES["gauss"](0, 1)),
    "numpy, inside a global": lambda hidden: hidden * torch.tensor(NOISES["uniform"]()),
    "python, in a generator": lambda hidden: hidden * torch.tensor(next(STEPS)),
    "python, in a custom operator": lambda hidden: hidden * python_noise(),
    "out of sight": out_of_sight,
    "forked": forked,
    "reseeded": reseeded,
    "attention": lambda it: F.scaled_dot_product_attention(it[None], it[None], it[None], dropout_p=0.5)[0],
    "with no generator argument": lambda hidden: torch.native_dropout(hidden, 0.5, True)[0],
    "in a checkpoint": lambda hidden: checkpoint(F.dropout, hidden, 0.5, use_reentrant=False),
}


@paths
@pytest.mark.parametrize("use", OTHER_USES.values(), ids=OTHER_USES)
def test_a_regions_own_draws_are_repeated_while_another_thread_lives(other_thread, path, use):
    def train(module):
        seed_all()
        one_step(module)
        loss = module(batch())
        draw_from_all()
        loss.backward()
        found.append(draw_from_all())

    found = []
    assert_matches(around(lambda _, hidden, x: use(hidden)), train, path)
    assert found[0] == found[1]
