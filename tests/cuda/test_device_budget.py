"""A share of a GPU, where the allocator tells what is resident."""

import gc

import torch

import recut
from tests.support import Residual, Stack


def test_with_no_optimizer_state_that_appears_is_not_charged_twice():
    gc.collect()  # or the tensors of earlier tests would be freed partway
    model, x = Stack(lambda: Residual(128), count=2).cuda(), torch.randn(16, 128).cuda()
    weight_bytes = sum(it.nbytes for it in model.parameters())
    recut.apply(model, budget="auto", device_memory=2 * torch.cuda.memory_allocated() + 16 * weight_bytes)

    def budget_with_state(copies):
        state = torch.empty(copies * weight_bytes, dtype=torch.uint8, device="cuda")
        model.zero_grad()
        model(x).backward()
        del state
        return recut.plans(model)[-1].budget_bytes

    first = budget_with_state(0)
    assert first - budget_with_state(2) < weight_bytes / 2  # the room for AdamW's had been left already
    assert first - budget_with_state(4) > weight_bytes
