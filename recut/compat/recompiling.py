"""Reads how a model was given to torch.compile, and compiles it that way again with another backend."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import nn
from torch._dynamo import eval_frame
from torch._inductor.virtualized import V

from recut.compat.compilers import without_graph_cache
from recut.compat.dynamo import is_compile_entry
from recut.compat.frames import calling_frames

_CALL = "_compiled_call_impl"  # what `module.compile()` sets, and a deep copy leaves out
# The keywords, where PyTorch has them, with which a torch.compile counts its recompiles apart from every other's.
OWN_RECOMPILE_LIMIT: dict[str, Any] = (
    {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
)


@dataclass(frozen=True)
class CompileCall:
    """The arguments of one torch.compile call."""

    backend: Callable[..., Any]
    keywords: Mapping[str, Any]  # what the backend is called with: `options` and `mode`
    fullgraph: bool
    dynamic: bool


def compile_call(value: object) -> CompileCall | None:
    """For a module or a function that torch.compile returned; None for anything else."""
    context: Any = None
    if isinstance(value, eval_frame.OptimizedModule):
        context = value.dynamo_ctx
    elif isinstance(value, types.FunctionType) and is_compile_entry(value.__code__):
        context = inspect.getclosurevars(value).nonlocals.get("self")
    if not isinstance(context, eval_frame.OptimizeContext):
        return None
    fullgraph, dynamic = getattr(context, "fullgraph", context.error_on_graph_break), context._dynamic
    return CompileCall(*backend_of(context.callback), bool(fullgraph), bool(dynamic))


def backend_of(callback: Any) -> tuple[Any, Mapping[str, Any]]:
    """The backend behind one of Dynamo's callbacks, and the keywords that it is called with."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    if isinstance(callback, torch._TorchCompileWrapper):
        return callback.compiler_fn, callback.kwargs
    return callback, {}


def compiler_apart(
    backend: Callable[..., Any], fullgraph: bool, dynamic: bool, **keywords: Any
) -> Callable[[Any], Any]:
    """Like torch.compile. What it compiles shares graphs and, where PyTorch allows, its own recompile limit."""
    compiled: Any = torch.compile(
        nn.Identity(), backend=backend, fullgraph=fullgraph, dynamic=dynamic, **OWN_RECOMPILE_LIMIT, **keywords
    )
    return getattr(compiled, "dynamo_ctx", lambda target: target)


def dynamo_contexts(model: nn.Module) -> list[Any]:
    """What the compiled submodules hold of torch.compile. A copy of the model should share these."""
    return [module.dynamo_ctx for module in model.modules() if isinstance(module, eval_frame.OptimizedModule)]


def compile_module_again(original: nn.Module, twin: nn.Module, compiler: Callable[[CompileCall], Any]) -> None:
    """If `original` is compiled as a module, compiles `twin` so with `compiler(call)`. It is a copy, or the same."""
    if isinstance(twin, eval_frame.OptimizedModule) and (call := compile_call(original)):
        twin.dynamo_ctx = compiler(call)
        twin._initialize()
    if call := in_place_call(original):
        vars(twin)[_CALL] = compiler(call)(twin._call_impl)


def in_place_call(module: nn.Module) -> CompileCall | None:
    """The arguments of `module.compile()`, if that was called."""
    return compile_call(vars(module).get(_CALL))


def is_module_call(name: str) -> bool:
    """Whether an attribute is the one that `compile_module_again` sees to."""
    return name == _CALL


def uncompiled(function: Any) -> Any:
    """The function behind what torch.compile returned."""
    return eval_frame.innermost_fn(function)


@dataclass
class GpuDraws:
    """The GPU kernels that Inductor generated with a random draw in them."""

    algorithms: set[bool] = field(default_factory=set)  # for each, whether it would have drawn four numbers at once
    in_backward: bool = False


@contextlib.contextmanager
def draws_independent_of_fusion() -> Iterator[GpuDraws]:
    """Makes every GPU kernel derive the same numbers from one seed. No such graph is cached, or taken from a cache."""
    from torch._inductor.codegen.triton import TritonOverrides

    draws, name = GpuDraws(), "_can_use_4x_random"
    would_draw_four = getattr(TritonOverrides, name, lambda: False)

    def never() -> bool:
        draws.algorithms.add(bool(would_draw_four()))
        draws.in_backward |= V.graph.is_backward
        return False

    uncached = torch._inductor.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False)
    with uncached, without_graph_cache(), mock.patch.object(TritonOverrides, name, staticmethod(never), create=True):
        yield draws


def _running_selves(kind: type) -> Iterator[Any]:
    frames = (frame for frame in calling_frames(None) if frame.f_code.co_filename.startswith(torch.__path__[0]))
    return (owner for frame in frames if isinstance(owner := frame.f_locals.get("self"), kind))


def copy_backend_options() -> None:
    """From a backend: gives the running torch.compile a copy of its `options`.

    It otherwise holds the user's own dict. Once that is edited, it equals a later torch.compile that was given the
    same dict, and Dynamo would serve that one the old graph.
    """
    for wrapper in itertools.islice(_running_selves(torch._TorchCompileWrapper), 1):
        wrapper.kwargs = {name: dict(arg) if isinstance(arg, dict) else arg for name, arg in wrapper.kwargs.items()}


def on_recompile_limit(refuse: Callable[[], Exception]) -> None:
    """From a backend: makes training calls of the running torch.compile raise where they would run uncompiled."""

    def enter() -> Callable[[], None]:
        settings: Any = torch._dynamo.config
        is_strict = torch.is_grad_enabled() and not settings.suppress_errors
        restore = settings._make_closure_patcher(fail_on_recompile_limit_hit=True)() if is_strict else None

        def leave() -> None:
            if restore is not None:
                restore()
            if isinstance(error := sys.exc_info()[1], torch._dynamo.exc.FailOnRecompileLimitHit):
                raise refuse() from error

        return leave

    for context in itertools.islice(_running_selves(eval_frame.OptimizeContext), 1):
        context.enter_exit_hooks[:] = [
            *(hook for hook in context.enter_exit_hooks if getattr(hook, "__module__", "") != __name__),
            enter,
        ]


def has_compiled_parts(model: nn.Module) -> bool:
    """Whether torch.compile was called on any of a model's modules, or on their forwards or attributes."""
    parts = (part for module in model.modules() for part in (module, type(module).forward, *vars(module).values()))
    return any(map(compile_call, parts))
