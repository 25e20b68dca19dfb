"""Every policy and three budgets, on Inductor's CUDA kernels, against stock Inductor with no recompute."""

import copy
import dataclasses
import functools
import os

import pytest
import torch
from torch import nn

import recut
from tests.rig import observe
from tests.support import POLICIES, TINY, Stack, compiled, routed, worst_error

SHAPE = dataclasses.replace(TINY, blocks=2)
BUDGETS = {"min": 0, "a third": 1 / 3, "two thirds": 2 / 3}  # of the way from the floor to no recompute
DENSE = ("per_block", "chunk", "selected_blocks", "attention", *BUDGETS)


def encoder():
    layer = functools.partial(nn.TransformerEncoderLayer, 32, 2, 128, 0.1, "gelu", batch_first=True, norm_first=True)
    return Stack(layer, count=2), [torch.randn(2, 32, 32)]


def routed_with_dropout():
    model, inputs = routed(SHAPE)
    for block in model.blocks:
        block.attention.out = nn.Sequential(block.attention.out, nn.Dropout(0.1))
        block.ffn_norm = nn.Sequential(block.ffn_norm, nn.Dropout(0.1))
    return model, inputs


MODELS = {"reference": lambda: routed(SHAPE), "encoder": encoder, "routed with dropout": routed_with_dropout}
VARIANTS = {"reference": ("per_block",), "encoder": DENSE, "routed with dropout": (*POLICIES, *BUDGETS)}
CASES = [(name, variant) for name, variants in VARIANTS.items() for variant in variants]


def build(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.cuda(), [tensor.cuda() for tensor in inputs]


def train(call, inputs):
    torch.manual_seed(7)
    call(*inputs).backward()
    return torch.cuda.get_rng_state()


@functools.cache
def with_no_recompute(name):
    model, inputs = build(name)
    return model, train(torch.compile(model, fullgraph=True), inputs)


@functools.cache
def range_of_peaks(name):
    model, inputs = build(name)
    with pytest.raises(recut.BudgetError) as refusal:
        compiled(model, {"budget": 1}, "inductor")(*inputs)
    compiled(model, {}, "inductor")(*inputs)
    return refusal.value.minimum_bytes, recut.plans(model)[-1].peak_bytes


def options_for(name, variant):
    if variant in POLICIES:
        return POLICIES[variant]
    floor, ceiling = range_of_peaks(name)
    return {"budget": int(floor + BUDGETS[variant] * (ceiling - floor))}


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_a_step_matches_and_its_kernels_compile(name, variant, record_property):
    (reference, state), options = with_no_recompute(name), options_for(name, variant)
    model, inputs = build(name)
    with observe.launched_kernels() as kernels:
        assert torch.equal(train(compiled(model, options, "inductor"), inputs), state)
    record_property("error", error := worst_error(model, reference))
    assert error <= 1e-4
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))
    assert recut.plans(model)[-1].replayed
    for capability in (80, 90) if variant in ("per_block", "min") or os.environ.get("COMPILE_EVERY_KERNEL") else ():
        cubins = observe.compile_kernels(kernels, capability)
        assert cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_narrow_floats(precision, options):
    model, inputs = build("encoder" if precision == "autocast" else "reference")
    model = model if precision == "autocast" else model.bfloat16()
    reference = copy.deepcopy(model)
    for call in (torch.compile(reference, fullgraph=True), compiled(model, options, "inductor")):
        torch.manual_seed(7)
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
            loss = call(*inputs)
        loss.backward()
    assert worst_error(model, reference) <= 3e-2
    assert recut.plans(model)[-1].replay_flops


def test_dynamic_shapes():
    model, _ = build("reference")
    reference, call = copy.deepcopy(model), compiled(model, {"policy": "per_block"}, "inductor", dynamic=True)
    for batch, seq in ((3, 24), (5, 17)):
        inputs = [tensor.cuda() for tensor in routed(dataclasses.replace(SHAPE, batch=batch, seq=seq))[1]]
        for each in (reference, call):
            each(*inputs).backward()
    assert worst_error(model, reference) <= 1e-4
    assert len(recut.plans(model)) == 1
