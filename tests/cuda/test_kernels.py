"""Users' Triton kernels, custom operators and templates, inside regions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import recut
from tests import rig
from tests.rig import observe
from tests.runtime import paths
from tests.support import Residual, Stack, assert_matches, compiled, one_step, worst_error

triton = pytest.importorskip("triton")
tl = triton.language
every_option = pytest.mark.parametrize("options", [{}, {"policy": "per_block"}, {"budget": "min"}], ids=str)


@triton.jit
def cube_kernel(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, x * x * x, mask=at < count)


@triton.jit
def cube_backward_kernel(saved, grad, count, BLOCK: tl.constexpr):
    """Writes the gradient over the saved input, as Liger's kernels do."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(saved + at, mask=at < count)
    tl.store(saved + at, 3 * x * x * tl.load(grad + at, mask=at < count), mask=at < count)


def launch(kernel, first, second):
    kernel[(triton.cdiv(first.numel(), 4096),)](first, second, first.numel(), BLOCK=4096)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        launch(cube_kernel, x, out := torch.empty_like(x))
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx, grad):
        launch(cube_backward_kernel, result := ctx.saved_tensors[0].clone(), grad.contiguous())
        return result


@torch.library.triton_op("cuda_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    launch(torch.library.wrap_triton(cube_kernel), x, out := torch.empty_like(x))
    return out


@torch.library.custom_op("cuda_tests::untagged_dropout", mutates_args=())
def untagged_mask(x: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(x) > 0.3).to(x.dtype)


def save_input(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


cube.register_autograd(lambda ctx, grad: 3 * ctx.saved_tensors[0].square() * grad, setup_context=save_input)
untagged_mask.register_fake(torch.empty_like)
KERNELS = {"function": Cube.apply, "triton_op": cube, "untagged draw": lambda x: x * untagged_mask(x.detach())}


def around(kernel):
    class Block(Residual):
        def forward(self, x):
            return x + self.down(KERNELS[kernel](self.up(x).tanh()))

    return Stack(Block, 2).cuda(), torch.randn(64, 16, device="cuda")


@every_option
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("compiler", ["inductor", "eager"])
def test_in_a_graph(compiler, kernel, options):
    model, x = around(kernel)
    assert_matches(model, one_step(x), options, compiler)
    if "policy" in options:
        assert recut.plans(model)[-1].saved_bytes < 2 * 4 * x.nbytes  # so no block keeps the kernel's result


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("path", ["eager", "reentrant", "breaks"])
def test_in_a_wrapper(path, kernel):
    model, x = around(kernel)
    paths.assert_matches(model, lambda module: module(x).backward(), path, "inductor")


class Windowed(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.qkv, self.out, self.mask = nn.Linear(256, 768, bias=False), nn.Linear(256, 256, bias=False), mask

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return x + self.out(flex_attention(q, k, v, block_mask=self.mask).transpose(1, 2).flatten(2))


def test_flex_attention_is_priced_by_its_mask_and_holds_its_plan():
    tokens, window = 4096, 512
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < window), None, None, tokens, tokens, "cuda")
    with rig.without_arithmetic(), torch.device("cuda"):
        model, x = Stack(lambda: Windowed(mask), 2).bfloat16(), torch.empty(2, tokens, 256, dtype=torch.bfloat16)
        call = compiled(model, {"policy": "per_block"}, "inductor")
        measured = observe.measure(lambda: call(x).backward(), model)
    plan = recut.plans(model)[-1]
    attention_flops = plan.replay_flops / 2 - 2 * x.numel() * 768
    assert attention_flops == pytest.approx(4 * x.numel() * window, rel=0.15)
    assert measured.peak_bytes <= plan.peak_bytes


class Packed(Windowed):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 64)).unbind(1)
        offsets = self.mask if self.mask.dtype == torch.int32 else F.pad(self.mask.nonzero().flatten().int(), (1, 1))
        return x + self.out(varlen_attn(q, k, v, offsets, offsets, 1024, 1024).flatten(1))


@pytest.mark.parametrize("count", ["fixed", "found from the data"])
def test_attention_over_packed_sequences_is_replayed(count, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen._should_use_cudnn", lambda *_: False)
    with rig.without_arithmetic(), torch.device("cuda"):
        starts = torch.arange(0, 4097, 1024).int() if count == "fixed" else torch.arange(1, 4097) % 1024 == 1023
        model, x = Stack(lambda: Packed(starts), 2).bfloat16(), torch.empty(4096, 256, dtype=torch.bfloat16)
        call = compiled(model, {"policy": "per_block"}, "inductor")
        measured = observe.measure(lambda: call(x).backward(), model)
    plan = recut.plans(model)[-1]
    assert plan.saved_bytes < 2.5 * x.nbytes  # so no block keeps attention's output
    assert measured.peak_bytes <= plan.peak_bytes


@pytest.mark.parametrize("capability", [80, 90])
def test_packed_saves_compile(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: divmod(capability, 10))
    model, x = Stack(lambda: Residual(32), 2).cuda(), torch.randn(64, 32, device="cuda")
    reference = copy.deepcopy(model)
    reference(x).backward()
    with observe.launched_kernels() as kernels:
        compiled(model, {"save_format": "mxfp8"}, "inductor")(x).backward()
    assert any(tensor.packed for tensor in recut.plans(model)[-1].saved)
    assert worst_error(model, reference) < 0.1
    assert observe.compile_kernels(kernels, capability)
