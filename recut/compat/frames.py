"""Dynamo's frame evaluation: leaving it, entering it again, and acting while it traces."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import orig_code_map
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., Any])
_SKIP, _DEFAULT = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
_isolation = getattr(eval_frame, "get_eval_frame_isolate_recompiles_id", lambda: -1)
_isolate = getattr(eval_frame, "set_eval_frame_isolate_recompiles_id", lambda number: -1)


def never_compiled(function: Function) -> Function:
    """Dynamo compiles neither this function's frames nor anything that they call."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    return function


def only_inlined(function: Function) -> Function:
    """Dynamo traces this function as part of a caller, but never starts a graph in it."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _DEFAULT))
    return function


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls this function for real as it traces, and takes the result as a constant."""
    torch.compiler.assume_constant_result(function)
    return function


@dataclass(frozen=True)
class DynamoContext:
    """The torch.compile call, if any, under which some code was reached."""

    callback: Any = None
    isolation: int = -1

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function as that torch.compile would, now or during backward."""
        if self.callback is None:
            return function(*args, **kwargs)
        if inspect.ismethod(function) and torch._dynamo.trace_rules.check(function):
            function, args = _inline, (function, *args)  # Dynamo starts no graph in PyTorch's own modules
        return _call_under(self, function, args, kwargs)


def _inline(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_under(dynamo: DynamoContext, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    isolation = _isolate(dynamo.isolation)
    prior = eval_frame.set_eval_frame(dynamo.callback)
    try:
        return function(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(prior)
        _isolate(isolation)


@only_inlined
def leave_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function(compiling, *args)` uncompiled."""
    callback = eval_frame.set_eval_frame(None)
    try:
        return function(DynamoContext(callback, _isolation()), *args)
    finally:
        eval_frame.set_eval_frame(callback)


@contextlib.contextmanager
def oldest_graph_first() -> Iterator[None]:
    """Makes Dynamo's choice among a frame's graphs repeatable, where it would prefer the one that it used last."""
    _ORDERED.append(None)
    eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _ORDERED.pop()
        eval_frame._set_lru_cache(not _ORDERED)  # type: ignore[attr-defined]


_ORDERED: list[None] = []  # one entry for each open `oldest_graph_first`, on any thread


def entry_code(function: Any) -> Any:
    """The code in which Dynamo starts the first graph of a call to this function."""
    function = torch._dynamo.eval_frame.innermost_fn(function)
    if inspect.ismethod(function) and torch._dynamo.trace_rules.check(function):
        return _inline.__code__
    return getattr(function, "__code__", None)


def graph_starter(frames: Iterable[FrameType]) -> str | None:
    """Given a pack hook's callers: if a partitioned graph of any backend is saving, the function that it began in."""
    is_partitioned = False
    for frame in frames:
        code = frame.f_code
        if is_partitioned and code in orig_code_map:
            code = orig_code_map[code]
            return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
        is_partitioned = is_partitioned or "aot_autograd" in code.co_filename
        if not is_partitioned and code.co_name != "apply":  # such a graph saves as an autograd Function
            break
    return None


@dataclass(frozen=True)
class DynamoTrace:
    """The graph that Dynamo is building."""

    graph: fx.Graph
    backend: Any
    may_break: bool  # it is allowed to end at a graph break
    is_cut: bool  # it may be split with no break that recut could see, as by DDP's optimizer


def current_trace() -> DynamoTrace:
    """For a function that Dynamo runs while it traces."""
    frame = InstructionTranslator.current_tx()
    backend: Any = frame.output.compiler_fn
    backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP's optimizer
    while hasattr(backend, "_torchdynamo_orig_backend") or hasattr(backend, "compiler_fn"):
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or backend.compiler_fn
    splits = torch._dynamo.utils.get_optimize_ddp_mode() == "ddp_optimizer"
    is_cut = splits and DistributedDataParallel._get_active_ddp_module() is not None
    may_break = not frame.one_graph and not torch._dynamo.utils._get_error_on_graph_break()
    return DynamoTrace(frame.output.graph, backend, may_break, is_cut or torch._dynamo.config.nested_graph_breaks)


def runs_as_traced(backend: Any) -> bool:
    """Whether a backend is Dynamo's "eager", which has no partitioner."""
    return backend is torch._dynamo.lookup_backend("eager")


def is_checkpoint_operator(target: Any) -> bool:
    """Whether a node's target is what Dynamo makes of `torch.utils.checkpoint.checkpoint`."""
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


break_graph = torch._dynamo.graph_break


def calling_frames(until: Any) -> Iterator[FrameType]:
    """The running frames, innermost first, up to the nearest that runs the code `until`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not until:
        yield frame
        frame = frame.f_back


def is_guard_code(frame: FrameType) -> bool:
    """Whether a frame is one of Dynamo's guards, which may read a scalar, and which a first call does not run."""
    return (frame.f_code.co_name, frame.f_code.co_filename) == ("guard", "<string>")


def calling_modules() -> list[tuple[int, torch.nn.Module]]:
    """The module calls that are running, outermost first, each with a number that tells it from its neighbours."""
    call_code = torch.nn.Module._call_impl.__code__
    return [(id(frame), frame.f_locals["self"]) for frame in calling_frames(None) if frame.f_code is call_code][::-1]
