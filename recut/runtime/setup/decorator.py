"""The `recut.recompute` decorator on a function or a `forward`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from recut.compat.frames import DynamoContext, leave_dynamo, only_inlined
from recut.errors import OptionError
from recut.options import Options, Policy
from recut.passes.marks import Marker
from recut.runtime.forward_call import ForwardCall
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap
from recut.runtime.setup.config import ModuleConfig
from recut.runtime.setup.configure import configure_modules
from recut.runtime.setup.install import DECORATED_ATTRIBUTE, install
from recut.runtime.setup.tracing import trace_call, traced_outputs


def decorate(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """The function as a region. If it is a module's `forward`, each instance is set up at its first call."""
    is_region = Policy.PER_BLOCK in options.policy
    # Only a set-up can find the blocks of a chunk or a selection, and that cannot be made while Dynamo traces.
    needs_setup = not {Policy.CHUNK, Policy.SELECTED_BLOCKS, Policy.MODULES}.isdisjoint(options.policy)
    marker = Marker(Policy.PER_BLOCK if is_region else None, options, False, options.reentrant is True or needs_setup)
    name = getattr(function, "__qualname__", type(function).__name__)
    is_forward = inspect.isfunction(function) and function.__name__ in ("forward", "__call__")

    def call(dynamo: DynamoContext, args: Any, kwargs: Any) -> Any:
        if is_forward and args and isinstance(module := args[0], nn.Module):
            bound = types.MethodType(function, module)
            return _own_config(module, options).call(ForwardCall(dynamo, module, bound, args[1:], kwargs))
        if options.policy != (Policy.PER_BLOCK,) or options.budget is not None:
            raise OptionError(
                f"{name} is no module's forward, so it can only be one whole region. "
                "Drop the policy and the budget, or decorate the module that it calls."
            )
        return wrap(RegionConfig(name, options.reentrant, options.structure.transport), dynamo, function, args, kwargs)

    @functools.wraps(function, updated=())  # torch.compile's attributes would tell Dynamo to go straight past
    @only_inlined
    def region(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            result = trace_call(marker, function, args, kwargs)
            return traced_outputs(marker, args[0], result) if is_forward and args else result
        return leave_dynamo(call, args, kwargs)

    return region


def _own_config(module: nn.Module, options: Options) -> ModuleConfig:
    """Sets a decorated instance up at its first call, when its submodules are all there."""
    known: list[ModuleConfig] = vars(module).get(DECORATED_ATTRIBUTE, [])
    for config in known:
        if config.root is not None and (config.root.options is options or config.root.options == options):
            return config
    configs = configure_modules(module, options, is_region=True)
    vars(module)[DECORATED_ATTRIBUTE] = [*known, own := configs.pop(module)]
    install(configs)
    return own
