"""Without its mask, attention takes the flash kernel."""

import copy

import torch

import recut
from tests.passes.rewrites.masked import MaskedAttention
from tests.support import compiled, worst_error


def test_flash_attention_runs_until_a_batch_has_padding():
    model = MaskedAttention(lambda queries, keys, given: (keys <= queries) & given[:, None, None]).cuda().half()
    call = compiled(model, {"budget": "1GiB"}, "inductor", dynamic=True)
    for length, padded, kernel in ((16, 0, "flash"), (24, 0, "flash"), (21, 5, "efficient")):
        x = torch.randn(2, length, 8, device="cuda", dtype=torch.half)
        given = (torch.arange(length, device="cuda") < length - padded).repeat(2, 1)
        model.zero_grad()
        for each in (reference := copy.deepcopy(model), call):
            each(x, given).backward()
        assert worst_error(model, reference) < 1e-2
        assert any(kernel in tensor.op for tensor in recut.plans(model)[-1].saved)
