"""The sum of a weight's gradient takes only kernels that the build of PyTorch has."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from recut.passes.loops.kernels import adds_to_fp32


@pytest.mark.parametrize(("hip", "expected"), [(None, True), ("7.0", False)])
def test_only_cublas_adds_a_bf16_product_to_fp32(hip, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with FakeTensorMode():
        factor = torch.empty(16, 16, dtype=torch.bfloat16, device="cuda")
    assert adds_to_fp32(factor) == expected
