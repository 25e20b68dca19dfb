"""The rowwise buffer policy. The pool in a real transport is in test_ranks.py."""

import copy
import gc

import pytest
import torch
from torch import nn

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_same, compile_blocks
from tests.support import Residual, Stack


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, pool):
        ctx.lease = pool.acquire()
        ctx.save_for_backward(ctx.lease.tensor.copy_(x))
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        result = 2 * grad * ctx.saved_tensors[0]
        ctx.lease.release()
        return result, None


def pooled(slots=3):
    pool = recut.BufferPool(slots, (256, 64))

    class Block(Residual):
        def forward(self, x):
            return x + self.down(Through.apply(self.up(x), pool))

    torch.manual_seed(0)
    return Stack(Block), pool


@pytest.mark.parametrize(
    ("options", "leased"),
    [
        ({"policy": "per_block"}, 0),
        ({"policy": "per_block", "reentrant": True}, 0),
        ({"policy": "chunk"}, 0),
        ({"policy": "selected_blocks", "blocks": [0]}, 2),
        ({"budget": "min"}, 0),
        ({"budget": "1GiB"}, 3),
    ],
)
@pytest.mark.parametrize("compiles", [False, True])
def test_only_blocks_outside_a_region_hold_leases(options, leased, compiles):
    (reference, _), (model, pool) = pooled(), pooled(leased)
    recut.apply(compile_blocks(model, broken=False) if compiles else model, **options)
    for _ in range(2):
        reference(batch()).backward()
        loss = model(batch())
        held = pool.leased
        loss.backward()
    assert (held, pool.leased) == (leased, 0)
    assert_same(model, reference)


def test_a_forward_with_no_backward_leaks_nothing():
    model, pool = pooled()
    gc.disable()
    try:
        for _ in range(3):
            model(batch())
            with torch.no_grad():
                model(batch())
            assert pool.leased == 0
    finally:
        gc.enable()


def test_exhaustion_and_misuse_are_named():
    pool = recut.BufferPool(1, (4,))
    lease = pool.acquire()
    with pytest.raises(recut.PoolError, match="all 1 slots"):
        pool.acquire()
    lease.release()
    with pytest.raises(recut.PoolError, match="twice"):
        lease.release()
    with pytest.raises(recut.PoolError, match="has been released"):
        _ = lease.tensor
    with pytest.raises(recut.PoolError, match="save_for_backward"):
        _ = recut.checkpoint(pool.acquire).tensor
    with pytest.raises(ValueError, match="slots"):
        recut.BufferPool(-1, (4,))
    assert pool.leased == 0


def test_scratch_that_is_used_again_waits_for_its_last_reader(monkeypatch):
    """Plain tensors stand in for symmetric memory, which needs GPUs."""
    (reference, _), (model, pool) = pooled(), pooled(0)
    monkeypatch.setattr(pool, "_group", object())
    monkeypatch.setattr("recut.distributed.pool.symmetric_empty", lambda shape, *_: torch.empty(shape))
    reference(batch()).backward()
    for policy, buffers in (("per_block", 1), ("chunk", 3)):
        model.zero_grad()
        recut.apply(model, policy=policy)(batch()).backward()
        assert len(pool._scratch) == buffers
        assert_same(model, reference)


class FromScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scratch, in_sight):
        ctx.save_for_backward(scratch)
        scratch.data.copy_(x) if in_sight else scratch.numpy().__setitem__(..., x.detach().numpy())
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0], None, None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("in_sight", [False, True])
def test_olmo_cores_blocks_switch_to_shared_scratch_that_survives_until_backward(reentrant, in_sight):
    scratch = torch.zeros(256, 16)

    class Block(nn.Linear):
        """A test double with the attribute that OLMo-core's rowwise path reads."""

        def __init__(self):
            super().__init__(16, 16)
            self._ep_no_sync_force_scratch_lifetime_buffers = False

        def forward(self, x):
            self.used_scratch = self._ep_no_sync_force_scratch_lifetime_buffers
            return FromScratch.apply(
                super().forward(x), scratch if self.used_scratch else torch.empty(256, 16), in_sight
            )

    model = Stack(Block)
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model, policy="selected_blocks", blocks=[0, 1], reentrant=reentrant)):
        module(batch()).backward()
    assert [block.used_scratch for block in model.blocks] == [True, True, False]
    assert not any(block._ep_no_sync_force_scratch_lifetime_buffers for block in model.blocks)
    assert_same(model, reference)
