"""Loops over tokens and over heads, with CUDA's attention kernels and its allocator."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import recut
from benchmarks import long_context, long_run
from tests import rig
from tests.passes.rewrites.attentions import ATTENTIONS, Attention
from tests.passes.rewrites.heads import forms
from tests.support import Stack, compiled, worst_error


@pytest.mark.parametrize(
    ("name", "kernel", "compiler"),
    [
        ("rotated", SDPBackend.FLASH_ATTENTION, None),
        ("rotated", SDPBackend.FLASH_ATTENTION, "inductor"),
        ("biased", SDPBackend.EFFICIENT_ATTENTION, None),
        ("masked", SDPBackend.EFFICIENT_ATTENTION, None),
    ],
    ids=str,
)
def test_each_kernel_runs_on_a_group_of_heads(name, kernel, compiler):
    model = Stack(lambda: Attention(ATTENTIONS[name][0], 4, 2, head_width=16), count=1).to("cuda", torch.bfloat16)
    reference, options = copy.deepcopy(model), {"rewrites": ["tile_attention"], "policy": "per_block"}
    call = compiled(model, options, compiler) if compiler else recut.apply(model, **options)
    x = torch.randn(2, 40, 16).to("cuda", torch.bfloat16)
    with sdpa_kernel(kernel):
        for each in (reference, call):
            each(x).backward()
    assert worst_error(model, reference) < 3e-2 and len(forms(model, "tile_attention")) == 1


def test_a_long_sequence_with_its_inputs_on_the_host_peaks_within_the_plan():
    with rig.without_arithmetic(), long_run.without_packing():
        assert long_context.measure(layers=3, length=32768, budget="min", offload="16GiB")
