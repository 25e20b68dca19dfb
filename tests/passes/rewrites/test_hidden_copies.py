"""A captured block copies no more of a tensor than its graph shows."""

import copy

import pytest
import torch
from torch import nn

import recut
from tests.runtime.capture.support import assert_captured
from tests.support import Stack, worst_error

WIDE = 1024
WRITES = {
    "columns": lambda wide, part: wide[..., 8:16].copy_(part),
    "another dtype": lambda wide, part: wide[..., 8:16].copy_(part.double()),
    "broadcast": lambda wide, part: wide[0, :, :16].copy_(part[0, 0, :1]),
    "heads first": lambda wide, part: wide[..., :8].unflatten(-1, (2, 4)).transpose(1, 2).copy_(part[:, None, :, :4]),
    "regrouped": lambda wide, part: wide[..., :8].view(2, -1, 2, 4).transpose(1, 2).copy_(part[:, None, :, 4:]),
    "transposed": lambda wide, part: wide.mT[:, :8].copy_(part.mT),
}


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.up, self.write = nn.Linear(16, 8), write

    def forward(self, x):
        wide = x.new_zeros(*x.shape[:-1], WIDE)
        self.write(wide, self.up(x))
        return x + wide[..., :16].sin()


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_part_copies_the_whole_only_to_scatter_into_it(name):
    reference = copy.deepcopy(model := Stack(lambda: Writing(WRITES[name]), count=1))
    recut.apply(model, policy="per_block")
    for length in (24, 40):
        x = torch.randn(2, length, 16)
        for each in (reference, model):
            each(x).backward()
    assert_captured(model)
    assert worst_error(model, reference) <= 1e-6
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x)
    copies = [event.cpu_memory_usage for event in profile.events() if event.name == "aten::copy"]
    assert max(copies, default=0) < x[..., 0].numel() * WIDE * x.itemsize
