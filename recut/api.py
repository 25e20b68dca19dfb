"""The ways in: `apply` and `remove`, the decorator, `checkpoint` and `effect`.

Each entry is a frame in which Dynamo starts no graph. Reached from uncompiled code, it wraps, and stands outside
whatever is compiled beneath it. Traced as part of a caller, it leaves marks.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.utils.checkpoint
from torch import nn

from recut import pickling as pickling  # it tells pickle and deepcopy how to copy a set-up
from recut import scope
from recut.compat.distributed import is_schedule, local_stages
from recut.compat.dynamo import original_module
from recut.compat.frames import DynamoContext, current_trace, leave_dynamo, only_inlined, run_while_tracing
from recut.errors import OptionError
from recut.integrations import checkpointing_switch, olmo_core
from recut.options import Policy, parse_options
from recut.passes.marks import Marker
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap
from recut.runtime.setup.configure import configure_modules, configure_stages
from recut.runtime.setup.decorator import decorate
from recut.runtime.setup.install import install, uninstall
from recut.runtime.setup.tracing import trace_call

Model = TypeVar("Model")
Target = TypeVar("Target", bound=Callable[..., Any])
Result = TypeVar("Result")
Params = ParamSpec("Params")
_BLOCK = Marker(Policy.PER_BLOCK)
_WRAPPED = Marker(Policy.PER_BLOCK, needs_wrapper=True)
_STOCK_SETTINGS = ("preserve_rng_state", "determinism_check", "debug", "early_stop")
# With none of these, `apply` does nothing.
_OPTIONS_THAT_ACT = ("policy", "budget", "save_format", "rewrites", "outputs", "accumulate", "offload")


def apply(model: Model, /, **options: Any) -> Model:
    """Sets a model or a pipeline schedule up for recompute, in place, and returns it. See docs/options.md.

    Run it eagerly, or compile it whole or block by block, before or after. A second call replaces the first.
    """
    roots = _roots(model, "apply")
    if options.get("policy") is None and options.get("budget") is None:
        options |= olmo_core.inherited_options(roots)
    parsed = parse_options(options)
    if not any(map(options.get, _OPTIONS_THAT_ACT)):
        message = 'recut.apply has no effect with no policy and no budget. Add one, or say policy="none".'
        warnings.warn(message, stacklevel=2)
    assigned = configure_stages(model, roots, parsed) if is_schedule(model) else [configure_modules(roots[0], parsed)]
    for root, configs in zip(roots, assigned, strict=True):
        remove(root)
        olmo_core.take_over(root)
        install(configs)
    return model


def remove(model: Model, /) -> Model:
    """Undoes `apply`, and returns the model. A model that was never set up is left alone."""
    for root in _roots(model, "remove"):
        checkpointing_switch.give_back(root)
        olmo_core.give_back(root)
        uninstall(root)
    return model


def _roots(model: object, function: str) -> list[nn.Module]:
    models = [stage.submod for stage in local_stages(model)] if is_schedule(model) else [model]
    return [_root(each, function) for each in models]


def _root(model: object, function: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"recut.{function} takes an nn.Module, not {model!r}. For a function, use recut.recompute.")
    root: nn.Module = original_module(model)
    return _root(root.module, function) if isinstance(root, nn.parallel.DistributedDataParallel) else root


@overload
def recompute(target: Target, /, **options: Any) -> Target: ...
@overload
def recompute(**options: Any) -> Callable[[Target], Target]: ...


def recompute(target: Any = None, /, **options: Any) -> Any:
    """Makes each call of a module class, a forward or a function a region. See docs/options.md.

    With another policy or a budget, each instance is set up as by `apply`.
    """
    parsed = parse_options(options if options.get("budget") else {"policy": "per_block", **options})
    if target is None:
        return functools.partial(recompute, **options)
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = decorate(target.forward, parsed)
        return target
    if isinstance(target, nn.Module):
        configs = configure_modules(root := _root(target, "recompute"), parsed, is_region=True)
        remove(root)
        install(configs)
        return target
    if isinstance(target, type) or not callable(target):
        advice = f" Did you mean policy={target!r}?" if isinstance(target, str) else ""
        raise TypeError(f"recut.recompute takes a module class, a forward or a function, not {target!r}.{advice}")
    return decorate(target, parsed)


@only_inlined
def checkpoint(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Calls `function(*args, **kwargs)` as a region, in place of `torch.utils.checkpoint.checkpoint`.

    That function's own keywords are accepted. `use_reentrant=True` asks for a reentrant wrapper, `context_fn` gives
    a context for forward and one for the replay, and the rest change nothing.
    """
    reentrant, context_fn = kwargs.pop("use_reentrant", None), kwargs.pop("context_fn", None)
    if context_fn is torch.utils.checkpoint.noop_context_fn:
        context_fn = None
    for name in _STOCK_SETTINGS:
        kwargs.pop(name, None)
    if torch.compiler.is_dynamo_compiling():
        if context_fn is None or _may_break():
            return trace_call(_BLOCK if context_fn is None else _WRAPPED, function, args, kwargs)  # type: ignore[no-any-return]
        # Only a wrapper can enter any context. A whole graph takes the modes that PyTorch's own checkpoint takes.
        return torch.utils.checkpoint.checkpoint(  # type: ignore[no-any-return]
            function, *args, use_reentrant=bool(reentrant), context_fn=context_fn, **kwargs
        )
    return leave_dynamo(_checkpoint, function, reentrant, context_fn, args, kwargs)  # type: ignore[no-any-return]


@run_while_tracing
def _may_break() -> bool:
    return current_trace().may_break


def _checkpoint(
    dynamo: DynamoContext, function: Any, reentrant: bool | None, context_fn: Any, args: Any, kwargs: Any
) -> Any:
    if context_fn is not None and not callable(context_fn):
        raise TypeError(f"context_fn must be a function that returns two context managers, not {context_fn!r}.")
    if context_fn is not None and reentrant:
        raise OptionError("context_fn needs use_reentrant=False, as it does in torch.utils.checkpoint.")
    if not callable(function):
        raise TypeError(f"recut.checkpoint takes a function or a module first, not {type(function).__name__}.")
    name = getattr(function, "__qualname__", type(function).__name__)
    transport_globs = scope.current.model_call.options.structure.transport if scope.current.model_call else ()
    region = RegionConfig(name, True if reentrant else "auto", transport_globs, context_fn=context_fn)
    return wrap(region, dynamo, function, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def effect(function: Callable[Params, Result], /) -> Callable[Params, Result]:
    """Marks a function, such as a logger's, that must run once. A replay skips it, and gets forward's result."""
    if not callable(function):
        raise TypeError(f"recut.effect takes a function, not {function!r}: write recut.effect(log)(message).")

    @functools.wraps(function, updated=())  # torch.compile's attributes would tell Dynamo to go straight past
    def once(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        region = scope.current.region
        return function(*args, **kwargs) if region is None else region.effect(function, args, kwargs)

    return torch.compiler.disable(once, reason="recut.effect runs outside every graph, so that a replay can skip it")  # type: ignore[no-any-return]
