"""Finds a model's blocks, attention, experts and routers from its modules alone, before it has run."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from recut.compat.dynamo import original_module
from recut.compat.modules import children_by_name
from recut.errors import still_lazy
from recut.integrations import checkpointing_switch
from recut.ir.graph import ModuleCall
from recut.options import Names
from recut.partitioner.analysis.blocks import enclosing, find_blocks, is_named_attention, named_calls

_EXPERTS = re.compile(r"(^|\.)(?!shared)\w*experts(\.\d+|\.expert\w*)?$", re.IGNORECASE)
_ROUTER = re.compile(r"(router\w*|(^|\.|moe)gate)$", re.IGNORECASE)

ModulesByPath = dict[str, nn.Module]


@dataclass(frozen=True)
class ModuleLayout:
    """Modules by path. A routed *layer* is the module that calls a router or experts; it may be the root."""

    blocks: ModulesByPath
    attention: ModulesByPath
    experts: ModulesByPath
    routers: ModulesByPath
    layers: ModulesByPath


def find_layout(model: nn.Module, names: Names) -> ModuleLayout:
    """The layout of a model; what `names` gives is taken instead of discovered."""
    if lazy := next((name for name, weight in model.named_parameters() if nn.parameter.is_lazy(weight)), None):
        raise still_lazy(lazy)
    calls, modules = _calls(model)
    marked_layers = {index for index, module in enumerate(modules) if checkpointing_switch.is_layer(module)}
    marked_parents = {index for index, module in enumerate(modules) if checkpointing_switch.is_parent(module)}
    blocks = find_blocks(calls, names.blocks, marked_layers, marked_parents)

    def where(globs: Sequence[str], what: str, test: Callable[[ModuleCall, nn.Module], object]) -> list[int]:
        """The calls that the user's globs name or, with none, those that pass a test."""
        if globs:
            return named_calls(calls, globs, what)
        return [index for index, call in enumerate(calls) if index not in blocks and test(call, modules[index])]

    attention = where(names.attention, "attention", lambda call, _: is_named_attention(call))
    owners = enclosing(calls, attention)
    attention = [index for index in attention if owners[index] == index]
    experts = where(names.experts, "experts", lambda call, _: _EXPERTS.search(call.path))
    experts = experts or where((), "experts", _holds_expert_weights)
    # An outer module of that name, such as torchtitan's routed_experts, may hold the transport too.
    owners = enclosing(calls, experts)
    outer = {owners[index] for index in experts}
    inner = [index for index in experts if index not in {calls[other].parent for other in experts}]
    layers = {calls[index].parent for index in outer}
    routers = where(
        names.router,
        "router",
        lambda call, _: (
            _named(_ROUTER, call) and (call.parent in layers or "router" in (call.path + call.kind).lower())
        ),
    )
    layers |= {calls[index].parent for index in routers if calls[index].parent not in routers}

    def found(indices: Sequence[int]) -> ModulesByPath:
        return {calls[index].path if index >= 0 else "": modules[index] if index >= 0 else model for index in indices}

    return ModuleLayout(found(blocks), found(attention), found(inner), found(routers), found(sorted(layers)))


def named_modules(model: nn.Module, globs: Sequence[str], what: str) -> ModulesByPath:
    """The outermost modules that some globs name."""
    calls, modules = _calls(model)
    return {calls[index].path: modules[index] for index in named_calls(calls, globs, what)}


def _named(pattern: re.Pattern[str], call: ModuleCall) -> bool:
    return bool(pattern.search(call.path) or pattern.search(call.kind))


def _holds_expert_weights(call: ModuleCall, module: nn.Module) -> bool:
    stacked = sum(weight.dim() == 3 for weight in module.parameters(recurse=False)) > 1
    return "shared" not in call.path and (stacked or "expert" in call.kind.rpartition(".")[2].lower())


def _calls(model: nn.Module) -> tuple[list[ModuleCall], list[nn.Module]]:
    """The model as if each module were called once by its parent. A container has no forward, so it has no call."""
    calls: list[ModuleCall] = []
    modules: list[nn.Module] = []
    waiting = [(name, child, -1) for name, child in children_by_name(model)][::-1]
    while waiting:  # a recursive closure would be a reference cycle that holds the model
        path, child, parent = waiting.pop()
        module = original_module(child)
        if type(module).forward is not nn.Module.forward or "forward" in vars(module):
            calls.append(ModuleCall.of(path, type(module), parent))
            modules.append(module)
            parent = len(calls) - 1
        waiting += [(f"{path}.{name}", child, parent) for name, child in children_by_name(module)][::-1]
    return calls, modules
