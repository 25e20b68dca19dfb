"""Checks of a replay that need a real GPU's habits: capture as a CUDA graph, and atomic adds in no fixed order."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import recut
from benchmarks.gpu_check.processes import SKIPPED, Result, verdict
from tests.support import Count, Residual, Stack, worst_error

WIDTH = 64
ADDENDS = 16  # the rows that are added into one, as the experts' are for a token
SETTINGS = {"scale": 1.0}  # the inside of a global container, which a replay does not restore


class Adding(Residual):
    """Sums neighbouring rows with atomic adds, and saves what comes of the sums."""

    def forward(self, x: Tensor) -> Tensor:
        index = torch.arange(len(x), device=x.device) // ADDENDS
        zeros, rows = x.new_zeros(len(x) // ADDENDS, WIDTH), super().forward(x)
        sums = zeros.index_add(0, index, rows) + zeros.scatter_add(0, index[:, None].expand_as(x), rows.tanh())
        return super().forward(x + sums.tanh()[index])


class Scaled(Residual):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * torch.tensor(SETTINGS["scale"], device=x.device))


def _pair(
    make: Callable[[], nn.Module], dtype: torch.dtype = torch.float32, capture: bool = False
) -> tuple[nn.Module, nn.Module]:
    """A model that replays each block, in a wrapper unless it is to `capture`, and its copy with no recompute."""
    torch.manual_seed(0)
    plain = Stack(make).to("cuda", dtype)
    return recut.apply(copy.deepcopy(plain), policy="per_block", capture=capture), plain


def _matmuls(model: nn.Module, x: Tensor) -> int:
    with Count() as count:
        model(x).backward()
    model.zero_grad()
    return count.matmuls


def _captured(model: nn.Module, x: Tensor) -> Callable[[], None]:
    """A step as a CUDA graph, by PyTorch's recipe. Each replay reads `x`, and overwrites the gradients."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            model(x).backward()
            model.zero_grad()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        model(x).backward()
    return graph.replay


def _uncaptured(model: nn.Module, x: Tensor) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        model(x).backward()

    return step


def cuda_graph(dropout: float, is_gpu: bool, capture: bool = False) -> Result:
    """A CUDA graph of a step that replays gives a plain step's gradients, on inputs that it never saw."""

    def block() -> nn.Module:
        return nn.Sequential(Residual(WIDTH), nn.Dropout(dropout), nn.LayerNorm(WIDTH), nn.Tanh())

    wrapped, plain = _pair(block, capture=capture)
    x = torch.randn(256, WIDTH, device="cuda")
    steps = [(_captured if is_gpu else _uncaptured)(model, x) for model in (plain, wrapped)]
    errors = []
    for seed in range(3):
        x.normal_()
        for step in steps:
            torch.manual_seed(seed)
            step()
        errors.append(worst_error(wrapped, plain))
    problems = [f"a gradient is off by {error:.2%}" for error in errors if not error <= 1e-4][:1]
    if _matmuls(wrapped, x) <= _matmuls(plain, x):
        problems.append("nothing was replayed")
    problems += [note for plan in recut.plans(wrapped) for note in plan.notes]  # why a block was not captured
    if not is_gpu and not problems:
        return {"status": SKIPPED, "reason": "the rig cannot capture, so the steps ran uncaptured"}
    return {"gradient_error": max(errors), "gradient_tolerance": 1e-4} | verdict(problems)


def atomic_adds(dtype: torch.dtype, is_gpu: bool) -> Result:
    """Steps whose replays differ from forward in their last bits raise no `ReplayError`, which would fail the row."""
    wrapped, plain = _pair(lambda: Adding(WIDTH), dtype)
    rows, count, varying = (65536, 20, 0) if is_gpu else (256, 2, 0)
    for _ in range(count):
        x = torch.randn(rows, WIDTH, device="cuda", dtype=dtype)
        with torch.no_grad():
            varying += not torch.equal(plain.blocks[0](x), plain.blocks[0](x))
        wrapped(x).backward()
    torch.cuda.synchronize()
    if _matmuls(wrapped, x) <= _matmuls(plain, x):
        return verdict(["nothing was replayed"])
    if not varying:
        return {"status": SKIPPED, "reason": "atomic adds are repeatable here, so no alarm was provoked"}
    return {"steps": count, "steps_that_varied": varying} | verdict([])


def changed_global() -> Result:
    """A replay raises `ReplayError` if it reads another number than forward did, and only then."""
    wrapped, _ = _pair(lambda: Scaled(WIDTH))
    x = torch.randn(256, WIDTH, device="cuda")
    wrapped(x).backward()
    loss = wrapped(x)
    SETTINGS["scale"] *= 1.5
    try:
        loss.backward()
    except recut.ReplayError as error:
        return {"message": str(error)} | verdict([])
    return verdict(["backward raised no ReplayError"])
