"""The pool of pinned memory stays within its limit, and no order of sizes can fragment it."""

import random
from unittest import mock

import pytest
import torch

import recut
from recut.ops.host.copies import HostCopy
from recut.ops.host.pool import PinnedPool
from tests.ops.copy_double import late_copies

LIMIT = 300 * 512


def test_any_request_that_fits_is_served_and_no_byte_is_given_out_twice():
    pool, held, draw = PinnedPool(LIMIT, pins=False), {}, random.Random(0)
    for mark in range(2000):
        size, used = 512 * draw.randint(1, 90), sum(size for size, _ in held.values())
        if used + size > LIMIT:
            with pytest.raises(recut.PoolError, match="Raise offload"):
                pool.take(size)
            _, extents = held.pop(old := draw.choice(list(held)))
            assert all((pool.memory(it) == old % 251).all() for it in extents)
            pool.give_back(extents)
        else:
            held[mark] = size, pool.take(size - draw.randrange(512))
            assert sum(len(pool.memory(it).fill_(mark % 251)) for it in held[mark][1]) == size
        assert pool.pinned_bytes <= LIMIT


def test_a_host_that_cannot_pin_gives_a_clear_error_and_loses_nothing():
    pool = PinnedPool(LIMIT, pins=False)
    with (
        mock.patch.object(torch, "empty", side_effect=RuntimeError),
        pytest.raises(recut.PoolError, match="Lower offload"),
    ):
        pool.take(1024)
    assert pool.free_bytes() == LIMIT and pool.take(LIMIT)


LAYOUTS = [(24, 4, 1), (4, 12, 1), (1, 3, 18), (64, 8, 1)]  # the last leaves gaps


@pytest.mark.parametrize("before", LAYOUTS)
@pytest.mark.parametrize("after", LAYOUTS)
def test_a_tensor_comes_back_whatever_the_two_layouts(before, after):
    tensor, back = torch.empty_strided((3, 6, 4), before).normal_(), torch.empty_strided((3, 6, 4), after)
    with late_copies():
        (copy := HostCopy(tensor, LIMIT)).wait()
        copy.fetch_into(back)
        copy.wait()
    assert torch.equal(back, tensor)
