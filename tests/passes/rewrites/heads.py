"""Heads and losses as real models write them, and near misses that must not be tiled as they are."""

import torch
import torch.nn.functional as F
from torch import nn

import recut
from recut.passes.rewrites.tile_loss import IN_FORWARD, REPLAYED
from tests.support import Residual

VOCAB, WIDTH = 300, 16


def cross_entropy(logits, labels, **settings):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **settings)


def log_probabilities(logits, labels):
    return logits.float().log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


def preference(logits, labels):
    chosen, rejected = log_probabilities(logits[:, :-1], labels[:, 1:]).sum(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


class Offset(Clip):
    @staticmethod
    def backward(ctx, gradient):
        return 1e-4 - gradient


def matching(logits, labels, first):
    """A loss with a one-hot mask of its own, whose columns are numbered from `first`."""
    return (
        (logits.log_softmax(-1) * ((labels + first)[..., None] == torch.arange(VOCAB, device=labels.device) + first))
        .sum(-1)
        .mean()
    )


def numbered(logits, labels):
    """Half the labels are out of range by a multiple of 2**32, and must match no column."""
    far = labels + (labels % 2 << 32)
    return (logits.log_softmax(-1) * (far[..., None] == torch.arange(VOCAB, device=labels.device))).sum(-1).mean()


# Each loss, and the form that a graph takes for it.
LOSSES = {
    "plain": (cross_entropy, IN_FORWARD),
    "shifted": (lambda x, y: cross_entropy(x[:, :-1].contiguous(), y[:, 1:]), IN_FORWARD),
    "last rows": (lambda x, y: cross_entropy(x[:, -20:], y[:, -20:]), IN_FORWARD),
    "smoothed": (lambda x, y: cross_entropy(x, y, label_smoothing=0.1), IN_FORWARD),
    "class weights": (lambda x, y: cross_entropy(x, y, weight=torch.arange(1.0, VOCAB + 1)), IN_FORWARD),
    "divisor": (lambda x, y: cross_entropy(x, y, reduction="sum") / (y >= 0).sum(), IN_FORWARD),
    "masked mean": (lambda x, y: (cross_entropy(x, y, reduction="none") * (y.flatten() % 2)).mean(), IN_FORWARD),
    "soft cap": (lambda x, y: cross_entropy(2 * torch.tanh(x / 2), y), IN_FORWARD),
    "z-loss": (lambda x, y: cross_entropy(x, y) + 0.01 * x.float().logsumexp(-1).square().mean(), IN_FORWARD),
    "penalty": (lambda x, y: cross_entropy(x, y) + x.square().mean(), IN_FORWARD),
    "padded vocabulary": (lambda x, y: cross_entropy(x[..., :250], y % 250), IN_FORWARD),
    "classes second": (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), IN_FORWARD),
    "indexed": (lambda x, y: -x.flatten(0, 1).log_softmax(-1)[torch.arange(y.numel()), y.flatten()].mean(), IN_FORWARD),
    "one-hot": (numbered, IN_FORWARD),
    "one-hot past FP32": (lambda x, y: matching(x, y, 2**30), IN_FORWARD),
    "root of the loss": (lambda x, y: cross_entropy(x, y).sqrt(), IN_FORWARD),
    "with accuracy": (lambda x, y: cross_entropy(x, y) + (x.argmax(-1) == y).float().mean(), IN_FORWARD),
    "entropy": (lambda x, y: (x.softmax(-1) * x.log_softmax(-1)).sum(-1).mean(), IN_FORWARD),
    "preference": (preference, REPLAYED),
    "ratio of sums": (lambda x, y: cross_entropy(x, y) / x.logsumexp(-1).mean(), REPLAYED),
    "clipped gradient": (lambda x, y: cross_entropy(Clip.apply(x), y), REPLAYED),
    "offset gradient": (lambda x, y: cross_entropy(Offset.apply(x), y), REPLAYED),
    "softmax over tokens": (lambda x, y: cross_entropy(x.softmax(1), y), None),
    "centred over tokens": (lambda x, y: cross_entropy(x - x.mean((0, 1)), y), None),
    "scaled by its total": (lambda x, y: cross_entropy(x / x.abs().mean(), y), None),
    "two shifts": (lambda x, y: cross_entropy(x[:, 1:] - x[:, :-1], y[:, 1:]), None),
    "every other token": (lambda x, y: cross_entropy(x[:, ::2], y[:, ::2]), None),
    "tokens reordered": (lambda x, y: cross_entropy(x.transpose(0, 1), y.T), None),
    "running sum": (lambda x, y: cross_entropy(x.cumsum(1), y), None),
}


class Language(nn.Module):
    """`head` is "linear", "biased", "tied", "functional" or "frozen"."""

    def __init__(self, loss=cross_entropy, head="linear"):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCAB, WIDTH), nn.ModuleList(Residual(WIDTH) for _ in range(2))
        self.head = None if head == "functional" else nn.Linear(WIDTH, VOCAB, bias=head == "biased")
        self.loss = loss
        nn.init.normal_(self.embed.weight, std=0.3)
        if head == "tied":
            self.head.weight = self.embed.weight
        if head == "frozen":
            self.head.requires_grad_(False)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.loss(self.head(x) if self.head else x @ self.embed.weight.T, labels)


def batch(length=35, count=4):
    tokens, labels = torch.randint(VOCAB, (2, count, length), generator=torch.Generator().manual_seed(length))
    return tokens.clone(), labels.masked_fill(tokens % 7 == 0, -100)


def forms(model, rewrite):
    """The forms of one rewrite that the model's latest plan takes."""
    taken = recut.plans(model)[-1].rewrites
    return [description.partition(", in ")[0] for name, _, description in taken if name == rewrite]
