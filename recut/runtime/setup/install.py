"""Installs a module's config in place of its `forward`, and takes it away again."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from recut.compat.frames import DynamoContext, leave_dynamo, only_inlined
from recut.options import Options
from recut.runtime.setup.config import ModuleConfig
from recut.runtime.setup.tracing import trace_call
from recut.runtime.snapshot.python_state import Proxy

_INSTALLED = "_recut_forward"
DECORATED_ATTRIBUTE = "_recut_part"  # where a decorated instance keeps its own configs


class InstalledForward(Proxy):
    """The object behind an instance's `forward`. The class, its hooks and its state stay as they were."""

    def __init__(self, module: nn.Module, config: ModuleConfig, setup: object, inner: Any, earlier: Any) -> None:
        self.module, self.config, self.marker = module, config, config.make_marker()
        self.setup = setup  # a token that all the modules of one `recut.apply` share
        self.inner = inner  # the instance's own `forward` from before, if it had one
        self.earlier = earlier  # the InstalledForward of an earlier set-up, if there is one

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


@only_inlined
def _forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(self, InstalledForward):  # accelerate binds the function to the module itself
        self = getattr(self, _INSTALLED)
    if not torch.compiler.is_dynamo_compiling():
        return leave_dynamo(_call, self, args, kwargs)
    if self.inner is None:
        return trace_call(self.marker, type(self.module).forward, (self.module, *args), kwargs)
    return trace_call(self.marker, self.inner, args, kwargs)


def _call(dynamo: DynamoContext, forward: InstalledForward, args: Any, kwargs: Any) -> Any:
    return forward.config.call(dynamo, forward.module, forward.target, args, kwargs)


def _uninstall(module: nn.Module, forward: InstalledForward) -> None:
    forward.config = ModuleConfig()  # it stays in place, doing nothing, if something else has wrapped it since
    forward.marker = forward.config.make_marker()
    if getattr(vars(module).get("forward"), "__self__", None) is forward:
        del vars(module)["forward"], vars(module)[_INSTALLED]
        before = {"forward": forward.inner, _INSTALLED: forward.earlier}
        vars(module).update({name: value for name, value in before.items() if value is not None})


def applied_options(model: nn.Module) -> list[Options]:
    """The options that `apply` gave a model or its submodules, and those of decorated ones that have been called."""
    configs = [forward.config for module in model.modules() for forward in installed_forwards(module)]
    configs += [config for module in model.modules() for config in vars(module).get(DECORATED_ATTRIBUTE, [])]
    return [config.root.options for config in configs if config.root is not None]


def installed_forwards(module: nn.Module) -> Iterator[InstalledForward]:
    """What stands behind one module's `forward`, the latest first."""
    forward = vars(module).get(_INSTALLED)
    while forward is not None:
        yield forward
        forward = forward.earlier


def install(configs: dict[nn.Module, ModuleConfig]) -> None:
    """Gives each module its config."""
    setup = object()
    for module, config in configs.items():
        forward = InstalledForward(module, config, setup, vars(module).get("forward"), vars(module).get(_INSTALLED))
        vars(module).update({"forward": forward.forward, _INSTALLED: forward})


def uninstall(root: nn.Module) -> None:
    """Takes away every set-up that was made on this very module."""
    setups = [forward.setup for forward in installed_forwards(root) if forward.config.root is not None]
    for module in root.modules():
        for forward in [forward for forward in installed_forwards(module) if forward.setup in setups]:
            _uninstall(module, forward)
