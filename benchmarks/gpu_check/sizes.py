"""The models and batches for each size of card. They have the widths of Qwen3's models, and fewer layers."""

from __future__ import annotations

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Size:
    """A model and its batch. With `experts`, every layer is routed, and `intermediate` is one expert's width."""

    width: int
    intermediate: int
    heads: int
    key_heads: int
    layers: int
    batch: int
    seq: int
    experts: int = 0
    top_k: int = 0
    is_tied: bool = True
    head_width: int = 128
    vocab: int = 151_936


_DENSE_0_6B = {"width": 1024, "intermediate": 3072, "heads": 16, "key_heads": 8}
_DENSE_1_7B = {"width": 2048, "intermediate": 6144, "heads": 16, "key_heads": 8}
_DENSE_8B = {"width": 4096, "intermediate": 12288, "heads": 32, "key_heads": 8, "is_tied": False}
_MOE_30B = {"width": 2048, "intermediate": 768, "heads": 32, "key_heads": 4, "top_k": 8}
_MOE_HALF = {"width": 1024, "intermediate": 384, "heads": 16, "key_heads": 4, "top_k": 8}

# By the free GiB that they need: the step with no recompute and the FP32 run allocate under 80% of it on the rig.
# No batch has 2**31 logits, past which some of PyTorch's own kernels have gone wrong.
BY_FREE_GIB = {
    6: {
        "dense": Size(**_DENSE_0_6B, layers=8, batch=2, seq=512),
        "moe": Size(**_MOE_HALF, experts=16, layers=4, batch=2, seq=512),
    },
    10: {
        "dense": Size(**_DENSE_0_6B, layers=12, batch=2, seq=1024),
        "moe": Size(**_MOE_HALF, experts=32, layers=4, batch=2, seq=1024),
    },
    21: {
        "dense": Size(**_DENSE_1_7B, layers=8, batch=4, seq=1024),
        "moe": Size(**_MOE_30B, experts=32, layers=4, batch=3, seq=1024),
    },
    37: {
        "dense": Size(**_DENSE_1_7B, layers=12, batch=3, seq=2048),
        "moe": Size(**_MOE_30B, experts=64, layers=4, batch=3, seq=2048),
    },
    70: {
        "dense": Size(**_DENSE_8B, layers=8, batch=4, seq=2048),
        "moe": Size(**_MOE_30B, experts=128, is_tied=False, layers=4, batch=4, seq=2048),
    },
    120: {
        "dense": Size(**_DENSE_8B, layers=12, batch=6, seq=2048),
        "moe": Size(**_MOE_30B, experts=128, is_tied=False, layers=6, batch=6, seq=2048),
    },
}

_TINY = {"width": 32, "heads": 2, "key_heads": 1, "head_width": 16, "vocab": 512, "layers": 3, "batch": 2, "seq": 64}
# Every token takes every expert. Among so few tokens, one that rounding sent elsewhere would outweigh all the noise.
TINY = {"dense": Size(**_TINY, intermediate=96), "moe": Size(**_TINY, intermediate=32, experts=3, top_k=3)}


def for_card(free_bytes: int) -> dict[str, Size] | None:
    """The largest sizes that fit, if any do."""
    return BY_FREE_GIB.get(max((gib for gib in BY_FREE_GIB if gib * GIB <= free_bytes), default=0))
