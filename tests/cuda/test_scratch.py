"""The scratch formulas and the allocator's rounding, against what ATen's host code asks of the real allocator."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from recut import ops
from recut.compat.modes import ObserverMode
from recut.ir.allocator import allocated_bytes
from tests import rig

MIB = 1 << 20


class Scratch(ObserverMode):
    """Each operator's measured and modelled scratch bytes, by name."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def handle(self, op, args, kwargs):
        torch.cuda.reset_peak_memory_stats()
        result = op(*args, **kwargs)
        requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        call = ops.OpCall(op, args, kwargs, result, ops.tensors_in(args), ops.tensors_in([result]))
        modelled = ops.scratch_bytes(call, ops.facts_of(op), is_cuda=True)
        self.seen[ops.name_of(op)] = requested["peak"] - requested["current"], modelled
        return result


def attention(backend, batch, heads, key_heads, tokens, width, dtype=torch.bfloat16):
    def run():
        q, k, v = (
            torch.empty(batch, tokens, count, width, dtype=dtype, device="cuda", requires_grad=True).transpose(1, 2)
            for count in (heads, key_heads, key_heads)
        )
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads != key_heads)
        out.backward(torch.empty_like(out))

    return run


def floats(*shape):
    return torch.empty(shape, device="cuda")


def integers(*shape):
    return torch.zeros(shape, dtype=torch.long, device="cuda")


FLASH, EFFICIENT = "aten::_scaled_dot_product_flash_attention", "aten::_scaled_dot_product_efficient_attention"
CALLS = {
    "flash backward": (FLASH + "_backward", attention(SDPBackend.FLASH_ATTENTION, 1, 32, 32, 32768, 128)),
    "flash backward, shared keys": (FLASH + "_backward", attention(SDPBackend.FLASH_ATTENTION, 4, 16, 4, 2000, 64)),
    "flash forward, split keys": (FLASH, attention(SDPBackend.FLASH_ATTENTION, 1, 2, 2, 2048, 128)),
    "efficient backward": (EFFICIENT + "_backward", attention(SDPBackend.EFFICIENT_ATTENTION, 4, 8, 8, 2048, 128)),
    "efficient backward, FP32": (
        EFFICIENT + "_backward",
        attention(SDPBackend.EFFICIENT_ATTENTION, 4, 8, 8, 2048, 128, torch.float32),
    ),
    "sort": ("aten::sort", lambda: integers(1 << 20).sort(stable=True)),
    "column sums": ("aten::sum", lambda: floats(16384, 1024).sum(0)),
    "short column sums": ("aten::sum", lambda: floats(1024, 1024).sum(0)),
    "sampling": ("aten::multinomial", lambda: torch.multinomial(floats(4096, 512), 4, replacement=True)),
    "index_put": (
        "aten::index_put_",
        lambda: floats(4096, 64).index_put_([integers(1 << 18)], floats(1 << 18, 64), True),
    ),
}


@pytest.mark.parametrize(("name", "run"), CALLS.values(), ids=CALLS)
def test_the_formula_is_a_close_bound(name, run):
    with rig.without_arithmetic(), Scratch() as scratch:
        run()
    measured, modelled = scratch.seen[name]
    assert MIB <= measured <= modelled <= 3 * measured


@pytest.mark.parametrize(
    "size", [1, 513, MIB, MIB + 1, 3 * MIB, 9 * MIB + 600_000, 11 * MIB, 12 * MIB + 1, 1_647_575_040]
)
def test_a_segment_of_like_requests_takes_what_the_model_says(size):
    with rig.without_arithmetic(), torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        before, count = torch.cuda.memory_allocated(), max(1, min(40, 20 * MIB // size))
        held = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(count)]
        taken = torch.cuda.memory_allocated() - before
    del held, pool
    assert taken == pytest.approx(count * allocated_bytes(size), abs=count)
