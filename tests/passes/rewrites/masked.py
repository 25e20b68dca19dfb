"""A layer of attention under a mask that a test makes."""

import torch
import torch.nn.functional as F
from torch import nn


class MaskedAttention(nn.Module):
    def __init__(self, make_mask, queries=slice(None)):
        super().__init__()
        self.project, self.make_mask, self.queries = nn.Linear(8, 24), make_mask, queries

    def forward(self, x, given):
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        keys = torch.arange(x.shape[1], device=x.device)
        mask = self.make_mask(keys[self.queries, None], keys[None], given)
        return F.scaled_dot_product_attention(query[:, :, self.queries], key, value, mask).square().mean()
