"""Dynamo as a tracer of single calls, with a cache and settings of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import gc
import inspect
import itertools
import logging
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._functorch.config
import torch.fx.experimental._config
from torch import fx
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable, VariableTracker
from torch._guards import TracingContext
from torch.fx.experimental import proxy_tensor

from recut.errors import NotCaptured, OptionError

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_DYNAMO_SETTINGS = {
    # The user did not ask for a compile, so every change that eager code would notice must fail a guard.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "specialize_float": True,  # a float that became a tensor would change the kernels
    "trace_numpy": False,  # NumPy's random numbers would come from PyTorch's generator
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "optimize_ddp": False,  # a block is small enough for DDP to overlap with
    "suppress_errors": False,
    "error_on_recompile": False,
    "recompile_limit": 1 << 16,  # the caller keeps the count
    "accumulated_recompile_limit": 1 << 16,
    "automatic_dynamic_local_pgo": False,
    "run_gc_after_compile": False,  # it runs too early to free a trace's error, and would age it instead
    "fake_tensor_cache_enabled": False,  # with symbolic sizes, its entries take longer to make than they save
}
_AUTOGRAD_SETTINGS = {
    "backward_pass_autocast": "off",  # an eager backward runs outside autocast
    "force_non_lazy_backward_lowering": True,
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
}
_THIS_FRAME_ONLY = eval_frame._FrameExecStrategy(eval_frame._FrameAction.DEFAULT, eval_frame._FrameAction.SKIP)
_SERIAL = itertools.count()
_SET_PROXY_SLOT: Any = proxy_tensor.set_proxy_slot


def _call(module: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """What Dynamo traces. It skips a frame that shows no tensor or module, so it is given the module too."""
    if not torch.compiler.is_dynamo_compiling():
        raise NotCaptured("a dispatch mode is in force, or torch.compile is disabled")
    return function(*args, **kwargs)


class BlockTracer:
    """Calls a function as one graph of a backend, or raises NotCaptured before any of it has run.

    Dynamo keeps its cache on a code object. A tracer has one of its own, so no torch.compile sees its graphs.
    """

    def __init__(self, backend: Backend, before_trace: Callable[[], None], is_dynamic: bool) -> None:
        """`before_trace` may refuse a trace. Unless `is_dynamic`, sizes are symbols as the user's settings say."""
        code = _call.__code__.replace(co_name=f"captured_block_{next(_SERIAL)}")
        self._function = types.FunctionType(code, dict(globals()))  # Dynamo keeps its graphs among the globals
        self._callback = _callback(backend, before_trace, is_dynamic)
        eval_frame.set_code_exec_strategy(code, _THIS_FRAME_ONLY)
        weakref.finalize(self, eval_frame.reset_code, code).atexit = False  # the collector cannot see into the cache

    def __call__(self, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        prior = eval_frame.set_eval_frame(self._callback)
        try:
            return self._function(module, function, args, kwargs)
        finally:
            eval_frame.set_eval_frame(prior)


def _callback(backend: Backend, before_trace: Callable[[], None], is_dynamic: bool) -> Any:
    """What Dynamo calls for a frame that no cached graph serves."""
    convert = convert_frame.catch_errors_wrapper(convert_frame.convert_frame_assert(backend, one_graph=True), Hooks())

    def trace(frame: Any, *cache: Any) -> Any:
        before_trace()
        with _collecting_cycles():
            try:
                with _tracing(is_dynamic):
                    return dataclasses.replace(convert(frame, *cache), frame_exec_strategy=_THIS_FRAME_ONLY)
            except Exception as error:
                reason = _reason_for(getattr(error, "inner_exception", error))
        raise NotCaptured(reason, is_lasting=True)

    return trace


@contextlib.contextmanager
def _collecting_cycles() -> Iterator[None]:
    """Frees the reference cycles that a trace makes in the middle of a step.

    Dynamo leaves the exceptions that it catches in cycles with their frames. Those keep every calling frame after it
    returns, and so the model's activations. Automatic collection is off meanwhile: it would move such a cycle to the
    oldest generation, which Python seldom visits and which takes longer to scan than a block takes to trace.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
        gc.collect(1)


def _reason_for(cause: Exception) -> str:
    if isinstance(cause, OptionError):
        raise cause from None
    logging.getLogger("recut").debug("a block does not trace", exc_info=True)
    return str(cause) if isinstance(cause, NotCaptured) else _describe(cause)


@contextlib.contextmanager
def _tracing(is_dynamic: bool) -> Iterator[None]:
    """The settings for one trace, during which PyTorch prints nothing."""
    dynamo: Any = torch._dynamo.config
    autograd: Any = torch._functorch.config
    symbols: Any = torch.fx.experimental._config
    known = {name: value for name, value in _DYNAMO_SETTINGS.items() if hasattr(dynamo, name)}
    disabled = logging.root.manager.disable
    with (
        convert_frame.compile_lock,
        dynamo.patch(known | ({"assume_static_by_default": False} if is_dynamic else {})),
        autograd.patch(_AUTOGRAD_SETTINGS),
        symbols.patch(use_duck_shape=False),  # a length that happens to equal the width is still a symbol
        mock.patch.object(proxy_tensor, "set_proxy_slot", _set_proxy_slot),
        _guarding_class_attributes(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        logging.disable()
        try:
            yield
        finally:
            logging.disable(disabled)


def _guarding_class_attributes() -> contextlib.AbstractContextManager[Any]:
    """Before PyTorch 2.13, Dynamo puts a constant that it reads from a class into the graph with no guard."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    unguarded: Any = UserDefinedClassVariable.var_getattr

    def guarded(variable: Any, translator: Any, name: str) -> Any:
        value = inspect.getattr_static(variable.value, name, object())
        if variable.source is not None and (ConstantVariable.is_literal(value) or isinstance(value, enum.Enum)):
            return VariableTracker.build(translator, value, AttrSource(variable.source, name))
        return unguarded(variable, translator, name)

    return mock.patch.object(UserDefinedClassVariable, "var_getattr", guarded)


def _set_proxy_slot(value: Any, tracer: Any, proxy: Any) -> None:
    """PyTorch's, except that a symbol keeps its first node.

    DTensor computes sizes out of the tracer's sight. If `batch * length // length` then became the node of `batch`, it
    would be defined by itself, and the trace would recurse without end.
    """
    by_symbol = getattr(tracer, "sympy_expr_tracker", {})
    first = by_symbol.get(value.node.expr) if isinstance(value, torch.SymInt) else None
    _SET_PROXY_SLOT(value, tracer, proxy)
    if first is not None:
        by_symbol[value.node.expr] = first


def _describe(error: BaseException) -> str:
    """The first line of one of Dynamo's errors, with the line of the model that it is about."""
    frames = [frame for frame in getattr(error, "real_stack", None) or () if frame.filename != __file__]
    place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    summary = (str(error).strip().splitlines() or [type(error).__name__])[0][:160].rstrip(".: ")
    return f"it does not trace as one graph ({summary}{place})"


class Read(NamedTuple):
    """Python state that a trace has read, and that Dynamo checks before each forward."""

    source: str  # how it is reached, as in L['module'].scale
    is_value: bool  # it is a number, a string or a tensor, and no function or class
    functions: tuple[str, ...]  # the names of those that were being traced when it was first read


def traced_reads() -> list[Read]:
    """From a backend: what the trace has read."""
    context = TracingContext.get()
    return [
        Read(
            guard.name,
            guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "TENSOR_MATCH"),
            tuple(frame.name for frame in guard.user_stack or ()),
        )
        for guard in context.guards_context.dynamo_guards
    ]


def traced_code() -> list[types.CodeType]:
    """From a backend: the code of every function that the trace has entered."""
    return list(InstructionTranslator.current_tx().output.tracing_context.traced_code)


def is_compiled_function(source: str) -> bool:
    """Whether a trace reached something through a function that torch.compile returned."""
    return "._torchdynamo_inline" in source or "._torchdynamo_orig_callable" in source


def is_differentiated_otherwise() -> bool:
    """Whether torch.func, forward-mode AD or compiled autograd is in force. None can run a captured block."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._dynamo.compiled_autograd.compiled_autograd_enabled
    )
