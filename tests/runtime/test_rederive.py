"""The router's FP32 cast and the unpermute, in uncompiled code."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_same, held_bytes
from tests.support import TINY, Stack, routed


class Router(nn.Linear):
    def forward(self, x):
        return F.linear(x.float(), self.weight.float()).softmax(-1)


class Layer(nn.Module):
    def __init__(self, casts_first=False):
        super().__init__()
        self.router, self.casts_first = Router(16, 2, bias=False), casts_first

    def forward(self, x):
        return x * self.router(x.float().flatten(0, 1) if self.casts_first else x).view(*x.shape[:2], 2)[..., :1].to(x)


@pytest.mark.parametrize("casts_first", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_the_cast_is_not_kept_and_gradients_are_equal(casts_first, hooked):
    model, x = Stack(lambda: Layer(casts_first)).bfloat16(), batch().view(4, 64, 16).bfloat16()
    reference = copy.deepcopy(model)
    plain, loss = held_bytes(lambda: reference(x))
    loss.backward()
    recut.apply(model)
    if hooked:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], lambda packed: packed[0]):
            held, loss = held_bytes(lambda: model(x))
    else:
        held, loss = held_bytes(lambda: model(x))
    loss.backward(retain_graph=True)
    assert plain - held >= 3 * x.numel() * 4
    assert_same(model, reference, 0)
    loss.backward()


@pytest.mark.parametrize("policy", ["per_block", "chunk"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inside_a_region_and_where_the_cast_does_nothing(policy, dtype):
    model, x = Stack(Layer).to(dtype), batch().view(4, 64, 16).to(dtype)
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model, policy=policy, capture=False)):
        module(x).backward()
    assert_same(model, reference, 0)


@pytest.mark.parametrize("written", ["cast", "source"])
def test_a_write_after_the_cast_keeps_it(written):
    class Writes(Layer):
        def forward(self, x):
            x = x.clone()
            wide = x.float()
            (wide if written == "cast" else x).mul_(2)
            return x * self.router(wide)[:, :1].to(x)

    model = Stack(Writes).bfloat16()
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model)):
        module(batch().bfloat16()).backward()
    assert_same(model, reference, 0)


def test_the_expert_region_keeps_only_the_permuted_input():
    model, inputs = routed(dataclasses.replace(TINY, blocks=2))
    rows = inputs[0].numel() * TINY.top_k * TINY.width * 4
    plain = held_bytes(lambda: model(*inputs))[0]
    recut.apply(model, policy="moe_expert", capture=False)
    # Two halves of the first product, the activation, the second product's input, and the unpermuted rows.
    assert plain - held_bytes(lambda: model(*inputs))[0] >= 5 * rows - 1024
