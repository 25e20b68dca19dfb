"""Ranks that would plan differently run the same collectives in the same order, or all raise."""

import copy
import functools
import gc
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn

import recut
from benchmarks import meter
from tests.distributed.ranks import in_processes
from tests.support import Residual, Stack, compiled, worst_error

WIDTH = 64


class Exchanging(nn.Module):
    """Sends each row to the rank that `destination` picks from its first feature, and brings the result back."""

    def __init__(self, destination):
        super().__init__()
        self.up, self.expert, self.down = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)
        self.destination = destination

    def forward(self, x):
        ranks = self.destination(x[:, 0].detach()).long()
        counts = torch.zeros(2, dtype=torch.long).scatter_add(0, ranks, torch.ones_like(ranks))
        group = dist.group.WORLD
        sent, received = counts.tolist(), collectives.all_to_all_single(counts, None, None, group).tolist()
        order = ranks.argsort(stable=True)
        rows = collectives.all_to_all_single_autograd(self.up(x)[order], received, sent, group)
        rows = collectives.all_to_all_single_autograd(self.expert(rows), sent, received, group)
        return x + self.down(rows[order.argsort()])


def build(destination=lambda first: first > 0):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = Stack(lambda: Exchanging(destination), count=3)
    return model, copy.deepcopy(model)


def rows(*by_rank):
    return torch.randn(by_rank[dist.get_rank()], 4, generator=torch.Generator().manual_seed(dist.get_rank()))


def steps(options, batches, destination=lambda first: first > 0):
    """The gradient error after some steps, and the collectives that each of this rank's plans replays."""
    model, reference = build(destination)
    step = compiled(model, options)
    for x in batches:
        step(x).backward()
        reference(x).backward()
    return worst_error(model, reference), [plan.replayed_transport for plan in recut.plans(model)]


def raised(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__
    return None


def tight_budget():
    """2,048 rows fit it only by replaying transport."""
    model, _ = build()
    compiled(model, {"budget": "min", "replay_transport": "never"})(rows(2048, 2048)).backward()
    return {"budget": recut.plans(model)[-1].peak_bytes - 1}


def ranks_replay_alike():
    """Runs no backward, which would pair the wrong collectives if they did not."""
    options, (model, _) = tight_budget(), build()
    compiled(model, options)(rows(4, 2048))
    assert len(set(meter.across_ranks(recut.plans(model)[-1].replayed_transport))) == 1


def wrappers_warn():
    model, _ = build(lambda first: first > 0)
    recut.apply(model, budget="1GiB")(rows(64, 64)).backward()
    for block in model.blocks:
        block.destination = torch.zeros_like
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model(rows(64, 64)).backward()
    return [str(warning.message) for warning in caught], len(recut.plans(model))


def scenarios():
    warnings.simplefilter("ignore", recut.BudgetWarning)
    ranks_replay_alike()
    rank, results, tight = dist.get_rank(), {"wrappers warn": wrappers_warn()}, tight_budget()
    results["shapes"] = steps(tight, [rows(4, 2048)] * 2)
    results["recompile"] = steps(tight, [rows(64, 64), rows(64, 2048), rows(64, 64)])
    results["no rows"] = steps({"policy": "per_block"}, [rows(32, 32)], lambda first: torch.zeros_like(first))
    model, _ = build()
    results["one over budget"] = raised(lambda: compiled(model, tight | {"rewrites": "none"})(rows(64, 50_000)))
    model, _ = build()
    model.blocks = model.blocks[: 1 + rank]
    results["other model"] = raised(lambda: compiled(model, tight)(rows(64, 64)))

    model, _ = build(lambda first: torch.zeros_like(first))
    step = compiled(model, {"budget": "1GiB"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            step(rows(64, 64)).backward()
    results["warnings"] = [str(warning.message) for warning in caught if warning.category is recut.BudgetWarning]
    return results


@pytest.fixture(scope="module")
def ranks():
    return in_processes(scenarios)


@pytest.mark.parametrize("scenario", ["shapes", "recompile"])
def test_a_rank_with_room_follows_one_that_must_replay_transport(ranks, scenario):
    (small_error, small_plans), (large_error, large_plans) = (rank[scenario] for rank in ranks)
    assert max(small_error, large_error) < 1e-4
    assert small_plans[0] == 0
    assert small_plans[-1] == large_plans[-1] > 0


def test_a_rank_that_receives_no_rows(ranks):
    assert all(rank["no rows"][0] < 1e-4 and rank["no rows"][1] == [6] for rank in ranks)


def test_errors_reach_every_rank(ranks):
    assert [(rank["one over budget"], rank["other model"]) for rank in ranks] == [("BudgetError", "RankError")] * 2


def test_excess_rows_warn_once_with_both_numbers(ranks):
    (warning,), none = (rank["warnings"] for rank in ranks)
    assert "received 128 rows, but the plan assumed 80" in warning
    assert none == []


def test_wrappers_warn_of_them_too_and_plan_again(ranks):
    ((warning,), plans), (none, _) = (rank["wrappers warn"] for rank in ranks)
    assert re.search(r"blocks\.\d received 128 rows, but the plan assumed [6-9]\d\.", warning)
    assert (none, plans) == ([], 1)


class EndsInACollective(Residual):
    def forward(self, x):
        wait = torch.ops._c10d_functional.wait_tensor
        counts = wait(collectives.all_to_all_single(torch.ones(2, dtype=torch.long), None, None, dist.group.WORLD))
        x = x * wait(wait(counts).view(2, 1)).sum() / 2  # waits beyond the first change nothing
        return collectives.all_to_all_single_autograd(super().forward(x), None, None, dist.group.WORLD)


def asynchronous():
    results = []
    for options in ({"policy": "per_block"}, {"policy": "chunk"}, {"budget": "min"}):
        torch.compiler.reset()
        model = Stack(EndsInACollective)
        reference, x = copy.deepcopy(model), torch.randn(512, 16)
        reference(x).backward()
        run, live = meter.Run(model, functools.partial(compiled(model, options), x)), []
        run.step()
        gc.collect()
        gc.disable()
        for _ in range(10):
            run.step()
            live.append(sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor))
        gc.enable()
        unawaited = torch._C._distributed_c10d._get_work_registry_size()
        steady = len(set(live)) == 1
        results.append((worst_error(model, reference) < 1e-5, steady, unawaited))
    return results


def test_a_collective_that_ends_a_region_is_awaited_and_leaks_nothing():
    assert in_processes(asynchronous) == [[(True, True, 0)] * 3] * 2
