"""Test doubles for what only a GPU has: kernels that are not deterministic, and memory that is never the same twice."""

import contextlib
import ctypes
import itertools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recut.compat.modes import without_dispatch_modes

_GENERATORS = [torch.Generator()]  # in a global container, which no wrapper rewinds


@contextlib.contextmanager
def repeatable():
    """Makes the kernels here vary in the same way as in any other such context."""
    _GENERATORS[0].manual_seed(0)
    yield


@contextlib.contextmanager
def from_the_start():
    """Makes the kernels' noise and the elements that are sampled independent of the tests that ran before."""
    with repeatable(), mock.patch("recut.runtime.replay.samples._PHASES", itertools.count()):
        yield


class _LastBits(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with without_dispatch_modes():
            steps = torch.randint(-1, 2, x.shape, generator=_GENERATORS[0], device="cpu").to(x.device)
        return torch.where(steps == 0, x, torch.nextafter(x, x + steps * x.abs()))

    @staticmethod
    def backward(ctx, grad):
        return grad


class _InAnyOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx, terms):
        ctx.shape = terms.shape
        with without_dispatch_modes():
            order = torch.randperm(terms.shape[-1], generator=_GENERATORS[0], device="cpu").tolist()
        return sum(terms[..., index] for index in order)

    @staticmethod
    def backward(ctx, grad):
        return grad[..., None].expand(ctx.shape)


@torch.compiler.disable
def last_bits(x):
    """Moves two thirds of the elements to a neighbouring float."""
    return _LastBits.apply(x)


@torch.compiler.disable
def in_any_order(terms):
    """Sums the last dimension as atomic adds do: in any order, and rounding after each term."""
    return _InAnyOrder.apply(terms)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        with without_dispatch_modes():
            values = (x * (1 + state["size"])).contiguous()
        ctypes.memmove(result.data_ptr(), values.data_ptr(), result.nbytes)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def scaled_out_of_sight(x, state):
    """As a Triton kernel would, it fills an empty tensor with no operator that a mode sees."""
    return _Scaled.apply(x, state)


class Garbage(TorchDispatchMode):
    """Puts new random numbers wherever PyTorch leaves memory uninitialised."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "empty" in op.name() and result.is_floating_point():
            result.normal_(generator=_GENERATORS[0])
        elif "resize_" in op.name() and result.is_floating_point():
            result.view(-1)[1:].normal_(generator=_GENERATORS[0])
        elif "grouped_mm" in op.name() and result.dim() == 2:
            result[int(args[2][-1]) :].normal_(generator=_GENERATORS[0])
        return result
