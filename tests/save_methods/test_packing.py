"""save_format="mxfp8" through the backend."""

import copy
import dataclasses
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import recut
from recut.ir.hardware import PROFILES, encode_hardware
from recut.offline.cli import app
from recut.options import parse_options
from tests.distributed.ranks import in_processes
from tests.distributed.test_agreement import build, rows
from tests.support import TINY, Residual, Stack, compiled, routed, saved_bytes, worst_error

PACKED = {"save_format": "mxfp8"}
SHAPE = dataclasses.replace(TINY, blocks=2, width=64, seq=128)


def train(model, inputs, options, compiler="eager", **settings):
    """The plan, and the gradient error against the uncompiled model. The loss must not change."""
    reference = copy.deepcopy(model)
    (expected := reference(*inputs)).backward()
    torch.compiler.reset()
    step = compiled(model, PACKED | options, compiler, **settings)
    held, loss = saved_bytes(step, *inputs, skip=[*model.parameters(), *model.buffers()])
    loss.backward()
    torch.testing.assert_close(loss, expected)
    plan = recut.plans(model)[-1]
    assert held == pytest.approx(plan.saved_bytes, abs=16)
    return plan, worst_error(model, reference)


def packed(plan):
    return [tensor for tensor in plan.saved if tensor.packed]


def test_with_no_budget_every_eligible_save_is_packed():
    plan, error = train(*routed(SHAPE), {})
    assert 1e-3 < error < 0.1
    assert plan.replay_flops == 0
    assert f"{len(packed(plan))} of them packed" in str(plan)
    whole = [tensor for tensor in plan.saved if not tensor.packed and tensor.bytes >= 64 * 256 * 4]
    assert len(packed(plan)) > len(whole)
    assert not [tensor for tensor in packed(plan) if "router" in tensor.module or not tensor.module]
    assert {tensor.op for tensor in packed(plan)} >= {"reference::grouped_mm", "aten::mm"}


