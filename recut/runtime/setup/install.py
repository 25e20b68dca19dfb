"""Installs a module's config in place of its `forward`, and takes it away again."""

from __future__ import annotations

import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from recut import scope
from recut.compat.frames import DynamoContext, calling_modules, leave_dynamo, only_inlined
from recut.integrations import STEP_METHODS
from recut.options import Options
from recut.runtime.forward_call import ForwardCall
from recut.runtime.setup.config import ModuleConfig
from recut.runtime.setup.tracing import trace_call, traced_outputs
from recut.runtime.snapshot.python_state import Proxy

_INSTALLED = "_recut_forward"
DECORATED_ATTRIBUTE = "_recut_part"  # where a decorated instance keeps its own configs; pickles hold this name


class InstalledForward(Proxy):
    """The object behind an instance's `forward`. The class, its hooks and its state stay as they were."""

    def __init__(
        self, module: nn.Module, config: ModuleConfig, setup: object, inner: Any, earlier: Any, method: str = "forward"
    ) -> None:
        self.module, self.config, self.marker = module, config, config.make_marker()
        self.setup = setup  # a token that all the modules of one `recut.apply` share
        self.inner = inner  # the instance's own `forward` from before, if it had one
        self.earlier = earlier  # the InstalledForward of an earlier set-up, if there is one
        self.method = method  # the one that it stands behind: `forward`, or a trainer's own way in
        if config.root is not None and config.root.budget is not None:
            config.root.budget.root = weakref.ref(module)

    @property
    def target(self) -> Callable[..., Any]:
        return self.inner or types.MethodType(getattr(type(self.module), self.method), self.module)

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


@only_inlined
def _forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(self, InstalledForward):  # accelerate binds the function to the module itself
        self = getattr(self, _INSTALLED)
    if not torch.compiler.is_dynamo_compiling():
        return leave_dynamo(_call, self, args, kwargs)
    if self.method != "forward":
        return trace_call(self.marker, self.target, args, kwargs)
    if self.inner is None:
        result = trace_call(self.marker, type(self.module).forward, (self.module, *args), kwargs)
    else:
        result = trace_call(self.marker, self.inner, args, kwargs)
    return traced_outputs(self.marker, self.module, result)


def _call(dynamo: DynamoContext, forward: InstalledForward, args: Any, kwargs: Any) -> Any:
    if forward.config.budget_of is not None and forward.config.region is None and scope.current.budget is None:
        _cover_replaced_forward(forward)
    return forward.config.call(ForwardCall(dynamo, forward.module, forward.target, args, kwargs))


def _cover_replaced_forward(inner: InstalledForward) -> None:
    """A trainer may replace the root's `forward` with one that calls the backbone and then a loss of its own.

    The budget goes around that one too, from the next call on.
    """
    owner = inner.config.budget_of
    root = owner.budget.root() if owner is not None and owner.budget is not None else None
    model_call = scope.current.model_call
    if root is None or not torch.is_grad_enabled() or (model_call is not None and model_call.model is root):
        return
    bypassed = next((own for own in installed_forwards(root) if own.config.root is owner), None)
    is_covered = isinstance(getattr(vars(root).get("forward"), "__self__", None), InstalledForward)
    if bypassed is not None and not is_covered and any(module is root for _, module in calling_modules()):
        _install(root, bypassed.config, bypassed.setup, "forward")


def _uninstall(module: nn.Module, forward: InstalledForward) -> None:
    if forward.config.root is not None and forward.config.root.budget is not None:
        forward.config.root.budget.controller.close()
    forward.config = ModuleConfig()  # it stays in place, doing nothing, if something else has wrapped it since
    forward.marker = forward.config.make_marker()
    if getattr(vars(module).get(forward.method), "__self__", None) is forward and vars(module)[_INSTALLED] is forward:
        del vars(module)[forward.method], vars(module)[_INSTALLED]
        before = {forward.method: forward.inner, _INSTALLED: forward.earlier}
        vars(module).update({name: value for name, value in before.items() if value is not None})


def applied_options(model: nn.Module) -> list[Options]:
    """The options that `apply` gave a model or its submodules, and those of decorated ones that have been called."""
    configs = [
        forward.config
        for module in model.modules()
        for forward in installed_forwards(module)
        if forward.method == "forward"
    ]
    configs += [config for module in model.modules() for config in vars(module).get(DECORATED_ATTRIBUTE, [])]
    return [config.root.options for config in configs if config.root is not None]


def installed_forwards(module: nn.Module) -> Iterator[InstalledForward]:
    """What stands behind one module's `forward`, the latest first."""
    forward = vars(module).get(_INSTALLED)
    while forward is not None:
        yield forward
        forward = forward.earlier


def install(configs: dict[nn.Module, ModuleConfig]) -> None:
    """Gives each module its config. Under a budget, the root's covers a trainer's own step method too."""
    setup = object()
    for module, config in configs.items():
        has_budget = config.root is not None and config.root.budget is not None and config.region is None
        steps = [name for name in STEP_METHODS if has_budget and inspect.isfunction(getattr(type(module), name, None))]
        for method in (*steps, "forward"):
            _install(module, config, setup, method)


def _install(module: nn.Module, config: ModuleConfig, setup: object, method: str) -> None:
    forward = InstalledForward(module, config, setup, vars(module).get(method), vars(module).get(_INSTALLED), method)
    vars(module).update({method: forward.forward, _INSTALLED: forward})


def uninstall(root: nn.Module) -> None:
    """Takes away every set-up that was made on this very module."""
    setups = [forward.setup for forward in installed_forwards(root) if forward.config.root is not None]
    for module in root.modules():
        for forward in [forward for forward in installed_forwards(module) if forward.setup in setups]:
            _uninstall(module, forward)
