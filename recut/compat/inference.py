"""Tracing and compiling a small graph of ATen operators that needs no gradient, while a step is running."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch._inductor.config
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._triton import has_triton

from recut.compat.compilers import IN_ORDER, CompiledFn, compile_in_order


@contextlib.contextmanager
def fake_tensors_of(fake: Any) -> Iterator[None]:
    """A context in which new tensors are fake, like this one."""
    with fake.fake_mode, torch.no_grad(), enable_python_dispatcher(), torch._C._DisableAutocast():
        yield


def trace_plainly(function: Callable[..., Any], fakes: Sequence[Any], for_inductor: bool = False) -> fx.GraphModule:
    """A function's operators on fake tensors, with none decomposed unless Inductor needs that."""
    with fakes[-1].fake_mode:
        return make_fx(lambda *some: function(*some), select_decomp_table() if for_inductor else None)(*fakes)


@functools.cache
def can_compile_for(device: torch.device) -> bool:
    """Whether Inductor has all that it needs to make a kernel for a GPU, and the user has not turned compilers off."""
    if torch._dynamo.config.disable or not has_triton():
        return False
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        given = torch.zeros(2, 2, device=device)
        try:
            with symbolic_sizes([len(given)]) as (fakes, fake_like, _):
                fakes.append(fake_like(given, (fakes[0], 2), None))
                run = compile_inference(trace_plainly(lambda rows, some: [some + 1], fakes), fakes)
            run([len(given), given])
        except Exception:  # such as Triton's, when it finds no C compiler or no Python headers
            return False
    return True


def _with_all_dispatch_keys() -> Any:
    """An operator's kernel runs with the keys above it turned off, and tracing needs them."""
    keys = torch._C.DispatchKeySet
    usual = keys(torch._C.DispatchKey.BackendSelect) | keys(torch._C.DispatchKey.ADInplaceOrView)
    autocast = keys(torch._C.DispatchKey.AutocastCPU) | keys(torch._C.DispatchKey.AutocastCUDA)
    return torch._C._ForceDispatchKeyGuard(usual, autocast)


def compile_inference(module: fx.GraphModule, fakes: Sequence[Any]) -> CompiledFn:
    """Compiles a traced graph with Inductor, held to its order. The result takes a list, which it empties."""
    module.recompile()
    settings: Any = torch._inductor.config
    with settings.patch({**IN_ORDER, "triton.cudagraphs": False, "comprehensive_padding": False}):
        return compile_in_order(module, list(fakes), is_inference=True)  # type: ignore[no-any-return]


@contextlib.contextmanager
def symbolic_sizes(numbers: Sequence[int]) -> Iterator[tuple[list[Any], Callable[..., Tensor], Callable[[], Any]]]:
    """A compile of its own, in which each of some numbers is a symbol.

    It gives the symbols, a function that makes a fake tensor like a real one from a shape and any strides, and a
    function that makes a test of all that was assumed about the symbols.
    """
    symbols = ShapeEnv()
    mode = FakeTensorMode(shape_env=symbols)
    sources = [ConstantSource(f"size{at}") for at in range(len(numbers))]
    names = [symbols.create_symbol(*pair, DimDynamic.DYNAMIC) for pair in zip(numbers, sources, strict=True)]
    sizes = [
        symbols.create_symintnode(name, hint=n, source=of) for name, n, of in zip(names, numbers, sources, strict=True)
    ]

    def fake_like(real: Tensor, shape: Sequence[Any], strides: Sequence[int] | None) -> Tensor:
        with mode:
            if strides is None:
                return torch.empty(shape, dtype=real.dtype, device=real.device)
            return torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)

    def guards() -> Callable[[Sequence[int]], bool]:
        facts = [guard.expr for guard in symbols.guards]

        @functools.lru_cache(maxsize=1024)
        def holds(*given: int) -> bool:
            values = dict(zip(names, map(sympy.Integer, given), strict=True))
            return all(fact.xreplace(values) for fact in facts)

        return lambda given: holds(*given)

    with (
        torch._dynamo.convert_frame.compile_lock,
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        _with_all_dispatch_keys(),
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        torch.no_grad(),
        enable_python_dispatcher(),
        torch._C._DisableAutocast(),
    ):
        yield sizes, fake_like, guards
