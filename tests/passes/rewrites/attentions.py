"""Attention as real models write it, and near misses."""

import torch
import torch.nn.functional as F
from torch import nn


def causal(query):
    return torch.ones(query.shape[2], query.shape[2], dtype=torch.bool, device=query.device).tril()


def repeated(keys, query):
    return keys[:, :, None].expand(-1, -1, query.shape[1] // keys.shape[1], -1, -1).flatten(1, 2)


def scores(q, k):
    return (q @ repeated(k, q).mT / 3).masked_fill(~causal(q), -torch.inf)


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def biased(q, k, v):
    slopes = torch.arange(q.shape[1], device=q.device, dtype=q.dtype)[None, :, None, None] / 16
    bias = (slopes * torch.arange(q.shape[2], device=q.device) / 16).masked_fill(~causal(q), -torch.inf)
    return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), bias.to(q.dtype))


def rotated(x):
    angles = torch.arange(x.shape[2], device=x.device, dtype=torch.float32)[:, None]
    first, second = F.rms_norm(x, x.shape[-1:]).chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


def linear(q, k, v):
    """In two chunks, with a state between them."""
    (early, late), k, v = q.sigmoid().chunk(2, 2), repeated(k, q).sigmoid().chunk(2, 2), repeated(v, q).chunk(2, 2)
    within = [(query @ key.mT).tril() @ value for query, key, value in zip((early, late), k, v, strict=True)]
    return torch.cat([within[0], within[1] + late @ (k[0].mT @ v[0])], 2) / 64


# Each way from queries, keys and values to a result, and whether one loop over heads holds all of it.
ATTENTIONS = {
    "fused": (fused, True),
    "masked": (lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), causal(q)), True),
    "biased": (biased, True),
    "rotated": (lambda q, k, v: fused(rotated(q), rotated(k), v), True),
    "written out": (lambda q, k, v: scores(q, k).softmax(-1) @ repeated(v, q), True),
    "linear": (linear, True),
    "talking heads": (lambda q, k, v: (scores(q, k).softmax(-1).cumsum(1) / 4) @ repeated(v, q), False),
    "shared normaliser": (lambda q, k, v: scores(q, k).clamp(min=-9).softmax(1) @ repeated(v, q) / 16, False),
}


class Attention(nn.Module):
    def __init__(self, attend=fused, heads=8, key_heads=4, width=16, head_width=8):
        super().__init__()
        self.q, self.out = nn.Linear(width, heads * head_width), nn.Linear(heads * head_width, width)
        self.k, self.v = (nn.Linear(width, key_heads * head_width, bias=False) for _ in range(2))
        self.attend, self.head_width = attend, head_width

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
