"""The ways in: `apply` and `remove`, the decorator, `checkpoint` and `effect`.

Each entry is a frame in which Dynamo starts no graph. Reached from uncompiled code, it wraps, and stands outside
whatever is compiled beneath it. Traced as part of a caller, it leaves marks.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.utils.checkpoint
from torch import nn

from recut import compat
from recut.errors import OptionError
from recut.options import Options, Policy, parse_options
from recut.passes.marks import Marker
from recut.runtime import olmo, scope
from recut.runtime.attributes import Transparent
from recut.runtime.call import Region
from recut.runtime.parts import Part, assign
from recut.runtime.pipeline import assign_stages
from recut.runtime.tracing import trace_call
from recut.runtime.wrapper import wrap

Model = TypeVar("Model")
Target = TypeVar("Target", bound=Callable[..., Any])
Result = TypeVar("Result")
Params = ParamSpec("Params")

_INSTALLED = "_recut_forward"
_DECORATED = "_recut_part"  # where a decorated instance keeps its own part
_BLOCK = Marker(Policy.PER_BLOCK)
_WRAPPED = Marker(Policy.PER_BLOCK, needs_wrapper=True)


class Forward(Transparent):
    """Stands behind an instance's `forward`. The class, its hooks and its state stay as they were.

    The modules that one call sets up share a `setup`.
    """

    def __init__(self, module: nn.Module, part: Part, setup: object) -> None:
        self.module, self.part, self.marker, self.setup = module, part, part.marker, setup
        self.inner, self.earlier = vars(module).get("forward"), vars(module).get(_INSTALLED)

    @property
    def target(self) -> Callable[..., Any]:
        return self.inner or types.MethodType(type(self.module).forward, self.module)

    @property
    def forward(self) -> Callable[..., Any]:
        """A bound method, because Dynamo shares a graph among methods with the same code, and pickle finds it here."""
        function = types.FunctionType(_forward.__code__, globals(), "forward")
        signature = inspect.signature(self.target)
        own = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(function)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
        function.__doc__ = self.target.__doc__
        return types.MethodType(function, self)

    def wrapped(self) -> Iterable[Any]:
        return self.module, self.inner


@compat.only_inlined
def _forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(self, Forward):  # accelerate binds the function to the module itself
        self = getattr(self, _INSTALLED)
    if not torch.compiler.is_dynamo_compiling():
        return compat.leave_dynamo(_call, self, args, kwargs)
    if self.inner is None:
        return trace_call(self.marker, type(self.module).forward, (self.module, *args), kwargs)
    return trace_call(self.marker, self.inner, args, kwargs)


def _call(compiling: compat.Compiling, forward: Forward, args: Any, kwargs: Any) -> Any:
    return forward.part.call(compiling, forward.module, forward.target, args, kwargs)


def apply(model: Model, /, **options: Any) -> Model:
    """Sets a model or a pipeline schedule up for recompute, in place, and returns it. See docs/runtime.md.

    Run it eagerly, or compile it whole or block by block, before or after. A second call replaces the first.
    """
    roots = _roots(model, "apply")
    inherits = options.get("policy") is None and options.get("budget") is None
    own = olmo.from_olmo_core(*roots) if inherits and any(map(olmo.has_own_recompute, roots)) else {}
    parsed = parse_options(options | own)
    assigned = assign_stages(model, roots, parsed) if compat.is_schedule(model) else [assign(roots[0], parsed)]
    for root, parts in zip(roots, assigned, strict=True):
        remove(root)
        olmo.take_over(root)
        _install(parts)
    return model


def remove(model: Model, /) -> Model:
    """Undoes `apply`, and returns the model. A model that was never set up is left alone."""
    for root in _roots(model, "remove"):
        olmo.give_back(root)
        setups = [forward.setup for forward in installed_forwards(root) if forward.part.root is not None]
        for module in root.modules():
            for forward in [forward for forward in installed_forwards(module) if forward.setup in setups]:
                _uninstall(module, forward)
    return model


def _uninstall(module: nn.Module, forward: Forward) -> None:
    forward.part = Part()  # it stays in place, doing nothing, if something else has wrapped it since
    forward.marker = forward.part.marker
    if getattr(vars(module).get("forward"), "__self__", None) is forward:
        del vars(module)["forward"], vars(module)[_INSTALLED]
        before = {"forward": forward.inner, _INSTALLED: forward.earlier}
        vars(module).update({name: value for name, value in before.items() if value is not None})


def _roots(model: object, function: str) -> list[nn.Module]:
    models = [stage.submod for stage in compat.local_stages(model)] if compat.is_schedule(model) else [model]
    return [_root(each, function) for each in models]


def _root(model: object, function: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"recut.{function} takes an nn.Module, not {model!r}. For a function, use recut.recompute.")
    root: nn.Module = compat.original_module(model)
    return _root(root.module, function) if isinstance(root, nn.parallel.DistributedDataParallel) else root


def set_ups(model: nn.Module) -> list[Options]:
    """The options that `apply` gave a model or its submodules, and those of decorated ones that have been called."""
    parts = [forward.part for module in model.modules() for forward in installed_forwards(module)]
    parts += [part for module in model.modules() for part in vars(module).get(_DECORATED, [])]
    return [part.root.options for part in parts if part.root is not None]


def installed_forwards(module: nn.Module) -> Iterator[Forward]:
    """What stands behind one module's `forward`, the latest first."""
    forward = vars(module).get(_INSTALLED)
    while forward is not None:
        yield forward
        forward = forward.earlier


