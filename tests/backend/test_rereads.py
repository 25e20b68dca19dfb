"""Writes through `.data`, between forward and backward, to tensors that a backward with no recompute never reads."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recut
from recut.runtime import rereads
from recut.runtime.replay.samples import SAMPLE_SIZE, Sample
from tests.support import PATHS, Residual, Stack, compiled, worst_error

ROWS, WIDTH = 2048, 16  # the hidden rows take 512 KiB, which is too large to be copied


class Shifted(Residual):
    def __init__(self):
        super().__init__(WIDTH)
        self.register_buffer("buffer", torch.eye(ROWS, 4 * WIDTH))  # so sparse that a sample misses a move
        self.register_buffer("transposed", torch.randn(4 * WIDTH, ROWS).t())
        self.attribute = torch.randn(ROWS, 4 * WIDTH)
        self.weight = nn.Parameter(torch.randn(ROWS, 4 * WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        hidden = self.up(self.norm(x)) + self.buffer + self.transposed + self.attribute + self.weight
        return x + self.down(hidden.tanh())


TARGETS = {
    "buffer": lambda block: block.buffer,
    "transposed buffer": lambda block: block.transposed,
    "attribute": lambda block: block.attribute,
    "large weight": lambda block: block.weight,
    "bias": lambda block: block.up.bias,
    "a norm's bias": lambda block: block.norm.bias,
}
WRITES = {
    "add_": lambda tensor: tensor.data.add_(1),
    "assign": lambda tensor: setattr(tensor, "data", tensor.data + 1),
    "one element": lambda tensor: tensor.data[(3,) * tensor.dim()].add_(1),
    "reorder": lambda tensor: tensor.data.copy_(tensor.data.flip(0)),
}


def pair(make=Shifted, count=2):
    model = Stack(make, count)
    for weight in model.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    return model, copy.deepcopy(model), torch.randn(ROWS, WIDTH)


def is_refused(call, model, reference, write, *inputs):
    """Whether a step with a write after forward raises. If it does not, its gradients must be those of no recompute."""
    for each, module in ((reference, reference), (call, model)):
        module.zero_grad()
        loss = each(*inputs)
        write(module)
        try:
            loss.backward()
        except recut.ReplayError as error:
            assert "through .data" in str(error)
            return True
    assert worst_error(model, reference) <= 1e-4
    return False


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", PATHS)
def test_a_write_is_refused_or_harmless(path, compiler):
    model, reference, x = pair()
    call, refused = compiled(model, PATHS[path], compiler), set()
    for target, find in TARGETS.items():
        original = find(model.blocks[0]).detach().clone()
        for name, write in WRITES.items():
            if is_refused(call, model, reference, lambda module: write(find(module.blocks[0])), x):  # noqa: B023
                refused.add((target, name))
            for module in (model, reference):  # or the writes would add up until tanh has no gradient left
                find(module.blocks[0]).data.copy_(original)
            assert not is_refused(call, model, reference, lambda module: None, x)
    if (path, compiler) != ("budget", "inductor"):  # whose lowest peak saves the sum, and so rereads none of them
        assert {("buffer", "add_"), ("buffer", "assign"), ("buffer", "one element"), ("bias", "add_")} <= refused


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=str)
def test_blocks_that_are_compiled_one_by_one(options):
    model, reference, x = pair()
    for block in recut.apply(model, **options).blocks:
        block.compile(backend="recut", options={"compiler": "eager"})
    for _ in range(2):
        assert not is_refused(model, model, reference, lambda module: None, x)
    loss = model(x)
    model.blocks[0].buffer.data.add_(1)
    with pytest.raises(recut.ReplayError):
        loss.backward()


def test_an_input_and_an_output():
    class Returning(Residual):
        def forward(self, x, shift):
            hidden = self.up(x) + 1
            return recut.checkpoint(lambda rows: self.down((rows + shift).tanh()).square().mean(), hidden), hidden

    call = compiled(Returning(WIDTH))
    for written in ("input", "output"):
        shift = torch.randn(2 * ROWS, 4 * WIDTH)[ROWS:]
        loss, hidden = call(torch.randn(ROWS, WIDTH), shift)
        (shift if written == "input" else hidden).data.add_(1)
        with pytest.raises(recut.ReplayError, match=r"\(2048, 64\)"):
            loss.backward()


def test_the_bias_of_a_head_whose_tiles_backward_computes_again():
    class Head(nn.Linear):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x), labels, reduction="none")

    head = Head(WIDTH, 512)
    losses = compiled(head, {"rewrites": ["tile_loss"]})(torch.randn(256, WIDTH), torch.randint(512, (256,)))
    assert recut.plans(head)[-1].rewrites
    head.bias.data.normal_()
    with pytest.raises(recut.ReplayError, match=r"\(512,\)"):
        losses.sum().backward()


@pytest.mark.parametrize(("pack", "expected"), [(torch.clone, False), (torch.detach, True)])
def test_under_hooks_on_saved_tensors(pack, expected):
    model, reference, x = pair()
    call = compiled(model, PATHS["region"])

    def hooked(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return call(x)

    assert is_refused(hooked, model, reference, lambda module: module.blocks[0].buffer.data.add_(1), x) == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_a_checksum_shows_one_element_in_any_layout(dtype):
    base = torch.zeros(40, 33, dtype=dtype)
    for view in (base, base.t(), base[1:], base[1:, ::2], base[2, 2], base[2].expand(3, 33)):
        before = rereads._checksum(view)
        base[2, 2] = 1
        assert len(before) <= SAMPLE_SIZE and not torch.equal(rereads._checksum(view), before)
        base.zero_()
        assert torch.equal(rereads._checksum(view), before)


def test_each_backward_of_a_retained_graph_is_checked():
    model, _, x = pair()
    loss = compiled(model, PATHS["region"])(x)
    loss.backward(retain_graph=True)
    model.blocks[1].buffer.data.add_(1)
    with pytest.raises(recut.ReplayError):
        loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.slow
def test_a_graph_from_the_cache_is_checked_too():
    model, reference, x = pair()
    compiled(model, PATHS["region"], "inductor")(x).backward()
    torch.compiler.reset()
    call = compiled(model, PATHS["region"], "inductor")
    with mock.patch("recut.backend.compile.find_rereads", side_effect=AssertionError("partitioned again")):
        assert is_refused(call, model, reference, lambda module: module.blocks[0].buffer.data.add_(1), x)


@pytest.mark.parametrize(("has_bias", "samples"), [(False, 0), (True, 2)])
def test_matrices_cost_nothing_and_biases_share_two_samples_that_end_with_backward(has_bias, samples):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, has_bias), nn.Tanh(), nn.Linear(WIDTH, WIDTH, has_bias), nn.Tanh())

    def take(data):
        taken.append(weakref.ref((sample := Sample.of(data)).values))
        return sample

    model, taken = Stack(block, 4), []
    with mock.patch.object(rereads, "Sample", mock.Mock(of=take)):
        loss = compiled(model, PATHS["region"])(torch.randn(8, WIDTH, requires_grad=True))
    loss.backward()
    gc.collect()
    assert recut.plans(model)[-1].replay_flops and [values() for values in taken] == [None] * samples


def test_a_hook_may_pack_a_save_away_after_forward():
    def shifted(x, offset):
        return (x + offset).tanh().sin()

    x, offset = torch.randn(8, requires_grad=True), torch.randn(8)
    result = compiled(shifted, {"budget": "min"})(x * 1, offset)
    for handle in result.grad_fn._raw_saved_tensors:
        handle.register_hooks(lambda tensor: [tensor.clone()], lambda packed: packed[0])
    gradients = [torch.autograd.grad(loss.sum(), x) for loss in (result, shifted(x, offset))]
    torch.testing.assert_close(*gradients)
