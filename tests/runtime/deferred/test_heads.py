"""Which products are taken for heads, and which are left alone."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import recut
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import LOSSES, VOCAB, WIDTH, Language, batch, cross_entropy, forms
from tests.runtime.deferred.support import Ending, assert_matches, scaled_step, set_up
from tests.runtime.paths import compile_blocks
from tests.support import Count, Residual, worst_error


@pytest.mark.parametrize("head", ["linear", "tied", "functional", "frozen"])
def test_each_kind_of_head_takes_one_loop(head):
    assert assert_matches(model := Language(head=head)) == 1
    assert forms(model, "tile_loss") == ["makes the head's gradients in forward"]


def test_a_hook_on_the_head_sees_a_plain_tensor():
    model, seen = Language(), []
    model.head.register_forward_hook(lambda module, args, result: seen.append(type(result)))
    assert assert_matches(model) == 0 and set(seen) == {torch.Tensor}


def test_a_backward_hook_on_the_head_gets_the_logits_gradient():
    model, seen = Language(), []
    model.head.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    assert_matches(model)
    torch.testing.assert_close(seen[-1], seen[-2])


class Projected(Language):
    """A product that is as wide as a head comes before block number `position`."""

    def __init__(self, position):
        super().__init__()
        self.position, self.project = position, nn.Linear(2, WIDTH)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            x = block(self.project(x[..., :2]).tanh() if number == self.position else x)
        return self.loss(self.head(x), labels)


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("options", [{"budget": "min"}, {"policy": "none", "rewrites": "tile_loss"}], ids=str)
def test_only_a_product_after_the_last_block_stays_deferred(position, options):
    reference = copy.deepcopy(model := Projected(position))
    for block in set_up(model, **options).blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    for one in (reference, model):
        with Count() as count:
            scaled_step(one)
    assert worst_error(model, reference) <= 1e-5 and count.ops["tiled"] == 1


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_head_follows_blocks_that_ran_inside_a_graph(is_frozen):
    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Residual(WIDTH) for _ in range(2))

        def forward(self, x):
            return self.blocks[1](self.blocks[0](x))

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.backbone, self.head = nn.Linear(2, WIDTH), Backbone(), nn.Linear(WIDTH, VOCAB)

        def forward(self, tokens, labels):
            return cross_entropy(
                self.head(self.backbone(self.project(torch.stack([tokens, labels], -1) / 300))), labels
            )

    model = Whole()
    model.backbone.requires_grad_(not is_frozen)
    reference = copy.deepcopy(model)
    set_up(model).backbone.compile(backend="recut", options={"compiler": "eager"}, fullgraph=True)
    for one in (reference, model):
        scaled_step(one)
    assert worst_error(model, reference) <= 1e-5
    assert [path for _, path, _ in recut.plans(model)[-1].rewrites] == ["head"]


def test_with_compiled_blocks():
    assert assert_matches(compile_blocks(Language(), broken=False)) == 1


class Scaled(nn.Linear):
    """A head that reads another of its weights after the product."""

    def __init__(self):
        super().__init__(WIDTH, VOCAB)
        self.scale = nn.Parameter(torch.rand(VOCAB))

    def forward(self, x):
        return super().forward(x) * self.scale


def sharded(own_unit, name):
    model = Language(LOSSES[name][0])
    model.head = Scaled()
    reference = copy.deepcopy(model)
    set_up(model)
    for module in (*model.blocks, *([model.head] if own_unit else ()), model):
        fully_shard(module)
    for length in (35, 36):
        (reference(*batch(length)) / 2).backward()
    for _ in range(2):
        model.zero_grad()
        model(*batch(35 + dist.get_rank())).backward()
        for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(weight.grad.full_tensor(), expected.grad, rtol=1e-4, atol=1e-5)
    assert bool(forms(model, "tile_loss")) == (LOSSES[name][1] is not None)


CASES = [("sharded", False, "plain"), *(("sharded", True, it) for it in ("plain", "preference", "running sum"))]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


ENDINGS_WITH_NO_STORAGE = {
    "sparse": lambda model, hidden, labels: F.cross_entropy(model.head(hidden.relu().to_sparse()), labels),
    "vmap": lambda model, hidden, labels: torch.vmap(lambda rows: F.cross_entropy(model.head(rows), labels))(
        torch.stack([hidden, 2 * hidden])
    ).sum(),
}


@pytest.mark.parametrize("ending", ENDINGS_WITH_NO_STORAGE)
def test_a_head_whose_input_has_no_storage_is_left_alone(ending):
    assert assert_matches(Ending(ENDINGS_WITH_NO_STORAGE[ending])) == 0