def _install(parts: dict[nn.Module, Part]) -> None:
    setup = object()
    for module, part in parts.items():
        forward = Forward(module, part, setup)
        vars(module).update({"forward": forward.forward, _INSTALLED: forward})


@overload
def recompute(target: Target, /, **options: Any) -> Target: ...
@overload
def recompute(**options: Any) -> Callable[[Target], Target]: ...
def recompute(target: Any = None, /, **options: Any) -> Any:
    """Makes each call of a module class, a forward or a function a region. See docs/runtime.md.

    With another policy or a budget, each instance is set up as by `apply`.
    """
    parsed = parse_options(options if options.get("budget") else {"policy": "per_block", **options})
    if target is None:
        return functools.partial(recompute, **options)
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _decorate(target.forward, parsed)
        return target
    if isinstance(target, nn.Module):
        parts = assign(root := _root(target, "recompute"), parsed, is_region=True)
        remove(root)
        _install(parts)
        return target
    if isinstance(target, type) or not callable(target):
        advice = f" Did you mean policy={target!r}?" if isinstance(target, str) else ""
        raise TypeError(f"recut.recompute takes a module class, a forward or a function, not {target!r}.{advice}")
    return _decorate(target, parsed)


def _decorate(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    is_region = Policy.PER_BLOCK in options.policy
    # Only a set-up can find the blocks of a chunk or a selection, and that cannot be made while Dynamo traces.
    needs_setup = Policy.CHUNK in options.policy or Policy.SELECTED_BLOCKS in options.policy
    marker = Marker(Policy.PER_BLOCK if is_region else None, options, False, options.reentrant is True or needs_setup)
    name = getattr(function, "__qualname__", type(function).__name__)
    is_forward = inspect.isfunction(function) and function.__name__ in ("forward", "__call__")

    def call(compiling: compat.Compiling, args: Any, kwargs: Any) -> Any:
        if is_forward and args and isinstance(module := args[0], nn.Module):
            bound = types.MethodType(function, module)
            return _own_part(module, options).call(compiling, module, bound, args[1:], kwargs)
        if options.policy != (Policy.PER_BLOCK,) or options.budget is not None:
            raise OptionError(
                f"{name} is no module's forward, so it can only be one whole region. "
                "Drop the policy and the budget, or decorate the module that it calls."
            )
        return wrap(Region(name, options.reentrant, options.structure.transport), compiling, function, args, kwargs)

    @functools.wraps(function, updated=())  # torch.compile's attributes would tell Dynamo to go straight past
    @compat.only_inlined
    def region(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return trace_call(marker, function, args, kwargs)
        return compat.leave_dynamo(call, args, kwargs)

    return region


def _own_part(module: nn.Module, options: Options) -> Part:
    """Sets a decorated instance up at its first call, when its submodules are all there."""
    known: list[Part] = vars(module).get(_DECORATED, [])
    for part in known:
        if part.root is not None and (part.root.options is options or part.root.options == options):
            return part
    parts = assign(module, options, is_region=True)
    vars(module)[_DECORATED] = [*known, own := parts.pop(module)]
    _install(parts)
    return own


_STOCK_SETTINGS = ("preserve_rng_state", "determinism_check", "debug", "early_stop")


@compat.only_inlined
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
    return compat.leave_dynamo(_checkpoint, function, reentrant, context_fn, args, kwargs)  # type: ignore[no-any-return]


@compat.run_while_tracing
def _may_break() -> bool:
    return compat.current_trace().may_break


def _checkpoint(
    compiling: compat.Compiling, function: Any, reentrant: bool | None, context_fn: Any, args: Any, kwargs: Any
) -> Any:
    if context_fn is not None and not callable(context_fn):
        raise TypeError(f"context_fn must be a function that returns two context managers, not {context_fn!r}.")
    if context_fn is not None and reentrant:
        raise OptionError("context_fn needs use_reentrant=False, as it does in torch.utils.checkpoint.")
    if not callable(function):
        raise TypeError(f"recut.checkpoint takes a function or a module first, not {type(function).__name__}.")
    name = getattr(function, "__qualname__", type(function).__name__)
    declared = scope.current.step.options.structure.transport if scope.current.step else ()
    region = Region(name, True if reentrant else "auto", declared, context_fn=context_fn)
    return wrap(region, compiling, function, args, kwargs)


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
