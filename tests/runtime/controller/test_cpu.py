"""Which of a process's tensors count against a share of a CPU."""

import gc

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from recut.runtime.controller.cpu import CpuMemory


def used_bytes():
    while gc.collect():  # or earlier tests' tensors could go between two counts
        pass
    return CpuMemory(torch.device("cpu")).usage([], 0).tensors


@pytest.mark.parametrize("is_static", [True, False])
def test_what_a_trace_leaves_behind_takes_no_memory(is_static):
    real = torch.empty(1024, 512)
    before = used_bytes()
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=is_static) as mode:
        left = [fake := mode.from_tensor(real), torch._to_functional_tensor(fake)]
    assert type(left[1]) is torch.Tensor and type(after := used_bytes()) is int and after <= before
    left.append(real.clone())
    assert used_bytes() - after == pytest.approx(real.nbytes, rel=0.25)