def test_a_budget_packs_only_what_it_needs(tmp_path):
    slow_matmul = tmp_path / "profile.json"
    slow_matmul.write_bytes(encode_hardware(dataclasses.replace(PROFILES["cpu"], matmul_fp32_flops=1e9)))
    model, batch = routed(SHAPE)
    plan, error = train(model, batch, {"budget": "1GiB"})
    assert (packed(plan), error < 1e-5) == ([], True)
    plan, error = train(*routed(SHAPE), {"budget": plan.peak_bytes * 3 // 5, "hardware": slow_matmul})
    assert packed(plan)
    assert error < 0.1


def test_a_regions_boundary_stays_exact():
    plan, error = train(Stack(lambda: Residual(64)), [torch.randn(32, 64)], {"policy": "per_block"})
    assert packed(plan) == []
    assert error < 1e-5


def test_modules_opt_out_and_in():
    def packed_in(options):
        plan, _ = train(Stack(lambda: Residual(64)), [torch.randn(32, 64)], options)
        return {(tensor.module, tensor.op) for tensor in packed(plan)}

    default = packed_in({})
    assert default == {(f"blocks.{index}", "aten::tanh") for index in range(3)}
    assert default - packed_in({"save_exact": "blocks.1"}) == {("blocks.1", "aten::tanh")}
    assert packed_in({"save_packed": "blocks.2"}) - default >= {("blocks.1", "aten::add")}


class Masked(nn.Module):
    """Attention with a learned bias, masked with the lowest float as transformers does."""

    def __init__(self, kernel):
        super().__init__()
        self.qkv, self.out, self.kernel = nn.Linear(32, 96), nn.Linear(32, 32), kernel
        self.bias = nn.Parameter(torch.randn(64, 64) * 3, requires_grad=False)

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        bias = (self.bias * x.detach().abs().mean()).masked_fill(torch.ones(64, 64).triu(1) > 0, torch.finfo().min)
        mixed = F.scaled_dot_product_attention(q, k, v, bias) if self.kernel else (q @ k.mT + bias).softmax(-1) @ v
        return x + self.out(mixed[:, 0])


@pytest.mark.parametrize(("kernel", "compiler"), [(True, "eager"), (False, "eager"), (False, "inductor")])
def test_masked_logits_are_never_packed(kernel, compiler):
    plan, error = train(Stack(lambda: Masked(kernel), count=2), [torch.randn(4, 64, 32)], {}, compiler)
    assert packed(plan)
    assert error < 0.1


def test_a_width_that_is_no_multiple_of_32_stays_exact():
    plan, error = train(Stack(lambda: Residual(25)), [torch.randn(37, 25)], {})
    assert (packed(plan), error < 1e-5) == ([], True)


@pytest.mark.parametrize("part", [slice(48), slice(40, 90)], ids=str)
def test_a_reader_of_part_of_a_block_with_dynamic_rows(part):
    class Slicing(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 96), nn.Linear(len(range(96)[part]), 16)

        def forward(self, x):
            return x + self.down(self.up(x)[:, part].sin())

    torch._dynamo.mark_dynamic(x := torch.randn(37, 16), 0)
    plan, error = train(Stack(Slicing, count=2), [x], {}, "inductor")
    assert [tensor.bytes for tensor in packed(plan)] == [37 * (96 + 3)] * 2
    assert error < 0.1


def payloads():
    model, reference = build(lambda first: torch.zeros_like(first))  # rank 1 receives no rows
    x = rows(256, 256)
    compiled(model, PACKED)(x).backward()
    reference(x).backward()
    error = worst_error(model, reference)
    dist.barrier()
    return error, {tensor.op for tensor in packed(recut.plans(model)[-1])}


def test_payloads_are_packed_even_when_empty():
    for error, ops in in_processes(payloads):
        assert error < 0.1
        assert "_c10d_functional::all_to_all_single" in ops


@pytest.mark.parametrize(
    ("options", "message"), [({"save_format": "fp8"}, "Did you mean 'mxfp8'"), ({"save_exact": "a"}, "add save_format")]
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        parse_options(options)


def uncompiled(options):
    """The bytes that forward leaves allocated, and the gradient error, under recut.apply."""
    (model, batch), (reference, _) = routed(SHAPE), routed(SHAPE)
    (expected := reference(*batch)).backward()
    recut.apply(model, **options)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = model(*batch)
    assert torch.equal(loss, expected)
    loss.backward()
    return sum(event.self_cpu_memory_usage for event in profile.events()), worst_error(model, reference)


def test_uncompiled_blocks_pack_too():
    plain, _ = uncompiled({})
    held, error = uncompiled(PACKED)
    assert held < 0.5 * plain
    assert 1e-3 < error < 0.1
    assert held < uncompiled(PACKED | {"save_exact": "*.experts"})[0] < plain
    assert uncompiled(PACKED | {"save_exact": "blocks.*"}) == (plain, 0)
    assert uncompiled(PACKED | {"policy": "per_block"})[1] < 1e-5


def test_an_overwritten_save_is_still_an_error_in_uncompiled_code():
    class Overwrites(Residual):
        def forward(self, x):
            return x + self.down(self.up(x).tanh().add_(1))

    with pytest.raises(RuntimeError, match="inplace operation"):
        recut.apply(Stack(Overwrites), **PACKED)(torch.randn(8, 16)).backward()


def test_verify_and_the_offline_tools_show_what_is_packed(tmp_path):
    verified = recut.verify(*routed(SHAPE), **PACKED, compiler="eager", dump=tmp_path)
    assert verified.packed > 0
    assert 1e-3 < verified.worst_error < 0.1

    def command(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments)])
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "packed as MXFP8" in command("inspect", tmp_path)
    inspected, replanned = (json.loads(command(name, tmp_path, "--json")) for name in ("inspect", "plan"))
    assert inspected["packed_bytes"] == replanned["packed_bytes"] > 0
    command("report", tmp_path, "-o", tmp_path / "plan.html")
    assert "within 1 part in 16" in (tmp_path / "plan.html").read_text()
