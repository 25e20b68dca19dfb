"""The rewrites on Inductor's CUDA kernels: their gradients, and the allocator's peak against the plan."""

import copy
import dataclasses

import pytest
import torch

import recut
from benchmarks import cuda
from tests.cuda.test_peaks import SIZES
from tests.passes.rewrites.experts import Routed
from tests.passes.rewrites.heads import LOSSES, Language, batch, forms
from tests.rig import observe
from tests.support import TINY, Stack, compiled, routed, worst_error


@pytest.mark.parametrize(("name", "dynamic"), [("plain", False), ("z-loss", True), ("preference", False)])
def test_a_tiled_loss_matches_and_its_kernels_compile(name, dynamic):
    reference = copy.deepcopy(model := Language(LOSSES[name][0], "tied").cuda())
    inputs = [tensor.cuda() for tensor in batch()]
    call = compiled(model, {"rewrites": "tile_loss", "accumulate": True}, "inductor", dynamic=dynamic)
    with observe.launched_kernels() as kernels:
        for each in (reference, call):
            (2 * each(*inputs)).backward()
    assert worst_error(model, reference) <= 1e-4 and forms(model, "tile_loss") == [LOSSES[name][1]]
    assert all(cubin.startswith(b"\x7fELF") for cubin in observe.compile_kernels(kernels, 90))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_uncompiled_tiled_loss_matches_under_autocast(dtype):
    reference = copy.deepcopy(model := Language(head="biased").cuda())
    for each in (reference, recut.apply(model, budget="min")):
        with torch.autocast("cuda", dtype):
            loss = each(*(tensor.cuda() for tensor in batch()))
        loss.backward()
    assert worst_error(model, reference) <= 1e-2 and forms(model, "tile_loss")


def test_an_uncompiled_tile_is_fused_and_skips_rows():
    reference = copy.deepcopy(model := Language(lambda x, y: LOSSES["plain"][0](x / 0.7, y)).cuda())
    for each in (reference, recut.apply(model, policy="none", rewrites="skip_rows")):
        with observe.launched_kernels() as kernels:
            each(*(tensor.cuda() for tensor in batch())).backward()
    assert worst_error(model, reference) <= 1e-4
    assert any("softmax" in kernel.fn.src for kernel in kernels)
    assert all(cubin.startswith(b"\x7fELF") for cubin in observe.compile_kernels(kernels, 90))


def test_the_host_waits_for_the_rows_only_while_some_can_be_skipped():
    reference = copy.deepcopy(model := Language().cuda())
    call, (tokens, labels) = compiled(model, {"rewrites": "skip_rows"}), (tensor.cuda() for tensor in batch())
    every, half, reads = labels.clamp(min=0), labels.masked_fill(tokens % 2 == 0, -100), []
    for given in (half, every, every, every, half, half):
        reference(tokens, given).backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call(tokens, given).backward()
        reads.append(any(event.name == "aten::nonzero" for event in profile.events()))
    assert reads == [True, True, False, False, False, True] and worst_error(model, reference) <= 1e-4


@pytest.mark.parametrize("rewrite", ["expert_gradient", "tile_rows"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)], ids=str)
def test_the_experts_rewrites_match(rewrite, dtype, tolerance):
    model, inputs = routed(dataclasses.replace(TINY, blocks=2))
    reference, inputs = copy.deepcopy(model.to("cuda", dtype)), [tensor.cuda() for tensor in inputs]
    for call in (torch.compile(reference, fullgraph=True), compiled(model, {"rewrites": rewrite}, "inductor")):
        call(*inputs).backward()
    assert worst_error(model, reference) <= tolerance and forms(model, rewrite)


class SomeTokens(Routed):
    """Only the tokens that pass a test are routed, so the number of rows depends on data."""

    def forward(self, x):
        chosen = (x[:, 0] > 0).nonzero()[:, 0]
        torch._check(chosen.shape[0] >= 2)
        return x.index_add(0, chosen, super().forward(x[chosen]))


def test_kernels_that_fuse_over_a_number_of_rows_that_depends_on_data_match_and_compile():
    reference = copy.deepcopy(model := Stack(SomeTokens, count=1).cuda())
    x, call = torch.randn(80, 16).cuda(), compiled(model, {"rewrites": "expert_gradient"}, "inductor")
    with observe.launched_kernels() as kernels:
        for each in (reference, call):
            each(x).backward()
    assert worst_error(model, reference) <= 1e-4 and forms(model, "expert_gradient")
    assert all(cubin.startswith(b"\x7fELF") for cubin in observe.compile_kernels(kernels, 90))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reference", {"rewrites": ["tile_loss", "expert_gradient"], "policy": "per_block"}),
        ("mixtral", {"budget": "768MiB", "outputs": ["loss"]}),
        ("llama", {"budget": "min", "outputs": ["loss"]}),
    ],
    ids=str,
)
def test_a_rewritten_step_holds_its_plan(name, options):
    row = cuda.measure(name, options, vocab=50280, **SIZES)
    assert 0.85 * row.plan.peak_bytes <= row.measured.peak_bytes <= row.plan.peak_bytes
    assert "tile_loss" in [rewrite for rewrite, _, _ in row.plan.rewrites]
