"""The benchmarks' meter counts only the kernels that run, and reports the right step's peak."""

import contextlib
import ctypes

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from benchmarks import meter
from tests.distributed.ranks import in_processes
from tests.support import Count

ROWS, WIDTH = 8, 16
MATMUL = 2 * ROWS * WIDTH * WIDTH
ATTENTION = 2 * ROWS * ROWS * WIDTH  # two causal matmuls; backward has five


@pytest.fixture(autouse=True)
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def flops_of(call):
    """One projection and one attention, run as `call(function, x)`."""
    linear, x = nn.Linear(WIDTH, WIDTH, bias=False), torch.randn(1, 1, ROWS, WIDTH, requires_grad=True)

    def function(x):
        y = linear(x)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True).tanh()

    return meter.work(meter.Run(linear, lambda: call(function, x).sum()))[0]


PLAIN = 3 * MATMUL + 7 * ATTENTION // 2


def test_a_plain_step():
    assert flops_of(lambda function, x: function(x)) == PLAIN


@pytest.mark.parametrize(
    ("saved", "replayed"),
    [((), MATMUL + ATTENTION), (("::mm",), ATTENTION), (("attention",), MATMUL), (("::mm", "attention"), 0)],
    ids=str,
)
def test_selective_checkpointing_adds_only_what_it_replays(saved, replayed):
    def policy(context, op, *args, **kwargs):
        is_saved = any(name in op.name() for name in saved)
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    def call(function, x):
        contexts = create_selective_checkpoint_contexts(policy)
        return checkpoint(function, x, use_reentrant=False, context_fn=lambda: contexts)

    assert flops_of(call) == PLAIN + replayed


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Count], ids=["plain", "under a mode"])
def test_an_all_to_all_counts_once(mode):
    linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward():
        rows = torch.empty(ROWS, WIDTH)
        with mode():
            dist.all_to_all_single(rows, torch.ones(ROWS, WIDTH))
            return linear(rows).sum()

    assert meter.work(meter.Run(linear, forward)) == (2 * MATMUL, 1)


@pytest.mark.parametrize(("measure", "expected"), [(meter.highest_peak_bytes, 30), (meter.peak_bytes, 10)])
def test_a_budget_is_judged_by_its_highest_step_and_a_peer_by_its_lowest(measure, expected, monkeypatch):
    peaks = iter([20, 30, 10])
    monkeypatch.setattr(meter, "peak_of", lambda work, on_gpu: next(peaks))
    assert measure(meter.Run(nn.Linear(WIDTH, WIDTH), forward=None)) == expected


def bytes_held_by_tensors_and_by_others():
    before, block = meter.live_bytes(), ctypes.c_void_p()
    assert ctypes.CDLL(None).posix_memalign(ctypes.byref(block), 64, meter.MIB) == 0
    for rows in range(64, 96):  # oneDNN may generate and keep a kernel for each
        torch.ones(rows, 128, dtype=torch.bfloat16) @ torch.ones(128, 128, dtype=torch.bfloat16)
    others, tensor = meter.live_bytes() - before, torch.empty(1000)
    return others, meter.live_bytes() - before - tensor.nbytes


def test_only_the_tensor_allocator_is_counted():
    assert in_processes(bytes_held_by_tensors_and_by_others, ranks=1) == [(0, 0)]
