"""After one step, recut adds no read of a tensor by the host, which would keep a step out of a CUDA graph."""

import collections
import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F

import recut
from tests.backend.test_faults import batch
from tests.distributed.ranks import assert_passes
from tests.runtime.paths import PATHS, set_up
from tests.runtime.snapshot.test_resident import Observed, fill_out_of_sight, with_scratch
from tests.support import Residual, Stack, compiled

OPERATORS = ("aten::equal", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::nonzero", "aten::allclose")
METHODS = ("tolist", "numpy", "cpu")
SET_UPS = {
    **{path: lambda model, path=path: set_up(model, path) for path in PATHS},
    "roomy budget": lambda model: recut.apply(model, budget="1GiB"),
    "packed": lambda model: recut.apply(model, save_format="mxfp8"),
    "backend": lambda model: compiled(model, {"policy": "per_block"}),
    "backend's budget": lambda model: compiled(model, {"budget": "1GiB"}),
}


def reads_of_a_second_step(call):
    def step():
        (call(batch(8)) + call(batch(8, seed=2))).backward()

    def counting(name, method):
        return lambda *args, **kwargs: reads.update([name]) or method(*args, **kwargs)

    step()
    reads = collections.Counter()
    with contextlib.ExitStack() as stack:
        for name in METHODS:
            stack.enter_context(mock.patch.object(torch.Tensor, name, counting(name, getattr(torch.Tensor, name))))
        with torch.profiler.profile() as profile:
            step()
    return reads + collections.Counter(event.name for event in profile.events() if event.name in OPERATORS)


class Stateful(Residual):
    """A constant that backward saves, a metric, a large table that is written in part, a route and a draw."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cos", torch.rand(64))
        self.register_buffer("load", torch.zeros(64))
        self.register_buffer("table", torch.zeros(2048, 64))

    def forward(self, x):
        hidden = F.dropout(self.up(x) * self.cos, 0.1)
        rows = hidden.argmax(-1)
        self.load += (hidden > 0).sum(0)
        self.table.index_put_((rows,), hidden.detach())
        return x + self.down(hidden.tanh())


class Exchanging(Stateful):
    def forward(self, x):
        return collectives.all_to_all_single_autograd(super().forward(x), None, None, dist.group.WORLD).tanh()


def adds_none(block, way):
    model = Stack(globals()[block], count=2)
    model.blocks[1].cos = model.blocks[0].cos
    plain = reads_of_a_second_step(copy.deepcopy(model))
    assert not reads_of_a_second_step(SET_UPS[way](model)) - plain


@pytest.mark.parametrize("way", SET_UPS)
def test_on_one_rank(way):
    adds_none("Stateful", way)


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
def test_with_scratch_that_is_filled_out_of_sight(path):
    assert not reads_of_a_second_step(set_up(with_scratch(fill_out_of_sight)[0], path))


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_with_a_buffer_that_backward_writes(path):
    class Block(Residual):
        def forward(self, x):
            return Observed.apply(super().forward(x), self.counts.data)

    model = Stack(Block, count=2)
    for block in model.blocks:
        block.counts = torch.zeros(2)
    plain = reads_of_a_second_step(copy.deepcopy(model))
    assert not reads_of_a_second_step(set_up(model, path)) - plain


def test_reads_are_counted():
    weight = torch.ones(16, requires_grad=True)
    reads = reads_of_a_second_step(lambda x: (x * weight).sum() * x.tolist()[0][0] * x.equal(x) * x[0, 0].item())
    assert reads == {"tolist": 2, "aten::equal": 2, "aten::_local_scalar_dense": 2}


CASES = [("adds_none", "Exchanging", way) for way in ("eager", "reentrant", "budget", "backend", "backend's budget")]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
