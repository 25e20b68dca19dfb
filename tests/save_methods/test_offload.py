"""Which values may be offloaded. tests/cuda/test_offload.py runs the copies."""

import pytest
import torch

from recut.ir.graph import Value
from recut.passes.layout import storage_bytes
from recut.save_methods.offload import Offload


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "bfloat16", "float32", "int64", "complex128"])
def test_a_value_that_inductor_pads_stays_on_the_device(dtype):
    def suits(width, pads):
        tensor = torch.empty(64, width, dtype=getattr(torch, dtype), device="meta")
        return Offload().suits(Value("", storage_bytes(tensor, pads), dtype, tuple(tensor.shape), is_dense=True))

    assert suits(2048, pads=True) and suits(2050, pads=False) and not suits(2050, pads=True)
