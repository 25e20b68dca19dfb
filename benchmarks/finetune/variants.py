"""Sets a fine-tuning model up to recompute, with recut or as trainers do without it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import recut
from benchmarks.finetune.jobs import IGNORED, Job

PEERS = ("none", "checkpointing", "empty_mode", "specialist", "tiled_specialist")
ROOMY = "1TiB"
LOSS_TILES = 16
MLP_TILES = 8


def recut_options(variant: str, job: Job) -> dict[str, Any]:
    """Returns the options that a variant gives to `recut.apply`. A peer has none."""
    if variant in PEERS:
        return {}
    kind, _, setting = variant.partition("=")
    if kind not in ("recut", "uncaptured") or not setting:
        raise ValueError(f"unknown variant {variant!r}. The choices are {', '.join(PEERS)}, recut=X and uncaptured=X.")
    named = {"per_block": {"policy": "per_block"}, "roomy": {"budget": ROOMY}, "sized": {"budget": job.budget}}
    options = {"outputs": ["loss"], **named.get(setting, {"budget": setting})}
    return options | {"capture": False} if kind == "uncaptured" else options


def set_up(model: nn.Module, variant: str, job: Job) -> Callable[..., Tensor]:
    """Sets a model up in place, and returns a call that takes a batch's keywords and gives the loss."""
    base = model.get_base_model()
    if options := recut_options(variant, job):
        recut.apply(model, **options)
    elif variant != "none":
        base.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in base.model.layers:
        if variant == "empty_mode":
            layer.forward = functools.partial(_under_empty_mode, layer.forward)
        elif variant == "tiled_specialist":
            layer.mlp.forward = functools.partial(_in_tiles, layer.mlp.forward)
    if variant in ("specialist", "tiled_specialist"):
        return functools.partial(_specialist_loss, base)
    return lambda **batch: model(**batch).loss


def _specialist_loss(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Tensor:
    """Sends only the labelled rows through the head, a checkpointed tile at a time."""

    def tile_loss(rows: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(rows).float(), targets, reduction="sum")

    hidden, targets = model.model(input_ids=input_ids).last_hidden_state[:, :-1], labels[:, 1:]
    is_labelled = targets != IGNORED
    hidden, targets = hidden[is_labelled], targets[is_labelled]
    tiles = zip(hidden.chunk(LOSS_TILES), targets.chunk(LOSS_TILES), strict=True)
    return sum(checkpoint(tile_loss, *tile, use_reentrant=False) for tile in tiles) / len(targets)


def _in_tiles(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Runs an MLP or a routed layer on one checkpointed part of the sequence at a time."""
    tiles = hidden.chunk(MLP_TILES, dim=1)
    return torch.cat([checkpoint(forward, tile.contiguous(), use_reentrant=False) for tile in tiles], dim=1)


class _EmptyMode(TorchDispatchMode):
    """This mode does nothing, so its cost is the floor for anything that sees each operator in Python."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # as a wrapper's mode does

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def _under_empty_mode(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _EmptyMode():
        return forward(*args, **kwargs)
