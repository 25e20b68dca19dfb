"""Under a budget, a graph on the CPU waits until nothing else holds a finished collective's result."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

from recut.ops.custom import release
from tests.distributed.ranks import assert_passes
from tests.support import Count, Residual, Stack, compiled, worst_error


@pytest.mark.parametrize("holder_count", [0, 1, 3, release._MOST_PAUSES + 1])
def test_it_pauses_until_the_last_holder_is_gone_or_it_gives_up(holder_count):
    result = torch.zeros(4)
    views = [result.view(-1) for _ in range(holder_count)]  # each holds its base in C++, as gloo's thread does
    with mock.patch.object(release, "time") as time:
        time.sleep.side_effect = lambda _: views.pop() is None
        torch.ops.recut.wait_release(result, torch.empty(1))
    assert len(views) == max(0, holder_count - release._MOST_PAUSES)


class Exchanging(Residual):
    def forward(self, x):
        rows = collectives.all_to_all_single_autograd(super().forward(x), None, None, dist.group.WORLD)
        return rows.tanh() + collectives.all_reduce(x.detach().sin(), "sum", dist.group.WORLD)


def each_wait_is_followed_by_one_that_ends_once_the_result_is_free(compiler):
    reference, x = copy.deepcopy(model := Stack(Exchanging, count=2)), torch.randn(64, 16) + dist.get_rank()
    reference(x).backward()
    call = compiled(model, {"budget": "min"}, compiler)
    with mock.patch.object(release, "time", wraps=release.time) as time:
        call(x).backward()
    assert time.sleep.call_count < release._MOST_PAUSES  # so the graph's own references are not waited for
    assert worst_error(model, reference) < 1e-5
    with Count() as count:
        call(x).backward()
    assert count.ops["wait_release"] == count.ops["wait_tensor"] >= 6


CASES = [("each_wait_is_followed_by_one_that_ends_once_the_result_is_free", it) for it in ("eager", "inductor")]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
