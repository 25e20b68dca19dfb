"""What a trace assumes of a GPU that is not there, against PyTorch's own CUDA host code."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.fit import Case, measure, predict
from recut.compat.fake_attention import attention_as_on
from tests import rig


def kernel_of(dtype, widths, key_heads, is_masked):
    query = torch.empty(2, 4, 36, widths[0], dtype=dtype, device="cuda", requires_grad=True)
    key, value = (torch.empty(2, key_heads, 36, width, dtype=dtype, device="cuda") for width in widths)
    mask = torch.ones(2, 1, 36, 36, dtype=torch.bool, device="cuda") if is_masked else None
    node = F.scaled_dot_product_attention(query, key, value, mask, 0.1, not is_masked, enable_gqa=True).grad_fn
    while node is not None and "Attention" not in node.name():
        node = node.next_functions[0][0] if node.next_functions else None
    return node and node.name()


def test_attention_takes_the_kernel_that_pytorch_chooses():
    widths = [(64, 64), (192, 128), (20, 20), (320, 320)]
    calls = list(itertools.product([torch.bfloat16, torch.float32], widths, [4, 2], [False, True]))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        with FakeTensorMode():
            real = {call: kernel_of(*call) for call in calls}
        with attention_as_on(torch.cuda.get_device_capability()), FakeTensorMode():
            assert {call: kernel_of(*call) for call in calls} == real
    assert len(set(real.values())) == 3


def test_the_total_is_within_a_tenth_of_the_caching_allocators_peak():
    predicted = predict(case := Case("llama", "tight", {"batch": 4}), "h100")
    with rig.without_arithmetic():
        measure(case, predicted)  # cuBLAS takes its workspaces once, and they belong to the reserve
        assert predicted.peak_bytes == pytest.approx(measure(case, predicted), rel=0.1)
