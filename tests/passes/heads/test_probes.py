"""A tiled loss equals a whole one at its edges, in a graph and in uncompiled code."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import recut
from tests.passes.rewrites.heads import LOSSES, VOCAB, Language, batch, cross_entropy
from tests.support import Count, assert_same_step, compiled


def masked_mean(logits, labels):
    """The mask multiplies, so with no labels its gradients are NaN."""
    mask = labels.flatten() >= 0
    return (cross_entropy(logits, labels.clamp(min=0), reduction="none") * mask).sum() / mask.sum()


def guarded(logits, labels):
    count = (labels >= 0).sum()
    return torch.where(count > 0, cross_entropy(logits, labels, reduction="sum") / count, 0)


OWN_LOSSES = {
    "multiplied by a mask": masked_mean,
    "guarded": guarded,
    "banned tokens": lambda x, y: cross_entropy(x.masked_fill(torch.arange(VOCAB) % 9 == 1, -20), y),
    "picked": lambda x, y: x.gather(-1, y.clamp(min=0)[..., None]).mean(),
    "rectified": lambda x, y: cross_entropy((x - 0.5).relu(), y),
    "halves swapped": lambda x, y: cross_entropy(torch.cat(x.chunk(2, -1)[::-1], -1), y),
}
SHARED = ("plain", "divisor", "shifted", "smoothed", "class weights", "z-loss", "padded vocabulary", "classes second")
EDGE_LOSSES = {name: LOSSES[name][0] for name in SHARED} | OWN_LOSSES
UNCOMPILED = ("plain", "divisor", "smoothed", "class weights", "banned tokens", "multiplied by a mask")


def tiled(model, way, **settings):
    if way == "uncompiled":
        return recut.apply(model, policy="none", rewrites="tile_loss")
    return compiled(model, {"rewrites": "tile_loss"}, way, **settings)


@pytest.mark.parametrize(
    ("way", "name"),
    [
        *(("eager", name) for name in EDGE_LOSSES),
        *(("uncompiled", name) for name in UNCOMPILED),
        ("inductor", "divisor"),
    ],
)
def test_any_scale_with_or_without_labels(way, name):
    reference = copy.deepcopy(model := Language(EDGE_LOSSES[name], "biased"))
    call, (tokens, labels) = tiled(model, way), batch()
    with Count() as count:
        call(tokens, labels).backward()
    assert count.ops["tiled"] and not count.ops["_local_scalar_dense"]
    for given in (labels, torch.full_like(labels, -100)):
        for scale in (1, 0, math.inf, -math.inf, math.nan):
            assert_same_step(call, model, reference, (tokens, given), scale)


@pytest.mark.parametrize("way", ["eager", "uncompiled"])
def test_an_infinite_scale_spoils_the_zeros_of_a_product(way):
    model = Language()
    model.head.weight.data.zero_()
    reference = copy.deepcopy(model)
    assert_same_step(tiled(model, way), model, reference, batch(), math.inf)
    assert not model.blocks[0].up.weight.grad.isfinite().any()


@pytest.mark.parametrize("way", ["eager", "uncompiled"])
def test_an_empty_batch(way):
    class Selecting(Language):
        def forward(self, tokens, labels):
            hidden, kept = self.blocks[1](self.blocks[0](self.embed(tokens))), labels >= 0
            return F.cross_entropy(self.head(hidden[kept]), labels[kept])

    reference = copy.deepcopy(model := Selecting())
    call, (tokens, labels) = tiled(model, way), batch()
    for inputs in ((tokens, labels), (tokens, torch.full_like(labels, -100)), (tokens[:0], labels[:0])):
        assert_same_step(call, model, reference, inputs)


@pytest.mark.parametrize("way", ["eager", "uncompiled"])
@pytest.mark.parametrize("name", ["plain", "smoothed", "classes second", "class weights"])
def test_a_label_out_of_range_is_the_same_error(way, name):
    reference = copy.deepcopy(model := Language(EDGE_LOSSES[name]))
    call, (tokens, labels) = tiled(model, way), batch()
    for labels[2, 3] in (VOCAB, -1):
        with pytest.raises(IndexError) as expected:
            reference(tokens, labels)
        with pytest.raises(IndexError, match=str(expected.value)):
            call(tokens, labels)
    assert_same_step(call, model, reference, batch())
