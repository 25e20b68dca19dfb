"""What the examples share: a small routed model's shape, its batches, a training loop and a comparison."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from benchmarks.model import Shape

SHAPE = Shape(blocks=2, width=32, heads=2, experts=4, top_k=2, vocab=64, batch=4, seq=32)
STEPS = 3

Prepare = Callable[[Any], Any]
History = list[dict[str, Tensor]]


def batch(*seed: int, shape: Shape = SHAPE) -> tuple[Tensor, Tensor]:
    """Random tokens and targets."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    tokens, targets = (torch.randint(shape.vocab, (shape.batch, shape.seq), generator=generator) for _ in range(2))
    return tokens, targets


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """This rank's gradients, and its buffers, which hold the routers' metrics."""
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    tensors = gradients | dict(model.named_buffers())
    return {name: (it.to_local() if isinstance(it, DTensor) else it).detach().clone() for name, it in tensors.items()}


def fit(model: nn.Module, step: Callable[[int], object], optimizer: torch.optim.Optimizer | None = None) -> History:
    """Trains for a few steps. `step` runs forward and backward."""
    optimizer, history = optimizer or torch.optim.SGD(model.parameters(), lr=0.05), []
    for index in range(STEPS):
        optimizer.zero_grad()
        step(index)
        history.append(snapshot(model))
        optimizer.step()
    return history


def worst_error(got: History, expected: History) -> float:
    """The largest relative difference in any gradient or metric of any step."""
    errors = [torch.zeros((), dtype=torch.float64)]
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            difference = (ours[name] - tensor).abs().double().norm()
            errors.append(difference / tensor.abs().double().norm().clamp(min=1e-6))
    return torch.stack(errors).max().item()


def compare(train: Callable[[Prepare], History], prepare: Prepare) -> None:
    """Trains without recompute and then with it, and prints the difference. Under torchrun, on every rank."""
    if is_rank := "RANK" in os.environ:
        dist.init_process_group("gloo")
    expected = train(lambda model: model)
    error = worst_error(train(prepare), expected)
    print(f"rank {os.environ.get('RANK', 0)}: over the whole run, gradients and metrics differ by {error:.1e}")
    if is_rank:
        dist.destroy_process_group()
