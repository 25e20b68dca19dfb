"""The checks, and the rows of each."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Compiled(enum.Enum):
    """What `torch.compile` is given."""

    NOTHING = enum.auto()
    LAYERS = enum.auto()
    WHOLE = enum.auto()


class SetUp(str, enum.Enum):
    """How a model recomputes. Those after the first two are `recut.apply`'s."""

    PLAIN = "no recompute"
    STOCK = "stock checkpointing"
    AUTO = "auto"
    TIGHT = "tight"
    OFFLOAD = "per_block, offload"
    TIGHT_OFFLOAD = "tight, offload"


class Check(NamedTuple):
    """Rows that can share a process. With a `model`, which names a size, they are set-ups of a training step."""

    rows: tuple[str, ...]
    model: str | None = None
    compiled: Compiled = Compiled.NOTHING


_ALL = tuple(set_up.value for set_up in SetUp)
# A budget offloads nothing from a compiled layer, or from an MoE whose peak is mostly gradients.
_COMMON = tuple(set_up.value for set_up in SetUp if set_up is not SetUp.TIGHT_OFFLOAD)
# The quickest come first, so that a slow compiler costs only compiled rows.
CHECKS = {
    "dense": Check(_ALL, "dense"),
    "moe": Check(_COMMON, "moe"),
    "values": Check(("atomic adds, FP32", "atomic adds, BF16", "a changed global")),
    "cuda-graph": Check(("no dropout", "dropout", "dropout, captured blocks")),
    "dense-compiled": Check(_COMMON, "dense", Compiled.LAYERS),
    "moe-compiled": Check(_COMMON, "moe", Compiled.LAYERS),
    "one-graph": Check((SetUp.OFFLOAD.value,), "dense", Compiled.WHOLE),
}
