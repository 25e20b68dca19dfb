"""The scratch memory that plans give a CPU kernel, against what the allocator sees."""

import pytest
import torch

from benchmarks import meter
from recut.ops import facts_of, scratch_bytes
from recut.ops.call import OpCall, tensors_in
from tests.distributed.ranks import assert_passes

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def checked(op, *args):
    results = tensors_in([returned := op(*args)])
    measured = meter.peak_of(lambda: op(*args)) - sum(result.nbytes for result in results)
    planned = scratch_bytes(OpCall(op, args, {}, returned, tensors_in(args), results), facts_of(op), is_cuda=False)
    assert measured <= planned < measured + 256, (op, measured, planned)  # the meter does not see a smaller buffer
    return returned


def attention_takes_what_is_planned(dtype, length, width):
    inputs = [torch.randn(2, length, 4, width, dtype=dtype).transpose(1, 2) for _ in range(3)]
    output, sums = checked(FORWARD, *inputs, 0.0, True)
    checked(BACKWARD, torch.randn_like(output), *inputs, output, sums, 0.0, True)


def indexing_takes_what_is_planned(dtype):
    aten, table = torch.ops.aten, torch.randn(64, 32).to(dtype)
    for dim, index in (
        (1, torch.zeros(64, 8, dtype=torch.long)),
        (0, torch.zeros(8, 1, dtype=torch.long).expand(8, 32)),
    ):
        source = checked(aten.gather.default, table, dim, index)
        checked(aten.scatter.src, table, dim, index, source)
        checked(aten.scatter.value, table, dim, index, 1.0)
        checked(aten.scatter_add.default, table, dim, index, source)
        checked(aten.scatter_reduce.two, table, dim, index, source, "amax")
        checked(aten.index_add.default, table, dim, torch.arange(8), source)


CASES = [
    ("attention_takes_what_is_planned", dtype, *sizes)
    for dtype in (torch.float32, torch.float64)
    for sizes in ((100, 32), (256, 64), (1024, 128))
]
CASES += [("indexing_takes_what_is_planned", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_measured_scratch(case):
    assert_passes(__name__, CASES, case, ranks=1)
