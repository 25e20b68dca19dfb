"""Gradients that backward adds to `.grad` itself are right under every stack, or are refused by name."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import VOCAB, Language, batch, cross_entropy, forms
from tests.runtime.paths import compile_blocks
from tests.support import TINY, Residual, Stack, assert_matches, compiled, one_step, routed, worst_error

ACCUMULATE = {"accumulate": True}


def microbatches(call, module=None):
    for _ in range(3):
        (call(*batch()) / 3).backward()


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("head", ["biased", "tied"])
def test_three_microbatches_add_up(head, compiler):
    model = Language(head=head)
    assert_matches(model, microbatches, ACCUMULATE | {"budget": "min"}, compiler)
    assert forms(model, "accumulate")


def test_a_tiled_heads_gradient_comes_from_its_loop():
    compiled(model := Language(), ACCUMULATE | {"rewrites": "tile_loss"})(*batch(256)).backward()
    plan = recut.plans(model)[-1]
    assert plan.replay_flops == 0 and plan.peak_bytes < 2 * batch(256)[0].numel() * VOCAB * 4


@pytest.mark.parametrize(
    "options", [{"policy": "per_block"}, {"policy": "per_block", "reentrant": True}, {"budget": "min"}]
)
def test_blocks_that_share_a_graph_each_get_their_own(options):
    reference = copy.deepcopy(model := Language())
    microbatches(reference)
    microbatches(compile_blocks(recut.apply(model, **options, **ACCUMULATE), broken=False))
    assert worst_error(model, reference) < 1e-5


@pytest.mark.parametrize(
    ("misuse", "name"),
    [
        (lambda loss, weight: torch.autograd.grad(loss, weight), "torch.autograd.grad"),
        (lambda loss, weight: loss.backward(inputs=[weight]), "inputs="),
        (lambda loss, weight: (weight.register_hook(print), loss.backward()), "register_hook"),
        (lambda loss, weight: (weight.register_post_accumulate_grad_hook(print), loss.backward()), "post_accumulate"),
    ],
)
def test_what_needs_the_gradient_itself_is_refused_before_any_is_written(misuse, name):
    loss = compiled(model := Language(), ACCUMULATE)(*batch())
    with pytest.raises(ValueError, match=f"accumulate=True.*{name}"):
        misuse(loss, model.embed.weight)
    assert all(weight.grad is None for weight in model.parameters())


def test_cuda_graphs_are_refused():
    with pytest.raises(ValueError, match="CUDA graph"):
        compiled(Language(), ACCUMULATE | {"mode": "reduce-overhead"}, "inductor")(*batch())


def test_the_gradients_of_experts_and_of_loops():
    model, inputs = routed(dataclasses.replace(TINY, blocks=2))
    assert_matches(model, one_step(*inputs), ACCUMULATE | {"rewrites": ["tile_rows", "tile_loss"]}, "inductor")


@pytest.mark.parametrize("way", ["backend", "apply"])
def test_verify_takes_every_new_option(way):
    model = Language(lambda x, y: {"loss": cross_entropy(x, y), "logits": x})
    options = ACCUMULATE | {"budget": "min", "outputs": ["loss"]}
    call = recut.apply(model, **options) if way == "apply" else compiled(model, options)
    assert recut.verify(call, batch()).gradients == len(list(model.parameters()))


def averaged_reference(model):
    reference = copy.deepcopy(model)
    for rank in range(2):
        for length in (35 + rank, 40):
            (reference(*batch(length)) / 2).backward()
    return reference


def under_ddp(bucket_view):
    reference = averaged_reference(model := Language(head="tied"))
    parallel = DistributedDataParallel(compiled(model, ACCUMULATE, dynamic=True), gradient_as_bucket_view=bucket_view)
    for _ in range(3):  # DDP lays its buckets out again after the first step
        model.zero_grad()
        with parallel.no_sync():
            parallel(*batch(35 + dist.get_rank())).backward()
        parallel(*batch(40)).backward()
        assert worst_error(model, reference) < 1e-5
    assert forms(model, "accumulate")


def under_fsdp2():
    reference = averaged_reference(model := Language())
    compile_blocks(recut.apply(model, budget="1GiB", **ACCUMULATE), broken=False)
    for module in (*model.blocks, model):
        fully_shard(module)
    for _ in range(3):
        model.zero_grad()
        for length in (35 + dist.get_rank(), 40):
            model(*batch(length)).backward()
        for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(weight.grad.full_tensor(), expected.grad)


def gradients_are_outside_the_budget(way):
    model, x = Stack(lambda: Residual(256), count=8), torch.randn(64, 256)
    budget = sum(weight.nbytes for weight in model.parameters()) // 4
    options = ACCUMULATE | {"budget": budget}
    call = recut.apply(model, **options) if way == "apply" else compiled(model, options, way)
    for _ in range(2):
        call(x).backward()
    assert meter.peak_of(lambda: call(x).backward()) <= budget


CASES = [("under_ddp", False), ("under_ddp", True), ("under_fsdp2",)]
PEAKS = [("gradients_are_outside_the_budget", way) for way in ("apply", "eager", "inductor")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


@pytest.mark.parametrize("case", PEAKS, ids=str)
def test_measured_peaks(case):
    assert_passes(__name__, PEAKS, case, ranks=1)
