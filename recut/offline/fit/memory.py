"""What one GPU holds besides the step's activations: weights, gradients, optimizer state and a reserve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from recut.offline.fit.job import Job, Optimizer, Sharding

_CONTEXT_BYTES = 3 << 28  # for the CUDA context and its kernels, and as much again for NCCL
_LARGEST_CONTEXT = 16  # one part in this many of the card, which only a scaled-down size reaches
_SMALLEST_8BIT = 4096  # bitsandbytes keeps FP32 state for a tensor with fewer elements
_BLOCK_8BIT = 256  # elements that share one FP32 scale


@dataclass(frozen=True)
class Weight:
    """One parameter."""

    path: str
    elements: int
    bytes: int
    is_trained: bool  # it gets a gradient, and so has optimizer state
    is_split: bool  # it holds only this GPU's experts

    def shards(self, job: Job) -> int:
        """Among how many GPUs FSDP divides it, its gradient and its optimizer state."""
        return self.replicas(job) if job.sharding is Sharding.FSDP else 1

    def replicas(self, job: Job) -> int:
        """How many GPUs compute with it."""
        return job.gpus // job.ep if self.is_split else job.gpus


@dataclass(frozen=True)
class TrainingState:
    """One GPU's share of what lasts from step to step."""

    weight_bytes: int  # with the model's buffers
    gradient_bytes: int
    optimizer_bytes: int
    bucket_bytes: int  # DDP's copy of the gradients


def training_state(job: Job, weights: Sequence[Weight], buffer_bytes: int) -> TrainingState:
    """What a job keeps for these weights."""
    trained = [weight for weight in weights if weight.is_trained]
    return TrainingState(
        weight_bytes=math.ceil(sum(weight.bytes / weight.shards(job) for weight in weights)) + buffer_bytes,
        gradient_bytes=math.ceil(sum(weight.bytes / weight.shards(job) for weight in trained)),
        optimizer_bytes=math.ceil(sum(_state_bytes(job.optimizer, weight) / weight.shards(job) for weight in trained)),
        bucket_bytes=sum(weight.bytes for weight in trained if weight.replicas(job) > weight.shards(job)),
    )


def _state_bytes(optimizer: Optimizer, weight: Weight) -> int:
    if optimizer is not Optimizer.ADAMW_8BIT:
        return weight.bytes * {Optimizer.ADAMW: 2, Optimizer.SGD_MOMENTUM: 1, Optimizer.SGD: 0}[optimizer]
    if weight.elements < _SMALLEST_8BIT:
        return 2 * 4 * weight.elements
    return 2 * (weight.elements + 4 * math.ceil(weight.elements / _BLOCK_8BIT))


def usable_bytes(job: Job) -> int:
    """How much of the card tensors may take. The context's size is an allowance, and was not measured."""
    card = job.card
    context_bytes = min(_CONTEXT_BYTES, card.memory_bytes // _LARGEST_CONTEXT) * (2 if job.gpus > 1 else 1)
    share_bytes = int(card.memory_bytes * job.share.percent_of(card.device) / 100)
    return max(0, share_bytes - (context_bytes if card.device == "cuda" else 0))
